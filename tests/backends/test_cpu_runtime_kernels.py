"""Compares each kernel of the CPU runtime with its formula in torch."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fairseq_plugin.backends.cpu.linear import convert_linear_weights
from fairseq_plugin.backends.cpu.runtime import elementwise, gemm
from fairseq_plugin.backends.cpu.runtime.executor import BoundKernel
from fairseq_plugin.backends.cpu.runtime.gemm import build_float_linear, build_int8_linear, detect_int8_weight_max
from fairseq_plugin.backends.cpu.runtime.logits import select_topk_candidates
from fairseq_plugin.backends.cpu.runtime.onnx_runtime import create_matmul_session, run_matmul
from fairseq_plugin.backends.cpu.runtime.panel_matmul import PanelLinear, is_panel_kernel_preferred
from fairseq_plugin.backends.cpu.runtime.program import SCRATCH_BUFFER, InputSpec, Program, Workspace
from fairseq_plugin.nn.transformer.layers import ACTIVATIONS
from fairseq_plugin.utils.hardware import VECTOR_LENGTH
from fairseq_plugin.utils.simd import LANES
from fairseq_plugin.utils.symbols import EOS


def run_program(function, x):
    return torch.tensor(Workspace(Program(x.shape[1], function), len(x)).run(x.numpy()))


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_kernel_matches_torch(name):
    x = torch.cat([torch.linspace(-9, 9, 4096), torch.randn(64) * 1000]).view(-1, 32)
    actual = run_program(lambda x: x.emit_op(elementwise.ACTIVATIONS[name]), x)
    torch.testing.assert_close(actual, ACTIVATIONS[name](x.clone()), atol=2e-6, rtol=1e-6)


@pytest.fixture(params=["preferred", "onnx_runtime"])
def gemm_kernel(request, monkeypatch):
    if request.param == "onnx_runtime":
        monkeypatch.setattr(gemm, "is_panel_kernel_preferred", lambda dtype: False)


@pytest.mark.usefixtures("gemm_kernel")
@pytest.mark.parametrize("has_bias", [False, True])
def test_float_linear_matches_torch_and_pads_with_negative_infinity(has_bias):
    x = torch.randn(7, 50)
    weight = torch.randn(1030, 50)
    bias = torch.randn(1030) if has_bias else None
    actual = run_program(build_float_linear(convert_linear_weights(weight, bias)), x)
    torch.testing.assert_close(actual[:, :1030], F.linear(x, weight, bias), atol=1e-4, rtol=0)
    assert actual.shape[1] == 1040 and (actual[:, 1030:] == -torch.inf).all()


@pytest.mark.usefixtures("gemm_kernel")
@pytest.mark.parametrize("weight_max", [63, 0])
def test_int8_linear_matches_simulated_quantization(weight_max):
    x = torch.randn(9, 256) * torch.rand(9, 1)
    weight = torch.randn(600, 256)
    bias = torch.randn(600)
    x[0] = weight[0] = 0  # rows with a zero range
    x[1] = 1 - torch.eye(256)[0]  # with weight[1], the worst case for saturation
    weight[1] = 1
    weight_scales = weight.abs().amax(1, keepdim=True).clamp(min=1e-30) / (weight_max or detect_int8_weight_max())
    offsets = x.amin(1, keepdim=True)
    scales = (x.amax(1, keepdim=True) - offsets).clamp(min=1e-30) / 255
    rounded_x = offsets + ((x - offsets) / scales).round() * scales
    expected = F.linear(rounded_x, (weight / weight_scales).round() * weight_scales, bias)
    actual = run_program(build_int8_linear(convert_linear_weights(weight, bias), weight_max), x)[:, :600]
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)
    assert 1e-3 < (actual - F.linear(x, weight, bias)).std() < 0.2


@pytest.mark.parametrize("row_count", [*range(1, 8), 13, 500])
@pytest.mark.parametrize("int8", [False, True])
def test_panel_linear_fuses_relu_and_residual_and_is_invariant_to_the_batch(row_count, int8):
    if int8 and not is_panel_kernel_preferred(np.int8):
        pytest.skip("requires AVX-512 VNNI")
    x, weight, bias = torch.randn(row_count, 528), torch.randn(528, 528) / 23, torch.randn(528)
    weights = convert_linear_weights(weight, bias)
    op = PanelLinear(*(gemm.pack_int8_linear(weights) if int8 else gemm.pack_float_linear(weights)))
    y = run_program(op, x)
    torch.testing.assert_close(y, F.linear(x, weight, bias), atol=0.1 if int8 else 1e-4, rtol=0)
    assert torch.equal(run_program(op, x[-1:]), y[-1:])
    assert torch.equal(run_program(lambda x: op(x, has_relu=True), x), y.relu())
    assert torch.equal(run_program(lambda x: op(x, residual=x), x), y + x)


def test_fused_relu_propagates_nan():
    op = PanelLinear(*gemm.pack_float_linear(convert_linear_weights(torch.ones(16, 16), None)))
    assert run_program(lambda x: op(x, has_relu=True), torch.full((1, 16), torch.nan)).isnan().all()


def test_panel_kernel_without_avx512_matches_numpy():
    script = """
