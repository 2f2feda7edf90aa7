"""What the machine has: devices, threads and memory."""

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import psutil
import torch

from guessgym.errors import InputError, warn
from guessgym_train.engine.tree.attention import tree_attention
from guessgym_train.engine.tree.kernels.packing import has_native_bf16
from guessgym_train.engine.tree.plan import AttentionPlan
from guessgym_train.engine.tree.trie import PrefixTree

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
# For cgroups of version 2 and of version 1: their folder, the files of the limit and of the
# memory in use, and the line of memory.stat that counts cached files, which can be dropped.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def accelerator() -> str:
    """Return the type of this machine's accelerator, such as "cuda", or else "cpu"."""
    found = torch.accelerator.current_accelerator(check_available=True)
    return found.type if found else "cpu"


@cache
def checked_device(name: str | None = None) -> torch.device:
    """Return the named device, or refuse it if it does not compute as the CPU does.

    With no name, return the best device that works.
    """
    if name:
        device = _device_named(name)
        fault = _fault_of(device)
        if fault:
            raise InputError(f"The device {name} {fault}. Use --device cpu, or leave it out.")
        return device
    if accelerator() == "mps":  # it is not known to be faster than a Mac's CPU
        return torch.device("cpu")
    device = _device_named(accelerator())
    fault = _fault_of(device)
    if fault:
        warn(f"The device {device} {fault}, so the CPU is used.")
        return torch.device("cpu")
    return device


def _device_named(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"Unknown --device {name!r}. Try cpu, cuda or mps.") from None
    if device.type == "cuda" and device.index is None and torch.cuda.device_count():
        # Otherwise every process of a launch would take memory on the first card.
        rank = max(int(os.environ.get("LOCAL_RANK", 0)), 0)
        return torch.device("cuda", rank % torch.cuda.device_count())
    return device


def _fault_of(device: torch.device) -> str | None:
    """Say what is wrong with the device, or return None if it works."""
    if device.type == "cpu":
        return None
    try:
        result = _trial(device)
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        return f"fails ({cause[:120]})"
    if not torch.allclose(result, _trial(torch.device("cpu")), rtol=0.02, atol=0.02):
        return "gives other results than the CPU"
    return None


@torch.inference_mode(False)
@torch.enable_grad()
def _trial(device: torch.device) -> torch.Tensor:
    """Return the output and the gradient of attention on a small tree."""
    tree = PrefixTree()
    for branch in (range(70), [*range(66), 99, 98], [0, 1, 97]):
        tree.add(branch)
    numbers = torch.randn(1, 4, len(tree), 8, generator=torch.Generator().manual_seed(0))
    heads = numbers.to(device).requires_grad_()
    plan = AttentionPlan(tree, None, device)
    output, _ = tree_attention(None, heads, heads[:, :2], heads[:, 2:], None, plan)
    [gradient] = torch.autograd.grad(output.log_softmax(dim=-1).square().sum(), heads)
    return torch.cat([output.detach().flatten(), gradient.flatten()]).cpu()


def best_dtype(device: torch.device) -> torch.dtype:
    """Choose bf16 only where the hardware has it, since emulated it is several times slower."""
    return torch.bfloat16 if has_native_bf16(device) else torch.float32


@contextmanager
def using_threads(threads: int | None = None) -> Iterator[None]:
    """Let PyTorch use that many threads for a while, by default this process's part of them."""
    before = torch.get_num_threads()
    # `accelerate launch` and `torchrun` set OMP_NUM_THREADS=1 unasked.
    launched = "ACCELERATE_MIXED_PRECISION" in os.environ or "LOCAL_RANK" in os.environ
    if threads is None and launched and os.environ.get("OMP_NUM_THREADS") == "1":
        threads = _cores_per_process()
    torch.set_num_threads(threads or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _cores_per_process() -> int:
    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(cores // processes, 1)


def return_freed_memory() -> None:
    """Hand freed memory back to the system.

    It is worth doing between kinds of work, since the holes that one leaves in the heap do not
    fit the next.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def free_memory_mb(device: torch.device) -> float:
    """Return how much more memory this process can take, within any container's limit."""
    if device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info(device)
    else:
        free_bytes = min([psutil.virtual_memory().available, *_free_bytes_in_cgroups()])
    return free_bytes / 2**20


def _free_bytes_in_cgroups() -> Iterator[int]:
    """Yield what is left under each limit that Linux has set for this process."""
    if not _OWN_CGROUPS.exists():
        return
    groups = set()
    for line in _OWN_CGROUPS.read_text().splitlines():
        own_group = Path(line.split(":", 2)[2].lstrip("/"))
        groups.update([own_group, *own_group.parents])
    for group in groups:
        for subfolder, limit_file, usage_file, cached_files in _CGROUP_FILES:
            folder = _CGROUPS / subfolder / group
            try:
                limit = int((folder / limit_file).read_text())
                usage = int((folder / usage_file).read_text())
                lines = (folder / "memory.stat").read_text().splitlines()
            except (OSError, ValueError):  # there is no such group, or its limit is "max"
                continue
            statistics = dict(line.split() for line in lines)
            yield max(limit - usage + int(statistics.get(cached_files, 0)), 0)


def peak_memory_mb() -> float:
    """Return the most memory that this process has held."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 2**20
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    units_per_mb = 2**20 if sys.platform == "darwin" else 2**10
    return peak / units_per_mb


def processor_name() -> str:
    """Return the CPU's model where the system tells it, and else its architecture."""
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        for line in cpuinfo.read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def describe_hardware(device: torch.device) -> str:
    """Name what computes, for a run's summary."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{processor_name()} ({device.type}), {torch.get_num_threads()} threads"
