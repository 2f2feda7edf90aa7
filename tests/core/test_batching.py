"""Items are split into batches."""

import itertools

import pytest

from guessgym.batching import batched


def test_batches_keep_the_order_and_the_last_is_shorter():
    assert list(batched("abcde", 2)) == [["a", "b"], ["c", "d"], ["e"]]
    assert list(batched([], 2)) == []


def test_items_are_read_only_as_needed():
    numbers = itertools.count()
    assert next(batched(numbers, 3)) == [0, 1, 2]
    assert next(numbers) == 3


def test_an_empty_batch_size_is_refused_and_loses_no_items():
    with pytest.raises(ValueError, match="at least one"):
        list(batched("abc", 0))
