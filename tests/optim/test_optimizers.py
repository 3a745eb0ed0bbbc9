import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from fairseq_plugin.optim import muon
from fairseq_plugin.optim.adagrad import RowAdagrad
from fairseq_plugin.optim.optimizers import NotesAdamW, NotesMuon, NotesMuonConfig, tag_matrix
from fairseq_plugin.optim.schedule import NotesLinearSchedule


def create_parameters(*shapes):
    torch.manual_seed(0)
    return [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]


def test_adamw_with_deferred_scaling_and_clipping_matches_torch():
    actual = create_parameters((6, 4), (4,))
    expected = create_parameters((6, 4), (4,))
    optimizer = NotesAdamW(NotesMuonConfig(weight_decay=0.1, lr=[0.1]), actual)
    groups = [{"params": expected[:1], "weight_decay": 0.1}, {"params": expected[1:], "weight_decay": 0}]
    reference = torch.optim.AdamW(groups, lr=0.1, betas=(0.9, 0.98))
    for grad_factor in (0.01, 3.0, 0.1):
        optimizer.zero_grad()
        for parameter, reference_parameter in zip(actual, expected, strict=True):
            parameter.grad = torch.randn_like(parameter)
            reference_parameter.grad = parameter.grad * grad_factor
        optimizer.multiply_grads(grad_factor)
        torch.testing.assert_close(optimizer.clip_grad_norm(1.0), torch.nn.utils.clip_grad_norm_(expected, 1.0))
        optimizer.step()
        reference.step()
    torch.testing.assert_close(actual, expected)


def test_muon_matches_torch_on_each_stacked_block():
    stacked, unstacked = create_parameters((48, 16), (16, 40))
    initial_values = create_parameters((48, 16), (16, 40))
    tag_matrix(stacked, 3)
    tag_matrix(unstacked, 1)
    blocks = [torch.nn.Parameter(matrix.detach().clone()) for matrix in (*stacked.chunk(3), unstacked)]
    optimizer = NotesMuon(NotesMuonConfig(weight_decay=0.1, lr=[0.1], muon_momentum=0.9), [stacked, unstacked])
    reference = torch.optim.Muon(blocks, lr=0.1, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    for grad_factor in (1.0, 0.2, 5.0):
        stacked.grad = torch.randn_like(stacked)
        unstacked.grad = torch.randn_like(unstacked)
        for block, gradient in zip(blocks, (*stacked.grad.chunk(3), unstacked.grad), strict=True):
            block.grad = gradient * grad_factor
        optimizer.multiply_grads(grad_factor)
        optimizer.step()
        reference.step()
    expected_values = torch.cat(blocks[:3]), blocks[3]
    for actual, expected, initial in zip((stacked, unstacked), expected_values, initial_values, strict=True):
        assert (actual - expected).norm() < 0.05 * (expected - initial).norm()  # torch's Muon iterates in bf16


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("column_count", [16, 128])
def test_orthogonalize_maps_singular_values_near_one(bf16, column_count, monkeypatch):
    monkeypatch.setattr(muon, "has_fast_bf16", lambda device: bf16)
    matrices = torch.randn(3, 4 * column_count, column_count) * torch.linspace(1, 9, column_count)
    singular_values = torch.linalg.svdvals(muon.orthogonalize(matrices).float())
    assert 0.6 < singular_values.min() <= singular_values.max() < 1.35


def test_row_adagrad_matches_torch_adagrad_on_one_column():
    torch.manual_seed(0)
    actual = torch.zeros(9, 1)
    expected = torch.zeros(9, 1)
    optimizer = RowAdagrad([actual], {"lr": 0.3})
    reference = torch.optim.Adagrad([expected], lr=0.3)
    actual.grad = torch.zeros(9, 1)  # dense, as in data-parallel training, and with no used row
    optimizer.step()
    for rows in ([1, 4], [4, 2, 4], [0, 1, 4]):
        actual.grad = torch.sparse_coo_tensor([rows], torch.randn(len(rows), 1), (9, 1), check_invariants=True)
        expected.grad = actual.grad.to_dense() / 2
        optimizer.step(grad_factor=0.5)
        reference.step()
    torch.testing.assert_close(actual, expected)


def build_schedule(**flags):
    cfg = {"lr": [1.0], "warmup_updates": 4, "max_update": 0, "max_epoch": 0, "update_freq": [1], **flags}
    return NotesLinearSchedule(SimpleNamespace(**cfg), NotesAdamW(NotesMuonConfig(lr=[1.0]), create_parameters((2,))))


def test_lr_schedule_warms_up_and_decays_to_zero_at_earlier_limit():
    assert list(map(build_schedule(max_update=20).step_update, [0, 3, 12, 20])) == [0.25, 1, 0.5, 0]
    schedule = build_schedule(max_epoch=2, update_freq=[2], max_update=99)
    schedule.plan_remaining_updates(0, epoch=1, remaining_batches=17, shard_batch_counts=[19])
    assert list(map(schedule.step_update, [12, 20])) == [0.5, 0]


def test_lr_schedule_counts_updates_over_shards_and_update_frequencies():
    schedule = build_schedule(max_epoch=7, update_freq=[1, 2, 3])
    schedule.plan_remaining_updates(0, epoch=1, remaining_batches=9, shard_batch_counts=[10, 4])
    assert schedule.total_updates == 10 + 2 + 4 + 2 + 4 + 2 + 4


def test_lr_schedule_of_unbounded_run_decays_as_inverse_square_root():
    assert list(map(build_schedule().step_update, [3, 15, 399])) == [1, 0.5, 0.1]


def test_optimizer_step_and_state_dict_do_not_import_dynamo():
    program = """
import sys, torch
from fairseq_plugin.optim.muon import MuonAdamW
weight = torch.ones(2)
weight.grad = torch.ones(2)
optimizer = MuonAdamW([{"params": [weight]}], lr=0.25, betas=(0.9, 0.98), eps=0, weight_decay=0)
optimizer.step()
optimizer.load_state_dict(optimizer.state_dict())
print(weight.tolist(), "torch._dynamo" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[0.75, 0.75] False"
