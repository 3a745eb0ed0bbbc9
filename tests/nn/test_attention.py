import math

import pytest
import torch
from support import build_random_batch, randomize_parameters

from fairseq_plugin.nn.config import TransformerConfig
from fairseq_plugin.nn.layout import MASK_VALUE, PackedLayout
from fairseq_plugin.nn.ops.attention import compute_dot_product_attention
from fairseq_plugin.nn.transformer import MultiheadAttention
from fairseq_plugin.nn.transformer.attention import capture_attention_weights
from fairseq_plugin.nn.transformer.bert import Bert

CONFIG = TransformerConfig(layers=1, embed_dim=32, ffn_embed_dim=48, attention_heads=8)


def apply_projection(projection, x):
    return x @ projection.weight.T + projection.bias


def compute_reference_attention(queries, keys, values, output_projection, causal):
    """Computes softmax(QKᵀ/√d)·V for one sentence, one head and one position at a time."""
    heads = []
    for query, key, value in zip(queries.chunk(8, 1), keys.chunk(8, 1), values.chunk(8, 1), strict=True):
        rows = []
        for position in range(len(query)):
            key_count = position + 1 if causal else len(key)
            scores = torch.exp(key[:key_count] @ query[position] / math.sqrt(4))
            rows.append(scores / scores.sum() @ value[:key_count])
        heads.append(torch.stack(rows))
    return apply_projection(output_projection, torch.cat(heads, 1))


def pack_sentences(sentences, causal=False):
    lengths = torch.tensor([len(sentence) for sentence in sentences])
    layout = PackedLayout(torch.arange(lengths.max()) < lengths[:, None], causal)
    return layout.pack(torch.nn.utils.rnn.pad_sequence(sentences, batch_first=True, padding_value=9.0)), layout


@pytest.mark.parametrize("causal", [False, True])
def test_self_attention_matches_formula(causal):
    attention = randomize_parameters(MultiheadAttention(CONFIG))
    sentences = [torch.randn(length, 32) for length in (50, 3, 1, 7)]
    rows, layout = pack_sentences(sentences, causal)
    expected = [
        compute_reference_attention(*apply_projection(attention.qkv, x).chunk(3, 1), attention.out, causal)
        for x in sentences
    ]
    torch.testing.assert_close(attention(rows, layout)[: layout.token_count], torch.cat(expected), atol=1e-5, rtol=0)


def test_cross_attention_matches_formula():
    attention = randomize_parameters(MultiheadAttention(CONFIG, source_dim=24))
    targets = [torch.randn(length, 32) for length in (2, 6)]
    sources = [torch.randn(length, 24) for length in (5, 3)]
    expected = []
    for target, source in zip(targets, sources, strict=True):
        queries = apply_projection(attention.query, target)
        keys, values = apply_projection(attention.key_value, source).chunk(2, 1)
        expected.append(compute_reference_attention(queries, keys, values, attention.out, causal=False))
    rows, layout = pack_sentences(targets, causal=True)
    actual = attention(rows, layout, attention.compute_cross_kv(*pack_sentences(sources)))[: layout.token_count]
    torch.testing.assert_close(actual, torch.cat(expected), atol=1e-5, rtol=0)


def test_bf16_training_attention_matches_fused_kernel():
    query, key, value = torch.randn(3, 2, 4, 6, 8).bfloat16()
    mask = torch.full((1, 1, 6, 6), MASK_VALUE).triu(1)
    expected = compute_dot_product_attention(query.float(), key.float(), value.float(), mask)
    actual = compute_dot_product_attention(query.requires_grad_(), key, value, mask.bfloat16())
    torch.testing.assert_close(actual.float(), expected, atol=0.04, rtol=0)


def test_attention_weights_sum_to_one_and_respect_padding_and_causal_masks():
    attention = randomize_parameters(MultiheadAttention(CONFIG))
    with capture_attention_weights() as captured_weights:
        attention(*pack_sentences([torch.randn(5, 32), torch.randn(3, 32)], causal=True))
    weights = captured_weights[attention]
    torch.testing.assert_close(weights.sum(-1), torch.ones(2, 8, 5))
    assert not weights.triu(1).any()
    assert not weights[1, ..., 3:].any()


def test_bert_initializes_local_attention_heads():
    torch.manual_seed(0)
    model = Bert({"layers": 3, "embed_dim": 256, "ffn_embed_dim": 8, "attention_heads": 8}, 50)
    with capture_attention_weights() as captured_weights:
        model.encoder.encode(build_random_batch([100]))
    weights = captured_weights[model.encoder.layers[0].self_attn]
    offsets = weights[0, :4, 2:-2].argmax(2) - torch.arange(2, 98)
    assert offsets.tolist() == [[offset] * 96 for offset in (-1, 1, -2, 2)]
