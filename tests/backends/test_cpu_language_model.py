"""Compares the compiled language model, and its sharded kernels, with the eager modules."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import build_random_batch, randomize_parameters, select_cpu_backend

from fairseq_plugin import InputError
from fairseq_plugin.backends.cpu.linear import convert_linear_weights
from fairseq_plugin.backends.cpu.runtime import gemm
from fairseq_plugin.backends.cpu.runtime.program import Program, Workspace, get_thread_team
from fairseq_plugin.backends.eager.backend import EagerBackend
from fairseq_plugin.nn.transformer.model import TransformerLanguageModel
from fairseq_plugin.search.beam_decoder import LogitBias
from fairseq_plugin.search.options import SearchOptions
from fairseq_plugin.utils.symbols import PAD, SpecialTokenIds

VOCABULARY_SIZE = 300
GPT2 = {"normalize_before": True, "learned_pos": True, "activation_fn": "gelu_accurate"}
LLAMA = {"normalize_before": True, "rms_norm": True, "no_bias": True, "no_output_bias": True}
LLAMA |= {"gated_feed_forward": True, "activation_fn": "swish", "rotary_positions": True, "qk_norm": True}
LLAMA |= {"attention_heads": 6, "attention_kv_heads": 3, "attention_head_dim": 64}


@pytest.fixture(autouse=True)
def shard_every_step_three_ways(monkeypatch):
    monkeypatch.setattr(gemm, "MIN_SHARD_BYTES", 1)
    monkeypatch.setattr(gemm.os, "process_cpu_count", lambda: 3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def build_language_model(**options):
    config = {"layers": 2, "embed_dim": 32, "ffn_embed_dim": 48, "attention_heads": 4, "max_positions": 200}
    return randomize_parameters(TransformerLanguageModel({**config, **options}, VOCABULARY_SIZE))


def run_linear(op, x, thread_count=3):
    team = get_thread_team()._replace(thread_count=thread_count)
    return torch.tensor(Workspace(Program(x.shape[1], op), len(x), team).run(x.numpy()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("row_count", [*range(1, 10), 203])
def test_panel_linear_matches_torch_and_stores_exact_weights_in_16_bits(row_count, dtype):
    x, weight, bias = torch.randn(row_count, 50), torch.randn(300, 50).to(dtype).float(), torch.randn(300)
    op = gemm.build_sharded_float_linear(convert_linear_weights(weight, bias))
    actual = run_linear(op, x)
    torch.testing.assert_close(actual[:, :300], F.linear(x, weight, bias), atol=2e-5, rtol=0)
    assert actual.shape[1] == 304 and (actual[:, 300:] == -torch.inf).all()
    assert op.panels.itemsize == dtype.itemsize


def test_rotated_int8_linear_tolerates_outliers_and_is_invariant_to_threads_and_batch():
    x, weight, bias = torch.randn(40, 192), torch.randn(100, 192), torch.randn(100)
    x[:, 7] = 100 * x[:, 7] + 300
    weight[:, 7] /= 100
    weights = convert_linear_weights(weight, bias)
    calibrated_op = gemm.build_rotated_int8_linear(weights, gemm.InputStatistics(x.mean(0).numpy(), x.std(0).numpy()))
    plain_error, calibrated_error = (
        (run_linear(op, x)[:, :100] - F.linear(x, weight, bias)).std()
        for op in (gemm.build_int8_linear(weights), calibrated_op)
    )
    assert calibrated_error < plain_error / 8
    assert torch.equal(run_linear(calibrated_op, x)[:5], run_linear(calibrated_op, x[:5], thread_count=1))


@pytest.mark.parametrize("config", [{}, GPT2, LLAMA])
@pytest.mark.parametrize(("quantize", "tolerance"), [(False, 1e-4), (True, 0.25)])
def test_compiled_language_model_matches_a_full_eager_pass(config, quantize, tolerance):
    network = build_language_model(**config)
    backend = select_cpu_backend(network, quantize)
    assert backend.get_compiled_stack("decoder").layers_program.is_sharded
    tokens = build_random_batch([150] * 3, VOCABULARY_SIZE)
    hidden_states, layout = network.decoder.decode(tokens)
    expected = network.decoder.output(layout.unpack(hidden_states)).log_softmax(2)
    expected[..., PAD] = -torch.inf

    scores = backend.network.compute_target_log_probs(tokens[:, :-1], tokens[:, 1:])
    torch.testing.assert_close(scores, expected.gather(2, tokens[:, 1:, None])[..., 0], atol=tolerance, rtol=0)

    no_ids = np.zeros((3, 1, 0), np.int64)
    bias = LogitBias(np.array([PAD]), np.float32([-np.inf]), no_ids, no_ids.astype(np.float32), np.zeros(3, bool))
    # The long prompt spans two prefill chunks, and the large candidate count bypasses the fused top-k.
    for candidate_backend, prompt_length in [(backend, 0), (backend, 140), (EagerBackend(network), 5)]:
        decoder = candidate_backend.start_decoding(tokens[:, :prompt_length], SpecialTokenIds(), 1, SearchOptions(1))
        for position, candidate_count in enumerate([1, 5, 290], prompt_length):
            step_tokens = tokens[:, position, None].numpy()
            top_scores, _, ids = decoder.step_topk(step_tokens, np.zeros((3, 1), np.float32), bias, candidate_count)
            np.testing.assert_allclose(top_scores, expected[:, position].topk(candidate_count).values, atol=tolerance)
            np.testing.assert_allclose(top_scores, expected[:, position].gather(1, torch.tensor(ids)), atol=tolerance)


def test_positions_beyond_the_rotary_table_run_eagerly_or_raise():
    network = build_language_model(**LLAMA, max_positions=20)
    backend = select_cpu_backend(network)
    tokens = build_random_batch([40], VOCABULARY_SIZE)
    torch.testing.assert_close(backend.network.compute_next_log_probs(tokens), network.compute_next_log_probs(tokens))
    with pytest.raises(InputError, match="position 39 exceeds the model's maximum of 20"):
        backend.start_decoding(tokens, SpecialTokenIds(), 1, SearchOptions(1))
