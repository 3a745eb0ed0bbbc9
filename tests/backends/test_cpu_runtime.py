"""Compares compiled stacks with the eager modules that they were traced from."""

import numpy as np
import pytest
import torch
from support import build_random_batch, build_random_translator, select_cpu_backend

from fairseq_plugin.backends.cpu import low_rank_output
from fairseq_plugin.backends.cpu.compiled_stack import CompiledDecoderState
from fairseq_plugin.backends.cpu.module_stack import convert_encoder_output
from fairseq_plugin.backends.cpu.runtime.program import Program, Workspace
from fairseq_plugin.backends.eager.backend import EagerBackend
from fairseq_plugin.backends.search import run_beam_search
from fairseq_plugin.nn.transformer.attention import capture_attention_weights
from fairseq_plugin.search.options import SearchOptions
from fairseq_plugin.utils.symbols import EOS, PAD

T5 = {"normalize_before": True, "rms_norm": True, "no_bias": True, "relative_positions": 8, "relative_max_distance": 12}
CONFIGS = [
    {},
    {"literal_formulas": True, "attention_heads": 1},
    {**T5, "gated_feed_forward": True, "activation_fn": "gelu_accurate", "attention_heads": 6, "attention_head_dim": 8},
    {"activation_fn": "gelu", "layernorm_embedding": True, "learned_pos": True, "attention_heads": 16},
    {
        "rotary_positions": True,
        "qk_norm": True,
        "attention_heads": 12,
        "attention_kv_heads": 6,
        "attention_head_dim": 8,
    },
    {**T5, "rotary_positions": True, "attention_heads": 9, "attention_kv_heads": 3, "attention_head_dim": 16},
    {"attention_heads": 2, "attention_kv_heads": 1, "attention_head_dim": 128},
]


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


def build_network_and_backend(quantize=False, **config):
    network = build_random_translator(**config)
    backend = select_cpu_backend(network, quantize)
    assert backend.get_compiled_stack("encoder") and backend.get_compiled_stack("decoder")
    return network, backend


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize(("quantize", "tolerance"), [(False, 1e-5), (True, 0.25)])
def test_paged_kv_cache_matches_full_decoding_with_reordered_and_pruned_beams(config, quantize, tolerance):
    network, backend = build_network_and_backend(quantize, **config)
    generator = np.random.default_rng(0)
    source = build_random_batch([5, 290, 2, 7], left_pad=True)
    prefixes = np.full((4, 1, 1), EOS)
    is_live = np.ones((4, 1), bool)
    encoded = convert_encoder_output(backend.network.encoder.encode(source))
    state = CompiledDecoderState(backend.get_compiled_stack("decoder"), encoded, 3)
    state._set_kv_cache(state.kv_cache[:, :8].copy())  # forces the cache to grow
    state.free_slots = state.free_slots[:8]
    for step in range(30):
        live_beams = is_live.nonzero()
        encoder_output = network.encoder.encode(source[live_beams[0]])
        hidden_states, layout = network.decoder.decode(torch.tensor(prefixes[live_beams]), encoder_output)
        expected = layout.unpack_with_zeros(hidden_states)[:, -1]
        np.testing.assert_allclose(state.decode_live_beams(prefixes[..., -1], live_beams), expected, atol=tolerance)

        parents = np.array([generator.choice(np.flatnonzero(beam_mask), 3) for beam_mask in is_live])
        next_tokens = generator.integers(4, 50, parents.shape)
        prefixes = np.dstack([prefixes[np.arange(len(source))[:, None], parents], next_tokens])
        is_live = generator.random(parents.shape) < [1, 0.6, 0.6]
        state.reorder_beams(parents)
        if order := {5: [0, 3, 2], 27: [2]}.get(step):
            state.select_sequences(np.array(order))
            source = source[order]
            prefixes = prefixes[order]
            is_live = is_live[order]
    assert state.kv_cache.shape[1] < 30 * 3 * 2  # fewer slots than tokens, so some were reused


@pytest.mark.parametrize("config", CONFIGS)
def test_int8_search_is_bitwise_batch_invariant_and_keeps_no_fp32_matrix(config):
    network, int8_backend = build_network_and_backend(True, **config)
    source = build_random_batch([3, 9, 2, 300, 12, 4])
    options = SearchOptions(3, max_len_b=12).with_pruning()

    def compute_log_probs(backend, source):
        return [
            [hypothesis.cumulative_log_probs.tolist() for hypothesis in hypotheses]
            for hypotheses in run_beam_search(backend, source, options)
        ]

    batched = compute_log_probs(int8_backend, source)
    unbatched = [compute_log_probs(int8_backend, row[row != PAD][None])[0] for row in source]
    assert batched == unbatched
    assert batched != compute_log_probs(EagerBackend(network), source)
    fp32_matrix_names = [
        name
        for name, parameter in int8_backend.network.named_parameters()
        if parameter.dim() == 2 and parameter.dtype == torch.float32
    ]
    assert all("embed_positions" in name or "embed_distances" in name for name in fp32_matrix_names)


