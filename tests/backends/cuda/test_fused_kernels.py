import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import build_random_batch, build_random_translator, randomize_parameters

pytest.importorskip("triton")
from fairseq_plugin.backends.cuda.fused_model import build_fused_model, compute_ragged_loss
from fairseq_plugin.backends.cuda.kernels import muon as fused_muon
from fairseq_plugin.backends.cuda.kernels.attention import compute_ragged_cross_attention, compute_ragged_self_attention
from fairseq_plugin.backends.cuda.kernels.feed_forward import feed_forward_with_residual
from fairseq_plugin.backends.cuda.kernels.norm import apply_dropout_add_layer_norm
from fairseq_plugin.backends.cuda.kernels.softmax import softmax_in_place
from fairseq_plugin.backends.cuda.ragged import pack_pairs

LENGTHS, SOURCE_LENGTHS = [1, 32, 0, 75, 5, 3, 16], [20, 1, 3, 70, 33, 0, 16]


def compute_with_gradients(function, *inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*inputs)
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    return output, torch.autograd.grad(output, inputs, weights)


def compute_reference_attention(queries, keys_and_values, key_lengths, heads, causal):
    outputs = []
    for query, source in zip(queries.split(LENGTHS), keys_and_values.split(key_lengths), strict=True):
        parts = (part.unflatten(1, (heads, -1)).transpose(0, 1) for part in (query, *source.chunk(2, 1)))
        outputs.append(F.scaled_dot_product_attention(*parts, is_causal=causal).transpose(0, 1).flatten(1))
    return torch.cat(outputs)


def build_cu_seqlens(lengths, device):
    return torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device=device)


@pytest.mark.parametrize(("causal", "head_dim"), [(False, 64), (True, 64), (True, 12)])
def test_ragged_self_attention_matches_torch(device, dtype, assert_tensors_close, causal, head_dim):
    embed_dim, cu_seqlens = 2 * head_dim, build_cu_seqlens(LENGTHS, device)
    x = torch.randn(sum(LENGTHS), 3 * embed_dim).to(device, dtype)
    expected = compute_with_gradients(
        lambda x: compute_reference_attention(x[:, :embed_dim], x[:, embed_dim:], LENGTHS, 2, causal), x.cpu().double()
    )
    assert_tensors_close(
        compute_with_gradients(lambda x: compute_ragged_self_attention(x, cu_seqlens, 2, causal), x), expected
    )


def test_ragged_cross_attention_matches_torch(device, dtype, assert_tensors_close):
    x, source = (
        torch.randn(sum(LENGTHS), 128).to(device, dtype),
        torch.randn(sum(SOURCE_LENGTHS), 256).to(device, dtype),
    )
    cu_seqlens, source_cu_seqlens = build_cu_seqlens(LENGTHS, device), build_cu_seqlens(SOURCE_LENGTHS, device)
    assert_tensors_close(
        compute_with_gradients(
            lambda x, source: compute_ragged_cross_attention(x, cu_seqlens, source, source_cu_seqlens, 2), x, source
        ),
        compute_with_gradients(
            lambda *tensors: compute_reference_attention(*tensors, SOURCE_LENGTHS, 2, False),
            x.cpu().double(),
            source.cpu().double(),
        ),
    )


@pytest.mark.parametrize(("dropout_p", "embed_dim"), [(0.0, 48), (0.3, 512)])
def test_dropout_add_layer_norm_matches_reference(device, dtype, assert_tensors_close, dropout_p, embed_dim):
    norm = randomize_parameters(torch.nn.LayerNorm(embed_dim)).to(device, dtype)
    x, y, bias = (torch.randn(size).to(device, dtype) for size in ((70, embed_dim), (70, embed_dim), embed_dim))

    def compute_fused(x, y, bias, *gamma_and_beta):
        vars(norm).update(zip(("weight", "bias"), gamma_and_beta, strict=True))
        return apply_dropout_add_layer_norm(x, y, bias, norm, dropout_p)

    inputs = x, y, bias, norm.weight, norm.bias
    actual = compute_with_gradients(compute_fused, *inputs)
    dropout_mask = (actual[1][1] != 0).double()
    assert dropout_mask.mean().item() == pytest.approx(1 - dropout_p, abs=0.01)

    def compute_reference(x, y, bias, *gamma_and_beta):
        return F.layer_norm(x + (y + bias) * dropout_mask / (1 - dropout_p), [embed_dim], *gamma_and_beta)

    assert_tensors_close(actual, compute_with_gradients(compute_reference, *(tensor.double() for tensor in inputs)))
    assert torch.equal(compute_fused(*inputs), actual[0]) == (dropout_p == 0)


