import pytest
import torch
from fairseq.criterions.label_smoothed_cross_entropy import label_smoothed_nll_loss
from support import randomize_parameters

from fairseq_plugin.nn.ops.linear import Linear
from fairseq_plugin.nn.ops.loss import compute_linear_cross_entropy
from fairseq_plugin.nn.ops.sampled_softmax import compute_inclusion_probs, sample_vocabulary
from fairseq_plugin.utils.symbols import PAD


def compute_fused_and_fairseq_results(smoothing, bias, autocast=False):
    """Returns the mean loss, the mean NLL and all gradients, for the fused loss and then for fairseq's."""
    torch.manual_seed(0)
    output = randomize_parameters(Linear(64, 700, bias=bias))
    x = torch.randn(601, 64, requires_grad=True)
    targets = torch.randint(700, (601,))
    targets[::7] = PAD
    with torch.autocast("cpu", enabled=autocast):
        actual = compute_linear_cross_entropy(x, output, targets, smoothing, count_correct=True)
    logits = torch.nn.functional.linear(x, output.weight, output.bias)
    expected = label_smoothed_nll_loss(logits.log_softmax(1), targets, smoothing, ignore_index=PAD)
    assert autocast or actual.correct_count == ((logits.argmax(1) == targets) & (targets != PAD)).sum()
    inputs = [x, *output.parameters()]
    return [(loss / 601, nll / 601, *torch.autograd.grad(loss * 0.1, inputs)) for loss, nll, *_ in (actual, expected)]


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("bias", [False, True])
def test_fused_loss_and_gradients_match_fairseq(smoothing, bias, monkeypatch):
    monkeypatch.setattr("fairseq_plugin.nn.ops.loss.CPU_LOGITS_CHUNK_SIZE", 1)  # three chunks
    torch.testing.assert_close(*compute_fused_and_fairseq_results(smoothing, bias), atol=1e-5, rtol=0)


def test_bf16_fused_loss_approximates_fairseq():
    for actual, expected in zip(*compute_fused_and_fairseq_results(0.1, bias=True, autocast=True), strict=True):
        assert (actual - expected).norm() < 0.01 * expected.norm()


def test_consistency_gradient_matches_soft_target_cross_entropy():
    output = randomize_parameters(Linear(16, 30, bias=False))
    x = torch.randn(10, 16, requires_grad=True)
    targets = torch.randint(4, 30, (5,)).repeat_interleave(2)
    actual = compute_linear_cross_entropy(x, output, targets, 0.1, consistency=1.5).smoothed_loss
    log_probs = (x @ output.weight.T).log_softmax(1)
    soft_targets = log_probs.detach().view(5, 2, 30).flip(1).view(10, 30).exp()
    expected = label_smoothed_nll_loss(log_probs, targets, 0.1)[0] - 1.5 * (soft_targets * log_probs).sum()
    gradients = [torch.autograd.grad(loss, [x, output.weight]) for loss in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=0)


def test_sampled_softmax_matches_full_loss_and_gradients_in_expectation():
    torch.manual_seed(0)
    output = randomize_parameters(Linear(16, 4000))
    x = torch.randn(64, 16, requires_grad=True)
    targets = torch.randint(4, 4000, (64,))
    inclusion_probs = compute_inclusion_probs([4000 // rank for rank in range(1, 3000)] + [0] * 1001)
    sample = sample_vocabulary(inclusion_probs, targets)
    assert len(sample.token_ids) == 1024
    assert torch.isin(targets, sample.token_ids).all()

    def compute_loss_and_gradients(inclusion_probs):
        loss = compute_linear_cross_entropy(x, output, targets, 0.1, inclusion_probs=inclusion_probs).smoothed_loss
        return loss.detach(), *torch.autograd.grad(loss, [x, *output.parameters()])

    sampled_results = [compute_loss_and_gradients(inclusion_probs) for _ in range(200)]
    for expected, *estimates in zip(compute_loss_and_gradients(None), *sampled_results, strict=True):
        assert (torch.stack(estimates).mean(0) - expected).norm() < 0.04 * expected.norm()
        assert not torch.equal(estimates[0], expected)
    assert sample_vocabulary(compute_inclusion_probs([99] * 4000), targets) is None
