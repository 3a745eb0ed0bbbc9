import sys
from pathlib import Path

import pytest
import torch

from fairseq_plugin.utils.memory_mapping import mark_as_mapped, release_pages


def get_resident_kb(path):
    lines = Path("/proc/self/smaps").read_text().splitlines()
    start = next(index for index, line in enumerate(lines) if line.endswith(str(path)))
    return int(next(line for line in lines[start:] if line.startswith("Rss:")).split()[1])


@pytest.mark.skipif(sys.platform != "linux", reason="pages are released on Linux only")
def test_release_pages_evicts_a_mapped_tensor_and_preserves_its_values(tmp_path):
    values = torch.randn(1 << 20)
    torch.save(values, tmp_path / "values.pt")
    mapped = torch.load(tmp_path / "values.pt", mmap=True)
    mark_as_mapped([mapped])
    copy = mapped.clone()
    assert get_resident_kb(tmp_path / "values.pt") >= 4096

    release_pages(mapped)
    release_pages(copy)

    assert get_resident_kb(tmp_path / "values.pt") < 256
    assert torch.equal(mapped, values) and torch.equal(copy, values)
