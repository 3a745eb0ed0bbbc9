"""The code paths that only a GPU takes, run on CPU tensors whose `is_cuda` is patched."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from support import build_random_batch, build_random_translator

from fairseq_plugin.backends import batching
from fairseq_plugin.backends.eager.backend import EagerBackend
from fairseq_plugin.backends.search import run_beam_search
from fairseq_plugin.nn.baselines.word2vec import Word2Vec
from fairseq_plugin.nn.layout import PaddedLayout
from fairseq_plugin.nn.ops.dropout import add_with_dropout
from fairseq_plugin.optim.muon import MuonAdamW
from fairseq_plugin.search.options import SearchOptions


@contextmanager
def simulate_gpu():
    with mock.patch.object(torch.Tensor, "is_cpu", False), mock.patch.object(torch.Tensor, "is_cuda", True):
        yield


def compute_on_gpu_and_cpu(compute):
    cpu_result = compute()
    with simulate_gpu():
        return compute(), cpu_result


def test_padded_layout_matches_packed_loss_and_gradients():
    model, source, target = (
        build_random_translator().train(),
        build_random_batch([16, 14, 12]),
        build_random_batch([15, 16, 11], seed=1),
    )

    def compute_gradients():
        loss = model.compute_loss(source, target, target, 0.1).smoothed_loss
        return loss, *torch.autograd.grad(loss, list(model.parameters()))

    with mock.patch("fairseq_plugin.nn.transformer.stack.PaddedLayout", wraps=PaddedLayout) as padded_layout:
        torch.testing.assert_close(*compute_on_gpu_and_cpu(compute_gradients), atol=1e-4, rtol=1e-4)
    assert padded_layout.call_count == 2 and torch.backends.cuda.cudnn_sdp_enabled()


def test_gpu_cache_selection_matches_cpu_search():
    model, source = build_random_translator(), build_random_batch([3, 9, 2, 7, 12, 4, 5, 11, 6])

    def run_search():
        results = run_beam_search(EagerBackend(model), source, SearchOptions(3, max_len_a=1, max_len_b=1))
        return [
            (torch.from_numpy(hypothesis.tokens), torch.from_numpy(hypothesis.cumulative_log_probs))
            for hypotheses in results
            for hypothesis in hypotheses
        ]

    torch.testing.assert_close(*compute_on_gpu_and_cpu(run_search), atol=1e-4, rtol=0)


def test_gpu_dropout_preserves_the_mean():
    with simulate_gpu():
        x = add_with_dropout(torch.zeros(100_000), torch.ones(100_000), 0.3)
    assert (x.mean(), (x == 0).float().mean()) == pytest.approx((1, 0.3), abs=0.01)


def test_unchunked_muon_and_word2vec_match_chunked(monkeypatch):
    monkeypatch.setattr("fairseq_plugin.optim.muon.MAX_STACKED_ELEMENTS", 1)
    monkeypatch.setattr("fairseq_plugin.nn.baselines.word2vec.CPU_BLOCK_CHUNK_SIZE", 1)

    def run_update():
        torch.manual_seed(0)
        model = Word2Vec({"embed_dim": 8}, 8)
        model.encoder.output.weight.data.normal_()
        model.compute_loss(
            torch.randint(8, (3, 6)), torch.zeros(3, 6), torch.randint(8, (3, 4)), is_cbow=True
        ).backward()
        MuonAdamW([{"params": list(model.parameters()), "blocks": 1}], lr=0.1, momentum=0.9, weight_decay=0.1).step()
        return list(model.parameters())

    torch.testing.assert_close(*compute_on_gpu_and_cpu(run_update), atol=2e-3, rtol=0)


def test_batch_size_follows_gpu_memory(monkeypatch):
    backend = EagerBackend(build_random_translator())
    sizes = []
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: mock.Mock(total_memory=30 << 20))
    monkeypatch.setattr(backend.network, "parameters", lambda: iter([mock.Mock(device=torch.device("cuda"))]))
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: tensor)
    batching.map_batches(lambda tokens: sizes.append(len(tokens)) or tokens, [[5] * 10] * 7, backend)
    assert sizes == [3, 3, 1]
