"""Calling the matmuls of c/matmul.c and c/outer.c, and knowing when they beat PyTorch's."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from guessgym_train.engine.tree.kernels import library

# These are multiples of their namesakes in any build of c/matmul.c.
LINE = 16
PANEL = 32
_TILE = 12

_CACHED_WORDS = 100_000  # of a task's rows, so that they stay in a core's second cache
_FEW_ROWS = 48  # for each thread; fewer would wait for weights that every thread reads
_MANY_ROWS = 256  # from which PyTorch's own matmul is the faster in float32
_ON_AMD = bool(torch.cpu.get_capabilities().get("sse4a"))  # where it never is


class UpdateWords(NamedTuple):
    """A low-rank update `down @ up`, padded, and in words along what each factor sums over."""

    down: Tensor
    up: Tensor


def pairs_bf16() -> bool:
    """Return whether our kernels are this processor's fastest way to multiply in bf16."""
    kernels = library.load()
    return kernels is not None and kernels.has_pairs and not torch.cpu._is_amx_tile_supported()


def is_faster_for(rows: Tensor) -> bool:
    """Return whether our kernels take these rows, and multiply them faster than PyTorch."""
    if not library.accepts(rows) or rows.stride(1) != 1:
        return False
    if rows.dtype == torch.bfloat16:
        return pairs_bf16() and rows.shape[1] % 2 == 0
    return _ON_AMD or rows.shape[0] < _MANY_ROWS


def as_words(matrix: Tensor, depth_step: int, column_step: int) -> Tensor:
    """Pad columns × depth to whole steps, as 32-bit words. In bf16 a word is two neighbours."""
    columns, depth = matrix.shape
    numbers_a_word = 4 // matrix.dtype.itemsize
    padding = (0, -depth % (depth_step * numbers_a_word), 0, -columns % column_step)
    if any(padding):
        matrix = functional.pad(matrix, padding)
    return matrix.contiguous().view(torch.float32)


def multiply(
    rows: Tensor,
    panels: Tensor | None,
    update: UpdateWords | None,
    onto: Tensor | None,
    out: Tensor | None,
    between: Tensor | None,
) -> None:
    """Write `onto + rows @ (panels + update)` to `out`, and `rows @ update.down` to `between`."""
    count, width = rows.shape
    depth = width * rows.dtype.itemsize // 4
    words_a_row = depth + -depth % LINE
    down = up = None
    if update:
        down, up = update
        words_a_row += down.shape[1]
    threads = torch.get_num_threads()
    most_rows = max(_CACHED_WORDS // words_a_row, _FEW_ROWS)
    if count < _FEW_ROWS * threads and panels is not None:  # The threads share out the weights.
        chunks = math.ceil(count / most_rows)
        parts = threads
    else:
        chunks = math.ceil(count / (most_rows * threads)) * threads
        parts = 1
    chunk = _TILE * max(math.ceil(count / max(chunks * _TILE, 1)), 1)
    scratch = torch.empty(threads, chunk * words_a_row, dtype=torch.float32)
    product = rows, panels, down, up, onto, out, between
    library.loaded().run("multiply", *product, chunk, parts, scratch)


def outer(narrow: Tensor, wide: Tensor) -> Tensor:
    """Return `narrow.T @ wide`. PyTorch takes three times as long with the wide factor first."""
    if not (is_faster_for(wide) and narrow.stride(1) == 1):
        return narrow.T @ wide
    assert narrow.dtype == wide.dtype
    product = torch.zeros(narrow.shape[1], wide.shape[1], dtype=torch.float32)
    library.loaded().run("outer", narrow, wide, product)
    return product
