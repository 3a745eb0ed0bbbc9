import math

import pytest
import torch
from support import build_random_batch, build_random_translator

from fairseq_plugin.nn.transformer.bert import Bert
from fairseq_plugin.nn.transformer.model import Transformer
from fairseq_plugin.utils.symbols import EOS, PAD


def compute_decoder_states(model, source, target):
    hidden_states, layout = model.decoder.decode(target, model.encoder.encode(source))
    return layout.unpack_with_zeros(hidden_states)


def test_decoder_is_causal():
    model = build_random_translator()
    source = build_random_batch([6, 4])
    target = build_random_batch([9, 9])
    original_states = compute_decoder_states(model, source, target)
    for position in range(1, 9):
        modified_target = target.clone()
        modified_target[:, position] = 4
        modified_states = compute_decoder_states(model, source, modified_target)
        assert torch.equal(modified_states[:, :position], original_states[:, :position])
        assert not torch.allclose(modified_states[:, position], original_states[:, position])


@pytest.mark.parametrize("left_pad", [False, True])
def test_output_is_invariant_to_padding_side_and_batching(left_pad):
    model = build_random_translator()
    sources = build_random_batch([3, 11, 6], left_pad=True)
    targets = build_random_batch([7, 2, 5], left_pad=True, seed=1)
    expected = [
        compute_decoder_states(model, source[source != PAD][None], target[target != PAD][None])[0]
        for source, target in zip(sources, targets, strict=True)
    ]
    sources = build_random_batch([3, 11, 6], left_pad=left_pad)
    targets = build_random_batch([7, 2, 5], left_pad=left_pad, seed=1)
    actual = compute_decoder_states(model, sources, targets)[targets != PAD]
    torch.testing.assert_close(actual, torch.cat(expected), atol=1e-5, rtol=0)


@torch.no_grad()
@pytest.mark.parametrize("beam_size", [1, 3])
def test_kv_cache_matches_full_decoding_under_beam_reordering_and_sequence_selection(beam_size):
    torch.manual_seed(0)
    model = build_random_translator()
    source = build_random_batch([5, 9, 2, 7], left_pad=True)
    cache = model.decoder.init_cache(model.encoder.encode(source), len(source), beam_size)
    prefixes = torch.full((4, 1, 1), EOS)  # [B, K, T]
    selections_by_step = {5: [0, 3, 2], 12: [1, 1, 0], 27: [2]}
    for step in range(30):  # exceeds the cache's initial capacity
        beam_sources = source.repeat_interleave(prefixes.shape[1], 0)
        expected = compute_decoder_states(model, beam_sources, prefixes.flatten(0, 1))[:, -1]
        actual = model.decoder.decode_step(prefixes[..., -1].flatten(), cache)
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
        parents = torch.randint(prefixes.shape[1], (len(source), beam_size))
        next_tokens = torch.randint(4, 50, (len(source), beam_size, 1))
        prefixes = torch.cat([prefixes[torch.arange(len(source))[:, None], parents], next_tokens], 2)
        if beam_size > 1:
            cache.reorder_beams(parents)
        if indices := selections_by_step.get(step):
            cache.select_sequences(torch.tensor(indices))
            source = source[indices]
            prefixes = prefixes[indices]


@pytest.mark.parametrize("options", [{}, {"literal_formulas": True}, {"normalize_before": True, "learned_pos": True}])
def test_all_transformer_parameters_receive_gradients(options):
    model = build_random_translator(dropout=0.1, **options).train()
    target = build_random_batch([5, 3])
    model.compute_loss(build_random_batch([4, 6]), target, target, 0.1).smoothed_loss.backward()
    for name, parameter in model.named_parameters():
        assert parameter.grad is not None and parameter.grad.any(), name


def test_activation_checkpointing_preserves_gradients_with_dropout():
    source = build_random_batch([4, 6])
    target = build_random_batch([5, 3])
    gradients = []
    for is_enabled in (False, True):
        model = build_random_translator(dropout=0.2, attention_dropout=0.1, checkpoint_activations=is_enabled).train()
        torch.manual_seed(0)
        loss = model.compute_loss(source, target, target, 0.1).smoothed_loss
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    torch.testing.assert_close(*gradients)


def test_bert_logits_at_selected_positions_match_full_pass():
    model = Bert({"layers": 2, "embed_dim": 32, "ffn_embed_dim": 48, "attention_heads": 4}, 50).eval()
    tokens = build_random_batch([7, 3, 5])
    is_selected = (tokens % 2 == 0) & (tokens != PAD)
    hidden_states, layout, _ = model.encoder.encode(tokens)
    expected = model.lm_head.output(model.lm_head(layout.unpack_with_zeros(hidden_states)))[is_selected]
    torch.testing.assert_close(model.compute_masked_lm_logits(tokens, is_selected), expected, atol=1e-5, rtol=0)


def test_consistency_loss_has_no_effect_without_dropout():
    model = build_random_translator().train()
    source = build_random_batch([4, 6, 2])
    target = build_random_batch([5, 3, 9])
    losses = [model.compute_loss(source, target, target, 0.1, consistency).smoothed_loss for consistency in (0, 2)]
    results = [(loss, *torch.autograd.grad(loss, list(model.parameters()))) for loss in losses]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("normalize_before", [False, True])
def test_tied_decoder_is_initialized_near_uniform_distribution(normalize_before):
    options = {"layers": 6, "embed_dim": 256, "ffn_embed_dim": 512, "attention_heads": 8, "share_all_embeddings": True}
    model = Transformer({**options, "normalize_before": normalize_before}, 1000, 1000)
    source, decoder_input, target = (build_random_batch([20] * 8, 1000, seed=seed) for seed in range(3))
    assert model.compute_loss(source, decoder_input, target, 0.0).nll / 160 < math.log(1000) + 1