def test_int8_network_supports_attention_capture():
    source = build_random_batch([6, 4])
    fp32_network, backend = build_network_and_backend(True)

    def compute_weights(network):
        with capture_attention_weights() as weights:
            network.decoder.decode(source, network.encoder.encode(source))
        return torch.stack(list(weights.values()))

    torch.testing.assert_close(compute_weights(backend.network), compute_weights(fp32_network), atol=0.05, rtol=0)


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize(("quantize", "tolerance"), [(False, 1e-5), (True, 0.05)])
def test_compiled_cross_attention_matches_eager_and_is_batch_invariant(config, quantize, tolerance):
    network, backend = build_network_and_backend(quantize, **config)
    source_lengths = [5, 290, 2, 7]
    target_lengths = [9, 3, 280, 1]
    source = build_random_batch(source_lengths)
    target = build_random_batch(target_lengths)

    with capture_attention_weights() as weights:
        network.decoder.decode(target, network.encoder.encode(source))
    expected = torch.stack([weights[attention] for attention in network.decoder.get_cross_attentions()])
    actual = torch.tensor(np.stack(backend.compute_cross_attention(source, target)))
    for row, (source_length, target_length) in enumerate(zip(source_lengths, target_lengths, strict=True)):
        unpadded = np.s_[:, row, :, :target_length, :source_length]
        torch.testing.assert_close(actual[unpadded], expected[unpadded], atol=tolerance, rtol=0)
        unbatched = backend.compute_cross_attention(
            source[row, None, :source_length], target[row, None, :target_length]
        )
        torch.testing.assert_close(actual[unpadded], torch.tensor(np.stack(unbatched))[:, 0], atol=1e-6, rtol=0)


def test_cpu_runtime_skips_pruned_beams(monkeypatch):
    _, backend = build_network_and_backend()
    decode_live_beams = CompiledDecoderState.decode_live_beams
    row_counts = []

    def record_row_count(state, tokens, live_beams):
        row_counts.append(len(live_beams[0]))
        return decode_live_beams(state, tokens, live_beams)

    monkeypatch.setattr(CompiledDecoderState, "decode_live_beams", record_row_count)
    source = build_random_batch([5] * 4)
    pruned = run_beam_search(backend, source, SearchOptions(5, beam_threshold=0.0, min_len=9, max_len_b=9))
    assert row_counts == [4] * 10
    greedy = run_beam_search(backend, source, SearchOptions(1, min_len=9, max_len_b=9))
    actual = [[hypothesis.tokens.tolist() for hypothesis in hypotheses] for hypotheses in pruned]
    assert actual == [[hypotheses[0].tokens.tolist()] for hypotheses in greedy]


def test_recombination_prunes_beams_with_equal_suffixes():
    _, backend = build_network_and_backend()
    source = build_random_batch([5] * 8)

    def count_repeated_suffixes(length):
        options = SearchOptions(5, min_len=9, max_len_b=9, recombination_length=length)
        nbest_lists = run_beam_search(backend, source, options)
        suffix_lists = [[tuple(hypothesis.tokens[-3:-1]) for hypothesis in hypotheses] for hypotheses in nbest_lists]
        assert all(suffix_lists)
        return sum(len(suffixes) - len(set(suffixes)) for suffixes in suffix_lists)

    assert count_repeated_suffixes(0) > 0
    assert count_repeated_suffixes(2) == 0


def test_low_rank_output_rescores_topk_exactly():
    torch.manual_seed(0)
    scaled_basis = torch.linalg.qr(torch.randn(128, 128))[0] * 0.93 ** torch.arange(128.0)[:, None]
    states = torch.randn(1200, 128) @ scaled_basis + torch.randn(128) / 4
    weight = (torch.randn(5003, 128) + 3).bfloat16()
    bias = torch.randn(5003)
    program = Program(128, low_rank_output.fit_low_rank_factors(weight, bias, states[200:]).build_op())
    actual = torch.tensor(Workspace(program, 200).run(states[:200].numpy())).log_softmax(1).topk(5)
    expected = (states[:200] @ weight.float().T + bias).log_softmax(1).topk(5)
    assert torch.equal(actual.indices, expected.indices)
    # The softmax denominator still includes approximate logits.
    torch.testing.assert_close(actual.values, expected.values, atol=0.03, rtol=0)