import numpy as np
from fairseq_plugin.backends.cpu.runtime import gemm, program
assert not gemm.is_panel_kernel_preferred(np.int8) and not gemm.is_panel_kernel_preferred(np.float32)
x, weight = np.random.default_rng(0).integers(-9, 9, (2, 80, 48)).astype(np.float32)
op = gemm.build_sharded_float_linear(gemm.LinearWeights(weight))
assert np.array_equal(program.run_program(program.Program(48, op), x), x @ weight.T)
"""
    subprocess.run([sys.executable, "-c", script], check=True, env={**os.environ, "NUMBA_CPU_NAME": "generic"})


def test_select_topk_candidates_matches_log_softmax_and_topk():
    logits = torch.randn(3, 2, 48) * 4
    cumulative_log_probs = -torch.rand(3, 2)
    per_beam_token_ids = torch.randint(48, (3, 2, 4))
    per_beam_biases = torch.randn(3, 2, 4) * 5
    scores = (logits.log_softmax(2) + cumulative_log_probs[..., None]).scatter_add(
        2, per_beam_token_ids, per_beam_biases
    )
    scores[..., 7] = scores[2, :, :EOS] = scores[2, :, EOS + 1 :] = -torch.inf
    expected = scores.flatten(1).topk(5)

    top_scores = np.full((3, 5), -np.inf, np.float32)
    top_indices = np.zeros((3, 5), int)
    BoundKernel(
        select_topk_candidates,
        logits.view(6, 48).numpy(),
        *np.divmod(np.arange(6), 2),
        cumulative_log_probs.numpy(),
        np.array([7]),
        np.float32([-np.inf]),
        per_beam_token_ids.numpy(),
        per_beam_biases.numpy(),
        np.arange(3) == 2,
        top_scores,
        top_indices,
    )()
    np.testing.assert_allclose(top_scores, expected.values, atol=1e-5)
    assert (top_indices == expected.indices.numpy())[top_scores > -np.inf].all()


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="requires Linux's /proc/self/statm")
def test_matmul_session_releases_memory_and_disables_telemetry():
    def get_resident_megabytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20

    matrix = np.ones((1024, 1024), np.float32)
    create_matmul_session(matrix)
    initial_megabytes = get_resident_megabytes()
    for _ in range(100):
        create_matmul_session(matrix)
    assert get_resident_megabytes() - initial_megabytes < 100
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def test_matmul_failure_raises_the_onnx_runtime_message_and_resets_the_workspace():
    session_input = InputSpec("session", np.int64, 1)
    valid_session = create_matmul_session(np.ones((16, 16), np.float32))

    def emit_matmuls(x):
        return x.emit_op(run_matmul, session_input, SCRATCH_BUFFER).emit_op(run_matmul, valid_session, SCRATCH_BUFFER)

    workspace = Workspace(Program(16, emit_matmuls), 2)
    x = np.ones((2, 16), np.float32)
    workspace.bind_input(session_input, create_matmul_session(np.ones((32, 16), np.float32)))
    with pytest.raises(RuntimeError, match="(?is)ONNX Runtime's matmul failed: .*dimension mismatch"):
        workspace.run(x)
    workspace.bind_input(session_input, valid_session)
    assert (workspace.run(x) == 256).all()


def test_simd_lane_count_equals_the_padding_multiple():
    """word2vec checks the preconditions of the CBOW kernel against VECTOR_LENGTH."""
    assert LANES == VECTOR_LENGTH


def test_runtime_and_search_run_without_importing_torch():
    script = """
import sys
from fairseq_plugin.backends.cpu.runtime import gemm, logits, paged_attention
from fairseq_plugin.search import beam, concatenation
assert gemm.detect_int8_weight_max() in (63, 127)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
