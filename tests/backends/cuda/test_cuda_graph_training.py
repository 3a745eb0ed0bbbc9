"""fairseq-train with the CUDA graph step, compared with fairseq's own step."""

import json
import subprocess
import sys
from unittest import mock

import pytest
import torch
from support import (
    BIN_DIRECTORY,
    TRANSLATION_FLAGS,
    USER_DIR_FLAG,
    load_checkpoint_weights,
    parse_validation_metric,
    run_training,
)

from fairseq_plugin import InputError
from fairseq_plugin.backends.cuda import graphs
from fairseq_plugin.backends.graph import UnsupportedNetworkError
from fairseq_plugin.training import cuda_graphs, hooks

MODEL_FLAGS = (
    f"{TRANSLATION_FLAGS} --encoder-layers 1 --decoder-layers 1 --encoder-attention-heads 1 "
    "--optimizer notes_muon --full-softmax --log-interval 1"
)
# The time of Triton's interpreter grows with the padded rows and the updates. This gives three batches in an epoch.
SHORT_RUN_FLAGS = f"{MODEL_FLAGS} --encoder-embed-dim 32 --encoder-ffn-embed-dim 32 --batch-size 3"
NORM_KERNEL = "fused_model.apply_dropout_add_layer_norm"


@pytest.fixture(scope="module")
def data_8_pairs(corpus, translation_data, prepare_once):
    lines = (corpus / "train.tsv").read_text("utf-8").splitlines(keepends=True)
    (corpus / "train-8.tsv").write_text("".join(lines[:8]), "utf-8")
    flags = f"--train {corpus}/train-8.tsv --valid {corpus}/valid.tsv --vocab-from {translation_data}"
    return prepare_once("data-8-pairs", f"translation -s fr -t en {flags}")


@pytest.fixture
def graph_trainer_spy(device, dtype, monkeypatch):
    """Makes even a short run use CUDA graphs, and gives a mock that counts the runs that do."""
    monkeypatch.setattr(cuda_graphs, "MIN_CUDA_GRAPH_UPDATES", 0)
    monkeypatch.setattr("fairseq_plugin.backends.cuda.ragged.MIN_ROW_COUNT", 64)
    if device.type == "cpu":
        monkeypatch.setattr("fairseq_plugin.backends.cuda.graphed_update.DTYPE", dtype)
        monkeypatch.setattr("fairseq_plugin.tasks.base.has_fast_bf16", lambda _: False)
        monkeypatch.setattr("fairseq_plugin.optim.muon.has_fast_bf16", lambda _: False)
        monkeypatch.setattr(hooks, "should_use_cuda_graphs", lambda trainer, _: not trainer.task.cfg.no_graphs)
    with mock.patch.object(cuda_graphs, "CudaGraphTrainer", wraps=cuda_graphs.CudaGraphTrainer) as spy:
        yield spy


def parse_json_records(output, key):
    """Returns the records of --log-format json that contain `key`."""
    return [json.loads(line[line.index("{") :]) for line in output.splitlines() if f'"{key}"' in line]


def skip_model_probe(monkeypatch):
    """It takes seconds in Triton's interpreter."""
    monkeypatch.setattr("fairseq_plugin.backends.cuda.graphed_update.GraphedUpdate._compare_with_eager", mock.Mock())


def assert_falls_back_to_eager(data, output_directory, reason, tolerance):
    flags = f"{SHORT_RUN_FLAGS} --max-update 2 --disable-validation --dropout 0 --log-format json"
    output = run_training(data, output_directory / "fallback", flags)
    assert output.count("training eagerly") == 1 and reason in output
    assert [int(record["num_updates"]) for record in parse_json_records(output, "gnorm")] == [1, 2]
    run_training(data, output_directory / "eager", f"{flags} --no-graphs")
    paths = (output_directory / name / "checkpoint_last.pt" for name in ("fallback", "eager"))
    torch.testing.assert_close(*map(load_checkpoint_weights, paths), atol=tolerance, rtol=0)


@pytest.mark.parametrize("flags", ["", "--optimizer notes_adamw --update-freq 2 --clip-norm 0"])
def test_cuda_graph_step_matches_eager_metrics(data_8_pairs, graph_trainer_spy, dtype, tmp_path, flags):
    flags = f"{SHORT_RUN_FLAGS} --max-epoch 2 --dropout 0 --log-format json {flags}"
    graph_output = run_training(data_8_pairs, tmp_path / "graphs", flags)
    eager_output = run_training(data_8_pairs, tmp_path / "eager", f"{flags} --no-graphs")
    assert graph_trainer_spy.call_count == 1
    assert len(parse_json_records(graph_output, "gnorm")) >= 4
    tolerance = 2e-3 if dtype == torch.float32 else 0.05
    for key in ("gnorm", "train_gnorm", "valid_loss"):
        records = zip(parse_json_records(graph_output, key), parse_json_records(eager_output, key), strict=True)
        for actual, expected in records:
            assert actual.keys() == expected.keys()
            for name in actual:
                if not name.endswith(("ps", "wall", "gb_free", "ppl")):
                    assert float(actual[name]) == pytest.approx(float(expected[name]), rel=tolerance), name


