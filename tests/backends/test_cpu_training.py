"""The fused CPU training kernels, against the eager modules and torch's own operations."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from modifications import CODE_MODIFICATIONS, MODULE_MODIFICATIONS
from support import build_random_batch, build_random_translator, load_checkpoint_weights, run_training

from fairseq_plugin.backends.cpu.training.functions import DropoutAdd, DropoutAddNorm, RaggedAttention
from fairseq_plugin.backends.cpu.training.modules import FUSED_CLASSES, fuse_modules
from fairseq_plugin.backends.graph import UnsupportedNetworkError
from fairseq_plugin.nn.transformer.attention import ATTENTION_TYPES, MultiheadAttention


def compute_loss_and_gradients(network, source, target):
    loss = network.compute_loss(source, target, target, smoothing=0.1).smoothed_loss
    return loss, torch.autograd.grad(loss, list(network.parameters()))


@pytest.mark.parametrize(
    ("options", "kernel_call_count"),
    [
        ({}, 6),
        ({"attention_kv_heads": 2, "rotary_positions": True, "qk_norm": True}, 6),
        ({"attention_head_dim": 32, "attention_kv_heads": 1, "normalize_before": True}, 6),
        ({"checkpoint_activations": True}, 12),
        ({"relative_positions": 8}, 6),
        ({"relative_positions": 8, "rms_norm": True, "normalize_before": True, "checkpoint_activations": True}, 12),
        ({"attention_head_dim": 8}, 0),
    ],
)
@pytest.mark.parametrize("lengths", [[1, 37, 16, 2, 17, 7], [5]])
def test_fused_modules_match_eager_loss_and_gradients(options, kernel_call_count, lengths):
    network = build_random_translator(embed_dim=64, **options).train()
    fused = copy.deepcopy(network)
    fuse_modules(fused)
    batch = build_random_batch(lengths, left_pad=True), build_random_batch(lengths[::-1], seed=1)
    with mock.patch.object(RaggedAttention, "apply", wraps=RaggedAttention.apply) as spy:
        actual = compute_loss_and_gradients(fused, *batch)
    assert spy.call_count == kernel_call_count
    torch.testing.assert_close(actual, compute_loss_and_gradients(network, *batch), atol=2e-4, rtol=1e-3)


class SharpAttention(MultiheadAttention):
    def compute_attention(self, query, key, value, mask):
        return super().compute_attention(2 * query, key, value, mask)


def test_registered_attention_runs_as_written_between_fused_norms(monkeypatch):
    monkeypatch.setitem(ATTENTION_TYPES.classes, "sharp", SharpAttention)
    network = build_random_translator(embed_dim=64, attention_type="sharp").train()
    batch = build_random_batch([9, 20]), build_random_batch([14, 3], seed=1)
    expected = compute_loss_and_gradients(network, *batch)
    fuse_modules(network)
    with mock.patch.object(DropoutAddNorm, "apply", wraps=DropoutAddNorm.apply) as spy:
        torch.testing.assert_close(compute_loss_and_gradients(network, *batch), expected, atol=2e-4, rtol=1e-3)
    assert spy.call_count == 10


def sample_dropout_mask(shape, dropout_p):
    """Recovers the next mask of the kernel: a dropped entry of `x` is the only kind that has no gradient."""
    x = torch.ones(shape, requires_grad=True)
    generator = torch.Generator().manual_seed(0)
    residual, grad_output = torch.randn(2, *shape, generator=generator)
    DropoutAddNorm.apply(residual, x, torch.ones(shape[1]), torch.zeros(shape[1]), 1e-5, dropout_p).backward(
        grad_output
    )
    return (x.grad != 0).float()


def test_dropout_add_norm_matches_torch_under_its_own_mask():
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((70, 48), (70, 48), (48,), (48,))]
    residual, x, gain, bias = inputs
    grad_output = torch.randn(70, 48)
    with torch.random.fork_rng():
        mask = sample_dropout_mask(x.shape, 0.25)
    outputs = (
        DropoutAddNorm.apply(*inputs, 1e-3, 0.25),
        F.layer_norm(residual + x * mask / 0.75, (48,), gain, bias, 1e-3),
    )
    actual, expected = [(output, *torch.autograd.grad(output, inputs, grad_output)) for output in outputs]
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


def test_dropout_add_matches_torch_under_the_same_mask():
    torch.manual_seed(0)
    residual, x = inputs = [torch.randn(70, 48, requires_grad=True) for _ in range(2)]
    grad_output = torch.randn(70, 48)
    with torch.random.fork_rng():
        mask = sample_dropout_mask(x.shape, 0.25)
    outputs = DropoutAdd.apply(residual, x, 0.25), residual + x * mask / 0.75
    torch.testing.assert_close(*[(output, *torch.autograd.grad(output, inputs, grad_output)) for output in outputs])


def test_dropout_masks_are_uniform_and_uncorrelated():
    torch.manual_seed(0)
    assert sample_dropout_mask((50_000, 16), 0.1).mean(0).tolist() == pytest.approx([0.9] * 16, abs=0.006)
    first, second = (2 * sample_dropout_mask((8192, 128), 0.5).flatten() - 1 for _ in range(2))
    shifted = [first.roll(offset) for offset in (1, 2, 3, 16, 128, 512, 1 << 13, 1 << 16, 1 << 17)]
    assert max((first * other).mean().abs() for other in (second, *shifted)) < 0.004  # 4 standard deviations


@pytest.mark.parametrize("modify", [*MODULE_MODIFICATIONS, *CODE_MODIFICATIONS])
def test_fused_modules_follow_or_decline_a_modification(modify, monkeypatch):
    network = build_random_translator(embed_dim=64).train()
    modify(network, monkeypatch)
    batch = build_random_batch([30, 9]), build_random_batch([4, 28], seed=1)
    expected = network.compute_loss(*batch, batch[1], smoothing=0.1).smoothed_loss
    try:
        fuse_modules(network)
    except UnsupportedNetworkError:
        assert not any(type(module) in FUSED_CLASSES.values() for module in network.modules())
    torch.testing.assert_close(network.compute_loss(*batch, batch[1], smoothing=0.1).smoothed_loss, expected)


def test_fused_training_resumes_bit_exactly_and_eager_turns_it_off(translation_data, tmp_path):
    flags = "--task notes_translation --arch notes_transformer_tiny --encoder-layers 1 --decoder-layers 1 --cpu"
    flags += " --precision fp32 --max-tokens 300 --lr-scheduler fixed --disable-validation"
    with mock.patch.object(DropoutAddNorm, "apply", wraps=DropoutAddNorm.apply) as spy:
        run_training(translation_data, tmp_path / "eager", f"{flags} --max-update 1 --backend eager")
        assert not spy.called
        for name, update_count in (("unbroken", 4), ("resumed", 2), ("resumed", 4)):
            run_training(translation_data, tmp_path / name, f"{flags} --max-update {update_count}")
        assert spy.call_count >= 8 * 5
    weights = [load_checkpoint_weights(tmp_path / name / "checkpoint_last.pt") for name in ("unbroken", "resumed")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
