"""Seeded train and eval splits."""

import gc
import hashlib
import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def in_bulk() -> Iterator[None]:
    """Pauses the garbage collector, which else walks a million new rows over and over."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def shuffled(items: Iterable[T], seed: int) -> list[T]:
    result = list(items)
    random.Random(seed).shuffle(result)
    return result


def capped(items: list[T], limit: int) -> list[T]:
    """The first `limit` items, or all of them for a negative limit."""
    return items if limit < 0 else items[:limit]


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def stratified_split(
    items: Sequence[T],
    label: Callable[[T], Hashable],
    eval_size: int,
    seed: int,
    text: Callable[[T], str] | None = None,
) -> tuple[list[T], list[T]]:
    """Hold out up to `eval_size` items in proportion to their labels, leaving each label in train.

    With one seed a smaller eval split is part of every larger one, so a model trained beside a
    large split has not seen a small one. Given their `text`, items are ranked by its hash, so that
    adding some moves few others.
    """
    order = shuffled(range(len(items)), seed)
    if text:
        order.sort(
            key=lambda index: hashlib.sha256(f"{seed} {text(items[index])}".encode()).digest()
        )
    spare = [
        ((rank + 0.5) / len(members), index)
        for members in grouped(order, lambda index: label(items[index]))
        for rank, index in enumerate(members[:-1])
    ]
    spare.sort(key=lambda entry: entry[0])
    held_out = [index for _, index in spare[:eval_size]]
    taken = set(held_out)
    return [items[i] for i in order if i not in taken], [items[i] for i in held_out]
