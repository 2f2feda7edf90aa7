"""Choosing a device, and finding how much memory is free."""

import pytest
import torch

from guessgym import DataWarning, InputError
from guessgym_train.models import hardware

MB = 2**20


@pytest.mark.parametrize("name", ["cuda:99", "meta", "xla", "abacus"])
def test_a_named_device_that_does_not_work_is_refused(name):
    with pytest.raises(InputError, match=name):
        hardware.checked_device(name)


def test_a_device_that_nobody_named_gives_way_to_the_cpu(monkeypatch):
    monkeypatch.setattr(hardware, "accelerator", lambda: "meta")
    with pytest.warns(DataWarning, match="so the CPU is used"):
        assert hardware.checked_device.__wrapped__().type == "cpu"


@pytest.fixture
def any_device_works(monkeypatch):
    monkeypatch.setattr(hardware, "_trial", lambda device: torch.zeros(1))
    return hardware.checked_device.__wrapped__


def test_a_mac_uses_its_gpu_only_when_asked(any_device_works, monkeypatch):
    monkeypatch.setattr(hardware, "accelerator", lambda: "mps")
    assert [any_device_works(name).type for name in (None, "mps")] == ["cpu", "mps"]


def test_each_process_tries_its_own_gpu(any_device_works, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert any_device_works("cuda") == torch.device("cuda:2")


@pytest.mark.parametrize(
    "files",
    [
        {
            "own": "0::/pod/job",
            "pod/job/memory.max": "max",
            "pod/memory.max": 50 * MB,
            "pod/memory.current": 30 * MB,
            "pod/memory.stat": f"anon 1\ninactive_file {5 * MB}",
        },
        {
            "own": "5:cpu:/\n4:memory:/docker/abc",
            "memory/memory.limit_in_bytes": 50 * MB,
            "memory/memory.usage_in_bytes": 30 * MB,
            "memory/memory.stat": f"total_inactive_file {5 * MB}",
        },
    ],
    ids=["cgroup v2", "cgroup v1"],
)
def test_free_memory_is_within_a_containers_limit(files, tmp_path, monkeypatch):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(hardware, "_CGROUPS", tmp_path)
    monkeypatch.setattr(hardware, "_OWN_CGROUPS", tmp_path / "own")
    assert hardware.free_memory_mb(torch.device("cpu")) == 25