@pytest.mark.parametrize(
    ("name", "kernel", "reason"),
    [
        (NORM_KERNEL, lambda x, y, bias, norm, _: x + 0 * (y + bias + norm.weight + norm.bias), "differs from eager"),
        (NORM_KERNEL, mock.Mock(side_effect=RuntimeError("no kernel image")), "on this GPU: no kernel image"),
        ("kernels.muon._update_kernel", mock.MagicMock(), "the fused optimizer step differs from eager"),
        ("kernels.muon._update_kernel", {}, "the fused kernels cannot run on this GPU"),
    ],
    ids=["wrong_result", "launch_failure", "wrong_muon_result", "muon_launch_failure"],
)
def test_failed_probe_falls_back_to_the_eager_step(
    data_8_pairs, graph_trainer_spy, tmp_path, monkeypatch, name, kernel, reason
):
    monkeypatch.setattr(f"fairseq_plugin.backends.cuda.{name}", kernel)
    if name != NORM_KERNEL:
        skip_model_probe(monkeypatch)
    assert_falls_back_to_eager(data_8_pairs, tmp_path, reason, tolerance=1e-4)


@pytest.mark.parametrize("function_name", ["_compute_gradient", "_update_weights"])
def test_failed_capture_after_the_first_update_falls_back_to_the_eager_step(
    data_8_pairs, graph_trainer_spy, dtype, tmp_path, monkeypatch, function_name
):
    capture_graph = graphs.capture_cuda_graph

    def capture_or_fail(function, device):
        if function.func.__name__ == function_name:
            raise RuntimeError("operation not permitted when stream is capturing")
        return capture_graph(function, device)

    monkeypatch.setattr(graphs, "capture_cuda_graph", capture_or_fail)
    skip_model_probe(monkeypatch)
    tolerance = 1e-3 if dtype == torch.float32 else 0.01
    assert_falls_back_to_eager(data_8_pairs, tmp_path, "when stream is capturing", tolerance)


@pytest.mark.parametrize("failed_rank", [None, 0, 1])
def test_all_processes_fall_back_if_one_fails_its_probe(monkeypatch, failed_rank):
    reasons = ["no kernel image" if rank == failed_rank else None for rank in range(2)]
    trainer_class = mock.Mock(side_effect=reasons[0] and UnsupportedNetworkError(reasons[0]))
    monkeypatch.setattr(cuda_graphs, "CudaGraphTrainer", trainer_class)
    monkeypatch.setattr(cuda_graphs.distributed_utils, "all_gather_list", lambda reason, group: [reason, reasons[1]])
    graph_trainer = cuda_graphs.build_cuda_graph_trainer(mock.Mock(data_parallel_world_size=2), mock.Mock())
    assert (graph_trainer is None) == (failed_rank is not None)
    assert trainer_class.return_value.close.called == (failed_rank == 1)


def test_cuda_graph_resume_is_bit_exact(data_8_pairs, graph_trainer_spy, tmp_path):
    flags = f"{SHORT_RUN_FLAGS} --max-epoch 2 --dropout 0.2 --both-ways-epochs 1"
    run_training(data_8_pairs, tmp_path / "uninterrupted", flags)
    run_training(data_8_pairs, tmp_path / "resumed", f"{flags} --stop-time-hours 1e-9")
    run_training(data_8_pairs, tmp_path / "resumed", f"{flags} --stop-time-hours 0")
    assert graph_trainer_spy.call_count == 3
    torch.testing.assert_close(
        load_checkpoint_weights(tmp_path / "resumed/checkpoint_last.pt"),
        load_checkpoint_weights(tmp_path / "uninterrupted/checkpoint_last.pt"),
        atol=0,
        rtol=0,
    )


def test_diverged_run_saves_no_checkpoint(data_8_pairs, graph_trainer_spy, tmp_path):
    with pytest.raises((InputError, SystemExit), match="--lr"):
        run_training(data_8_pairs, tmp_path, f"{SHORT_RUN_FLAGS} --max-epoch 1 --lr 1e30")
    assert graph_trainer_spy.called
    assert not list(tmp_path.glob("*.pt"))


@pytest.mark.parametrize("flags", ["", "--no-graphs"])
def test_out_of_memory_error_names_batch_flag(data_8_pairs, graph_trainer_spy, tmp_path, monkeypatch, flags):
    failing_loss = mock.Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory"))
    monkeypatch.setattr("fairseq_plugin.nn.translator.compute_linear_cross_entropy", failing_loss)
    with pytest.raises((InputError, SystemExit), match="a batch of --max-tokens 100 does not fit"):
        run_training(data_8_pairs, tmp_path, f"{SHORT_RUN_FLAGS} --max-tokens 100 --max-epoch 1 {flags}")


def test_distributed_cuda_graphs_match_gradient_accumulation(require_gpu, translation_data, tmp_path):
    """NCCL rejects two processes on one GPU, so they communicate through gloo."""
    flags = (
        f"{translation_data} {USER_DIR_FLAG} {MODEL_FLAGS} --max-tokens 100 --max-update 300 --dropout 0 "
        "--log-format simple --validate-interval 99"
    )
    torchrun = f"{sys.executable} -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"

    def train_to_final_loss(launcher, save_dir):
        result = subprocess.run(f"{launcher} {flags} --save-dir {save_dir}".split(), capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-3000:]
        assert "without CUDA graphs" not in result.stdout
        return parse_validation_metric(result.stdout, "loss")[-1]

    executable = BIN_DIRECTORY / "fairseq-train"
    single_process_loss = train_to_final_loss(
        f"{executable} --update-freq 2 --distributed-world-size 1", tmp_path / "single"
    )
    distributed_loss = train_to_final_loss(
        f"{torchrun} --no-python env LOCAL_RANK=0 {executable} --distributed-backend gloo", tmp_path / "distributed"
    )
    assert single_process_loss == pytest.approx(distributed_loss, rel=0.03)
