"""The CUDA backends match the eager modules or decline, for each config field and each modification."""

import copy
from unittest import mock

import numpy as np
import pytest
from modifications import (
    CODE_MODIFICATIONS,
    CONFIG_VARIANTS,
    MODIFICATIONS,
    MODULE_MODIFICATIONS,
    edit_mask_to_sliding_window,
)
from support import build_random_batch, build_random_translator

from fairseq_plugin.backends.cuda.backend import CudaGraphBackend, require_fusable_network
from fairseq_plugin.backends.eager.backend import EagerBackend
from fairseq_plugin.backends.equivalence import require_standard_transformer
from fairseq_plugin.backends.graph import UnsupportedNetworkError
from fairseq_plugin.backends.search import run_beam_search
from fairseq_plugin.backends.support import INFERENCE_CONFIG_FIELDS, require_unmodified_modules
from fairseq_plugin.search.options import SearchOptions


def assert_graphs_match_eager(backend, device):
    source, options = build_random_batch([5, 40, 2, 17]).to(device), SearchOptions(2, min_len=4, max_len_b=4)
    actual, expected = (
        run_beam_search(candidate, source, options) for candidate in (backend, EagerBackend(backend.network))
    )
    np.testing.assert_allclose([best.score for best, *_ in actual], [best.score for best, *_ in expected], atol=1e-4)


@pytest.mark.parametrize("field", CONFIG_VARIANTS)
def test_graphed_decoding_matches_eager_for_each_config_field(device, field):
    network = build_random_translator(**{field: CONFIG_VARIANTS[field]}).to(device)
    assert_graphs_match_eager(CudaGraphBackend(network), device)


def test_failed_capture_declines_in_the_probe_and_later_decodes_eagerly(device, monkeypatch, caplog):
    network = build_random_translator().to(device)
    backend = CudaGraphBackend(network)
    failing_capture = mock.Mock(side_effect=RuntimeError("operation not permitted when stream is capturing"))
    monkeypatch.setattr("fairseq_plugin.backends.cuda.graphs.capture_cuda_graph", failing_capture)
    assert_graphs_match_eager(backend, device)
    assert caplog.text.count("running a decoding step eagerly, since it cannot be captured: operation") == 1
    with pytest.raises(UnsupportedNetworkError, match="cannot be captured"):
        CudaGraphBackend(network)


def test_attention_options_decode_in_graphs_and_are_declined_by_fused_training(device):
    options = {"rotary_positions": True, "attention_kv_heads": 2, "qk_norm": True}
    network = build_random_translator(**options).to(device)
    assert_graphs_match_eager(CudaGraphBackend(network), device)
    require_standard_transformer(network, INFERENCE_CONFIG_FIELDS | set(options))
    for name, value in options.items():
        with pytest.raises(UnsupportedNetworkError, match=name.replace("_", "-")):
            require_fusable_network(build_random_translator(**{name: value}))


@pytest.mark.parametrize("modify", MODIFICATIONS)
def test_graphed_decoding_matches_a_modified_network_or_declines(device, modify, monkeypatch):
    network = build_random_translator().to(device)
    modify(network, monkeypatch)
    try:
        require_unmodified_modules(network)
        backend = CudaGraphBackend(network)
    except UnsupportedNetworkError:
        assert modify in (*MODULE_MODIFICATIONS, *CODE_MODIFICATIONS)
    else:
        assert_graphs_match_eager(backend, device)


@pytest.mark.parametrize("modify", [*MODULE_MODIFICATIONS, *CODE_MODIFICATIONS, edit_mask_to_sliding_window])
def test_fused_training_declines_a_modified_network(modify, monkeypatch):
    network = build_random_translator().train()
    require_fusable_network(copy.deepcopy(network))
    modify(network, monkeypatch)
    with pytest.raises(UnsupportedNetworkError):
        require_fusable_network(network)
    assert network.training and network.encoder.layers[0].training