@pytest.mark.parametrize(("embed_dim", "ffn_dim"), [(128, 256), (72, 200)])
def test_fused_feed_forward_matches_reference(device, dtype, assert_tensors_close, embed_dim, ffn_dim):
    inputs = [
        torch.randn(size).to(device, dtype)
        for size in ((300, embed_dim), (ffn_dim, embed_dim), ffn_dim, (embed_dim, ffn_dim))
    ]

    def compute_reference(x, fc1_weight, bias, fc2_weight):
        return 9 * x + F.linear(F.linear(x, fc1_weight, bias).relu(), fc2_weight)

    def compute_fused(*tensors):
        x, output = feed_forward_with_residual(*tensors)
        return 9 * x + output

    assert_tensors_close(
        compute_with_gradients(compute_fused, *inputs),
        compute_with_gradients(compute_reference, *(tensor.double() for tensor in inputs)),
    )


@pytest.mark.parametrize("size", [50, 9001])
def test_fused_softmax_matches_torch(device, dtype, assert_tensors_close, size):
    logits = (4 * torch.randn(5, size) - 90).to(device, dtype)
    expected = logits.double().softmax(1), logits.double().logsumexp(1, keepdim=True)
    torch.testing.assert_close(softmax_in_place(logits).double(), expected[1], atol=1e-4, rtol=0)
    assert_tensors_close(logits, expected[0])


def test_muon_kernels_match_reference(device, dtype, assert_tensors_close):
    weights, velocities, gradients = ([torch.randn(45, 67, device=device) for _ in range(3)] for _ in range(3))
    weight, velocity, gradient = map(torch.stack, (weights, velocities, gradients))
    grad_factor, lr = torch.tensor([0.3, 0.1], device=device)
    actual = fused_muon.compute_nesterov_update(velocities, gradients, 0.9, grad_factor)
    velocity = 0.9 * velocity + 0.3 * gradient
    torch.testing.assert_close(torch.stack(velocities), velocity)
    assert_tensors_close(0.9 * actual, 0.9 * velocity + 0.3 * gradient)
    fused_muon.apply_update(weights, actual.mT.contiguous().mT, lr, 2.0, 0.5)
    torch.testing.assert_close(torch.stack(weights), 0.95 * weight - 0.2 * actual.float())


@pytest.mark.parametrize(
    ("options", "consistency"),
    [
        ({}, 0),
        ({"normalize_before": True, "learned_pos": True}, 0),
        ({"activation_fn": "gelu"}, 1.5),
        ({"gated_feed_forward": True}, 0),
    ],
)
def test_fused_model_matches_eager_loss_and_gradients(
    device, dtype, assert_tensors_close, monkeypatch, options, consistency
):
    monkeypatch.setattr("fairseq_plugin.backends.cuda.ragged.MIN_ROW_COUNT", 64)
    network = build_random_translator(layers=1, attention_heads=2, dropout=0.0, **options).train()
    source, target = build_random_batch([19, 4, 9], left_pad=True), build_random_batch([3, 18, 11], seed=1)
    decoder_input = build_random_batch([3, 18, 11], seed=2)
    expected = network.compute_loss(source, decoder_input, target, 0.1, consistency)
    fused_model = build_fused_model(network, dtype).to(device)
    packed = (
        torch.from_numpy(tensor).to(device)
        for tensor in pack_pairs(source.numpy(), decoder_input.numpy(), target.numpy())
    )
    actual = compute_ragged_loss(fused_model, tuple(packed), 0.1, consistency)
    assert_tensors_close(actual[:2], expected[:2])
    gradients = (
        torch.cat(
            [
                tensor.flatten().cpu().float()
                for tensor in torch.autograd.grad(loss.smoothed_loss, list(model.parameters()))
            ]
        )
        for loss, model in ((actual, fused_model), (expected, network))
    )
    assert torch.cosine_similarity(*gradients, dim=0) > (0.999999 if dtype == torch.float32 else 0.995)
