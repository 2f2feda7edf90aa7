"""The split into train and eval that all environments use, and helpers for lists of rows."""

import gc
import hashlib
import heapq
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

_HASH_BYTES = 7
_ODD_MULTIPLIER = 0x9E3779B97F4A7C15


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
    # Copies share a rank, which therefore also names their set.
    ranks = [_hash(seed, f"split {name}") for name in _names_of_sets(items, fingerprints)]
    set_sizes = Counter(ranks)

    chosen = set()
    too_large = []
    room = size
    for rank in _in_stratified_order(ranks, map(label, items)):
        if room <= 0:
            break
        if set_sizes[rank] <= room:
            chosen.add(rank)
            room -= set_sizes[rank]
        else:
            too_large.append(rank)
    if not chosen:
        chosen.update(too_large[:1])

    # In the order of their ranks, train would begin with the labels whose eval rows end first.
    order = sorted(range(len(items)), key=lambda index: _scrambled(ranks[index]))
    train = [items[index] for index in order if ranks[index] not in chosen]
    held_out = [items[index] for index in order if ranks[index] in chosen]
    return train, held_out


def in_hash_order(items: Iterable[T], seed: int, key: Callable[[T], str]) -> list[T]:
    """Shuffle the items so that the order of any two depends only on the seed and their keys."""
    return sorted(items, key=lambda item: _hash(seed, key(item)))


def _hash(seed: int, text: str) -> int:
    digest = hashlib.blake2b(f"{seed} {text}".encode(), digest_size=_HASH_BYTES).digest()
    return int.from_bytes(digest)


def _scrambled(rank: int) -> int:
    """Map ranks one to one onto numbers in an unrelated order, more cheaply than a hash would."""
    return rank * _ODD_MULTIPLIER % (1 << 8 * _HASH_BYTES)


def _names_of_sets(items: Sequence[T], fingerprints: Callable[[T], Sequence[str]]) -> list[str]:
    """Name each item's set of copies, by the least of the first fingerprints in the set.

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

    if not parents:
        return firsts
    linked = grouped(sorted(set(firsts)), root_of)
    least = {first: members[0] for members in linked for first in members}
    return [least[first] for first in firsts]


def _in_stratified_order(ranks: Sequence[int], labels: Iterable[str]) -> Iterator[int]:
    """Yield the ranks that may be held out, so that any first few have the labels in proportion."""
    label_of_set: dict[int, str] = {}
    last_rank: dict[str, int] = {}
    for rank, label in zip(ranks, labels, strict=True):
        if label <= label_of_set.get(rank, label):  # copies that disagree count under the least
            label_of_set[rank] = label
        if rank >= last_rank.get(label, 0):
            last_rank[label] = rank
    kept_for_train = set(last_rank.values())

    def with_quantiles(of_one_label: list[int]) -> Iterator[tuple[float, int]]:
        for place, rank in enumerate(sorted(of_one_label)):
            yield (place + 0.5) / len(of_one_label), rank

    by_label = grouped(label_of_set, label_of_set.__getitem__)
    for _, rank in heapq.merge(*map(with_quantiles, by_label)):
        if rank not in kept_for_train:
            yield rank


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
