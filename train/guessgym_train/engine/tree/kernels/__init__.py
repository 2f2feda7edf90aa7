"""The arithmetic of a pass. `plain` defines it in PyTorch, and `compiled` is the same in C.

Matmuls with a layer's weights are apart: `packing` chooses among the formats of `weights`.
"""

from types import ModuleType

from torch import Tensor

from guessgym_train.engine.tree.kernels import compiled, library, plain


def kernels_for(tensor: Tensor) -> ModuleType:
    """Return the fastest kernels for a tensor's device and type."""
    return compiled if library.accepts(tensor) else plain
