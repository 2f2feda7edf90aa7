"""A space of any Unicode text. `gymnasium.spaces.Text` rejects Czech and breaks async envs.

An async vector env passes its observations through shared memory. There, each env has a slot of
a fixed size, which holds the length of its text and then the text in UTF-8.
"""

import multiprocessing
from collections.abc import Sequence
from multiprocessing.context import BaseContext
from multiprocessing.sharedctypes import SynchronizedArray
from types import ModuleType
from typing import TypeAlias, overload

import gymnasium
from gymnasium.vector.utils import (
    create_shared_memory,
    read_from_shared_memory,
    write_to_shared_memory,
)

from guessgym.limits import MAX_ROW_CHARS

_SharedBytes: TypeAlias = "SynchronizedArray[int]"

_SAMPLE_ALPHABET = "abcdefghijklmnopqrstuvwxyzáčďéěíňóřšťúůýž <>/"
_LONGEST_SAMPLE = 39
_LENGTH_BYTES = 4
_SLOT_BYTES = 4 * MAX_ROW_CHARS + 2**18  # the longest row in UTF-8, and room for instructions


class UnicodeText(gymnasium.Space[str]):
    """The space of all strings."""

    def contains(self, x: object) -> bool:
        """Tell whether `x` is a string."""
        return isinstance(x, str)

    def sample(self, mask: object = None, probability: object = None) -> str:
        """Return a short random text. Gymnasium's `mask` and `probability` are ignored."""
        length = self.np_random.integers(1, _LONGEST_SAMPLE + 1)
        picks = self.np_random.integers(len(_SAMPLE_ALPHABET), size=length)
        return "".join(_SAMPLE_ALPHABET[pick] for pick in picks)

    @property
    def is_np_flattenable(self) -> bool:
        """Text of any length fits no array."""
        return False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UnicodeText)

    def __repr__(self) -> str:
        return "UnicodeText()"


class _SharedTexts(Sequence[str]):
    """A live view of the slots. An async vector env gets it once, and copies it at each step."""

    def __init__(self, memory: _SharedBytes, count: int) -> None:
        self._memory = memory
        self._count = count

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[str, ...]: ...
    def __getitem__(self, index: int | slice) -> str | tuple[str, ...]:
        if isinstance(index, slice):
            return tuple(self)[index]
        position = range(self._count)[index]  # counts from the end, and raises, as a list would
        slot = _slot(self._memory, position)
        length = int.from_bytes(slot[:_LENGTH_BYTES])
        return str(slot[_LENGTH_BYTES : _LENGTH_BYTES + length], "utf-8", "surrogatepass")

    def __deepcopy__(self, memo: object) -> tuple[str, ...]:
        return tuple(self)


def _slot(memory: _SharedBytes, index: int) -> memoryview:
    all_slots = memoryview(memory.get_obj()).cast("B")
    return all_slots[index * _SLOT_BYTES : (index + 1) * _SLOT_BYTES]


@create_shared_memory.register(UnicodeText)
def _create_slots(
    space: UnicodeText, n: int = 1, ctx: BaseContext | ModuleType = multiprocessing
) -> _SharedBytes:
    return ctx.Array("B", n * _SLOT_BYTES)


@read_from_shared_memory.register(UnicodeText)
def _view_slots(space: UnicodeText, shared_memory: _SharedBytes, n: int = 1) -> _SharedTexts:
    return _SharedTexts(shared_memory, n)


@write_to_shared_memory.register(UnicodeText)
def _write_slot(space: UnicodeText, index: int, value: str, shared_memory: _SharedBytes) -> None:
    encoded = value.encode("utf-8", "surrogatepass")
    record = len(encoded).to_bytes(_LENGTH_BYTES) + encoded
    if len(record) > _SLOT_BYTES:
        raise ValueError("An observation is too long to share; pass shared_memory=False.")
    _slot(shared_memory, index)[: len(record)] = record
