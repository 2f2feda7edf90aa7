"""Split a stream of items into batches."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Yield the items in order, in lists of `size`. The last list may be shorter.

    Items are read only as they are needed. Python has `itertools.batched` from 3.12 on.
    """
    if size < 1:
        raise ValueError(f"A batch must hold at least one item, but the size is {size}.")
    remaining = iter(items)
    while True:
        batch = list(islice(remaining, size))
        if not batch:
            return
        yield batch
