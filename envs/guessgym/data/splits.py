"""The split into train and eval that all environments use, and helpers for lists of rows."""

import gc
import hashlib
import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


def hold_out(
    items: Sequence[T],
    size: int,
    seed: int,
    fingerprints: Callable[[T], Sequence[str]],
    label: Callable[[T], str] = lambda item: "",
) -> tuple[list[T], list[T]]:
    """Split the items into train and up to `size` held-out ones, both in a seeded order.

    Items are ranked by a hash of the seed and their first fingerprint. So their order does not
    matter, and added items move few others. Labels are held out in proportion, and each stays in
    train. Items that share any fingerprint are copies, and stay on one side; more than `size` are
    held out only if no set of copies is that small.
    """
    copies = _sets_of_copies(items, fingerprints)
    # The split has a hash of its own. In its order, each side would begin with a few labels only.
    ranking = in_hash_order(copies, seed, key=lambda name: f"split {name}")
    labels = [[label(item) for item in copies[name]] for name in ranking]
    candidates = [ranking[rank] for rank in _in_stratified_order(labels)]

    chosen = set()
    room = size
    for name in candidates:
        if room <= 0:
            break
        if len(copies[name]) <= room:
            chosen.add(name)
            room -= len(copies[name])
    if size > 0 and not chosen:
        chosen.update(candidates[:1])

    train: list[T] = []
    held_out: list[T] = []
    for name in in_hash_order(copies, seed, key=str):
        side = held_out if name in chosen else train
        side.extend(copies[name])
    return train, held_out


def in_hash_order(items: Iterable[T], seed: int, key: Callable[[T], str]) -> list[T]:
    """Shuffle the items so that the order of any two depends only on the seed and their keys."""

    def rank(item: T) -> int:
        digest = hashlib.blake2b(f"{seed} {key(item)}".encode(), digest_size=7).digest()
        return int.from_bytes(digest)

    return sorted(items, key=rank)


def _sets_of_copies(
    items: Sequence[T], fingerprints: Callable[[T], Sequence[str]]
) -> dict[str, list[T]]:
    """Gather the items that shared fingerprints link, each set under its least first fingerprint.

    This is union-find, in which `parents` leads from a fingerprint towards the root of its set.
    """
    parents: dict[str, str] = {}

    def root_of(fingerprint: str) -> str:
        path = []
        while fingerprint in parents:
            path.append(fingerprint)
            fingerprint = parents[fingerprint]
        for visited in path:
            parents[visited] = fingerprint
        return fingerprint

    firsts = []
    for item in items:
        own = fingerprints(item)
        firsts.append(own[0])
        for other in own[1:]:
            if root_of(other) != root_of(own[0]):
                parents[root_of(other)] = root_of(own[0])

    if parents:
        linked = grouped(sorted(set(firsts)), root_of)
        least = {first: members[0] for members in linked for first in members}
        firsts = [least[first] for first in firsts]
    copies = defaultdict(list)
    for first, item in zip(firsts, items, strict=True):
        copies[first].append(item)
    return copies


def _in_stratified_order(labels_by_rank: list[list[str]]) -> list[int]:
    """Order the ranks that may be held out, so that any first few have the labels in proportion.

    A rank has a label for each of its copies, which may disagree.
    """
    ranks_by_label = defaultdict(list)
    last_rank = {}
    for rank, labels in enumerate(labels_by_rank):
        ranks_by_label[min(labels)].append(rank)
        for label in labels:
            last_rank[label] = rank
    kept_for_train = set(last_rank.values())

    quantiles = [0.0] * len(labels_by_rank)
    for ranks in ranks_by_label.values():
        for place, rank in enumerate(ranks):
            quantiles[rank] = (place + 0.5) / len(ranks)
    candidates = [rank for rank in range(len(labels_by_rank)) if rank not in kept_for_train]
    return sorted(candidates, key=quantiles.__getitem__)


@contextmanager
def in_bulk() -> Iterator[None]:
    """Pause the garbage collector, which would walk a million new rows over and over."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def shuffled(items: Iterable[T], seed: int) -> list[T]:
    """Return the items in a seeded random order, without touching the global generator."""
    result = list(items)
    random.Random(seed).shuffle(result)
    return result


def capped(items: list[T], limit: int) -> list[T]:
    """Return the first `limit` items, or all of them for a negative limit."""
    return items if limit < 0 else items[:limit]


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Gather the items that have equal keys, in the order in which each key first appears."""
    groups: dict[Hashable, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def stratified_split(
    items: Sequence[T], label: Callable[[T], Hashable], eval_size: int, seed: int
) -> tuple[list[T], list[T]]:
    """Hold out up to `eval_size` items by position, in proportion to their labels."""
    order = shuffled(range(len(items)), seed)
    spare = [
        ((rank + 0.5) / len(members), index)
        for members in grouped(order, lambda index: label(items[index]))
        for rank, index in enumerate(members[:-1])
    ]
    spare.sort(key=lambda entry: entry[0])
    held_out = [index for _, index in spare[:eval_size]]
    taken = set(held_out)
    return [items[i] for i in order if i not in taken], [items[i] for i in held_out]
