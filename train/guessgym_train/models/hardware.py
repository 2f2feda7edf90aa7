"""Settings that depend on the machine."""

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


def accelerator() -> str:
    found = torch.accelerator.current_accelerator(check_available=True)
    return found.type if found else "cpu"


@cache
def checked_device(name: str | None = None) -> torch.device:
    """The named device or else the best, if it computes as the CPU does. Otherwise the CPU."""
    cpu = torch.device("cpu")
    try:
        device = torch.device(name or accelerator().replace("mps", "cpu"))  # MPS was never timed
    except RuntimeError:
        raise InputError(f"Unknown --device {name!r}. Try cpu, cuda or mps.") from None
    if device.type == "cuda" and device.index is None and (cards := torch.cuda.device_count()):
        # Otherwise every process of a launch would take memory on the first card.
        device = torch.device("cuda", max(int(os.environ.get("LOCAL_RANK", 0)), 0) % cards)
    try:
        if device.type == "cpu" or torch.allclose(_trial(device), _trial(cpu), 0.02, 0.02):
            return device
        fault = "gives other results than the CPU"
    except (RuntimeError, AssertionError, NotImplementedError, ImportError) as error:
        fault = f"fails ({str(error).strip().partition(chr(10))[0][:120]})"
    warn(f"The device {device} {fault}, so the CPU is used.")
    return cpu


@torch.inference_mode(False)
@torch.enable_grad()
def _trial(device: torch.device) -> torch.Tensor:
    """Attention on a small tree, forward and backward."""
    tree = PrefixTree()
    for branch in (range(70), [*range(66), 99, 98], [0, 1, 97]):
        tree.add(branch)
    numbers = torch.randn(1, 4, len(tree), 8, generator=torch.Generator().manual_seed(0))
    heads, plan = (
        numbers.to(device).requires_grad_(),
        AttentionPlan(tree, None, device),
    )
    output, _ = tree_attention(None, heads, heads[:, :2], heads[:, 2:], None, plan)
    [gradient] = torch.autograd.grad(output.log_softmax(dim=-1).square().sum(), heads)
    return torch.cat([output.detach().flatten(), gradient.flatten()]).cpu()


def best_dtype(device: torch.device) -> torch.dtype:
    """bf16 only where the hardware multiplies it; emulated, it is several times slower."""
    return torch.bfloat16 if has_native_bf16(device) else torch.float32


@contextmanager
def using_threads(threads: int | None = None) -> Iterator[None]:
    """By default, this process's part of the cores."""
    before = torch.get_num_threads()
    # `accelerate launch` and `torchrun` set OMP_NUM_THREADS=1 unasked.
    launched = "ACCELERATE_MIXED_PRECISION" in os.environ or "LOCAL_RANK" in os.environ
    if threads is None and launched and os.environ.get("OMP_NUM_THREADS") == "1":
        cores = psutil.cpu_count(logical=False) or 1
        if hasattr(os, "sched_getaffinity"):
            cores = min(cores, len(os.sched_getaffinity(0)))
        threads = max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)
    torch.set_num_threads(threads or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def return_freed_memory() -> None:
    """Between kinds of work, since the holes that one leaves in the heap do not fit the next."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def free_memory_mb(device: torch.device) -> float:
    on_card = device.type == "cuda"
    free = torch.cuda.mem_get_info(device)[0] if on_card else psutil.virtual_memory().available
    return free / 2**20


def peak_memory_mb() -> float:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 2**20
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()


def describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{processor_name()} ({device.type}), {torch.get_num_threads()} threads"
