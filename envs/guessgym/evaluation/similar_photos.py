"""Find a photo again after it was resized, compressed or brightened."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import imagehash
import numpy as np
from numpy.typing import NDArray

from guessgym.data.images import read_photo
from guessgym.task import Example

_MOST_DIFFERING_BITS = 6  # A perceptual hash has 64.
_HASHED_SIDE = 128  # A photo is shrunk to so many pixels before it is hashed.


def similar_photos(
    train: Sequence[Example], held_out: Sequence[Example]
) -> Iterator[tuple[Example, Example]]:
    """Yield each eval photo that has a near copy in train, together with that copy."""
    originals = _one_for_each_file(train)
    if not originals:
        return
    hashes = np.array([_perceptual_hash(example) for example in originals])
    for example in _one_for_each_file(held_out):
        distances = np.count_nonzero(hashes != _perceptual_hash(example), axis=1)
        if distances.min() <= _MOST_DIFFERING_BITS:
            yield example, originals[distances.argmin()]


def _one_for_each_file(examples: Sequence[Example]) -> list[Example]:
    return list({example.text: example for example in examples}.values())


def _perceptual_hash(example: Example) -> NDArray[np.bool_]:
    photo = read_photo(Path(example.text), _HASHED_SIDE)
    return imagehash.phash(photo).hash.flatten()
