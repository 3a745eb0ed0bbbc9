"""fairseq's commands on a simulated GPU that torch reports as available, but has no kernels for."""

from unittest import mock

import pytest
import torch
from support import TRANSLATION_FLAGS, parse_output_lines, run_fairseq, run_training

from fairseq_plugin import InputError, register
from fairseq_plugin.compat.unusable_gpu import hide_unusable_gpu

LAUNCH_ERROR = "CUDA error: no kernel image is available for execution on the device"
WARNING = f"running on the CPU, since torch cannot use the GPU: {LAUNCH_ERROR}"


@pytest.fixture
def simulate_gpus(monkeypatch):
    register()
    upstream_ones = torch.ones

    def create_ones(*args, **options):
        if str(options.get("device")).startswith("cuda"):
            raise RuntimeError(f"{LAUNCH_ERROR}\nCompile with TORCH_USE_CUDA_DSA")
        return upstream_ones(*args, **options)

    def install_mocks(capability=(7, 0)):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_86", "sm_90"])
        monkeypatch.setattr(torch, "ones", create_ones)

    return install_mocks


def test_fairseq_commands_fall_back_to_the_cpu(simulate_gpus, translation_data, tmp_path):
    simulate_gpus()
    output = run_training(translation_data, tmp_path, f"{TRANSLATION_FLAGS} --max-update 1 --optimizer adam")
    assert WARNING in output
    saved_config = torch.load(tmp_path / "checkpoint_last.pt", weights_only=True)["cfg"]
    assert saved_config["dataset"]["max_tokens"] == 1200  # the default of a CPU

    flags = f"{translation_data} --task notes_translation --path {tmp_path}/checkpoint_last.pt --backend eager"
    for command in ("generate", "interactive"):
        simulate_gpus()
        output = run_fairseq(command, f"{flags} --beam 1 --max-len-a 0 --max-len-b 2", "Bonjour.\n")
        assert WARNING in output and parse_output_lines(output, "D")


@pytest.mark.parametrize("flag", ["--fp16", "--amp", "--distributed-world-size 2"])
def test_gpu_flags_on_an_unusable_gpu_are_an_error(simulate_gpus, translation_data, tmp_path, flag):
    simulate_gpus()
    with pytest.raises(InputError, match=f"needs a GPU, .* cannot use cuda:0 \\({LAUNCH_ERROR}\\); .* --cpu"):
        run_training(translation_data, tmp_path, f"{TRANSLATION_FLAGS} --max-update 1 {flag}")


def test_cpu_flag_hides_an_unusable_gpu_without_a_warning(simulate_gpus, caplog):
    simulate_gpus()
    assert hide_unusable_gpu({"cpu": True, "distributed_world_size": 2})
    assert not torch.cuda.is_available() and not caplog.records


@pytest.mark.parametrize(("capability", "launch_count"), [((9, 0), 0), ((8, 9), 0), ((8, 0), 1), ((12, 0), 1)])
def test_usable_gpu_stays_and_only_an_unlisted_one_is_probed(simulate_gpus, monkeypatch, capability, launch_count):
    simulate_gpus(capability)
    monkeypatch.setattr(torch, "ones", mock.Mock())
    assert not hide_unusable_gpu({})
    assert torch.cuda.is_available() and torch.ones.call_count == launch_count
