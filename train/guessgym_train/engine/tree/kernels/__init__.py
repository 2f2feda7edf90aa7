"""The arithmetic of a pass. `plain` defines it in PyTorch, and `compiled` is the same in C."""

from types import ModuleType

import torch
from torch import Tensor

from guessgym_train.engine.tree.kernels import compiled, library, plain


def kernels_for(tensor: Tensor) -> ModuleType:
    fits = tensor.is_cpu and tensor.dtype in (torch.float32, torch.bfloat16)
    return compiled if fits and library.load() else plain
