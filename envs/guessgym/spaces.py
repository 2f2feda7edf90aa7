"""A space of any Unicode text. `gymnasium.spaces.Text` rejects Czech and breaks async envs."""

import multiprocessing
from collections.abc import Sequence
from typing import Any

import gymnasium
from gymnasium.vector.utils import (
    create_shared_memory,
    read_from_shared_memory,
    write_to_shared_memory,
)

from guessgym.limits import MAX_ROW_CHARS

_SAMPLE_ALPHABET = "abcdefghijklmnopqrstuvwxyzáčďéěíňóřšťúůýž <>/"
_LENGTH_BYTES = 4
_SLOT_BYTES = 4 * MAX_ROW_CHARS + 2**18  # the longest row in UTF-8, and room for instructions


class UnicodeText(gymnasium.Space[str]):
    def contains(self, x: Any) -> bool:
        return isinstance(x, str)

    def sample(self, mask: Any = None, probability: Any = None) -> str:
        picks = self.np_random.integers(len(_SAMPLE_ALPHABET), size=self.np_random.integers(1, 40))
        return "".join(_SAMPLE_ALPHABET[pick] for pick in picks)

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UnicodeText)

    def __repr__(self) -> str:
        return "UnicodeText()"


class _SharedTexts(Sequence[str]):
    """A live view: an async vector env asks for it once, and deep-copies it at each step."""

    def __init__(self, memory: Any, count: int) -> None:
        self._memory, self._count = memory, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(self)[index]
        slot = _slot(self._memory, range(self._count)[index])
        length = int.from_bytes(slot[:_LENGTH_BYTES])
        return str(slot[_LENGTH_BYTES : _LENGTH_BYTES + length], "utf-8", "surrogatepass")

    def __deepcopy__(self, memo: Any) -> tuple[str, ...]:
        return tuple(self)


def _slot(memory: Any, index: int) -> memoryview:
    return memoryview(memory.get_obj()).cast("B")[index * _SLOT_BYTES : (index + 1) * _SLOT_BYTES]


@create_shared_memory.register(UnicodeText)
def _create(space: UnicodeText, n: int = 1, ctx: Any = multiprocessing) -> Any:
    return ctx.Array("B", n * _SLOT_BYTES)


@read_from_shared_memory.register(UnicodeText)
def _read(space: UnicodeText, shared_memory: Any, n: int = 1) -> Any:
    return _SharedTexts(shared_memory, n)


@write_to_shared_memory.register(UnicodeText)
def _write(space: UnicodeText, index: int, value: str, shared_memory: Any) -> None:
    encoded = value.encode("utf-8", "surrogatepass")
    record = len(encoded).to_bytes(_LENGTH_BYTES) + encoded
    if len(record) > _SLOT_BYTES:
        raise ValueError("An observation is too long to share; pass shared_memory=False.")
    _slot(shared_memory, index)[: len(record)] = record
