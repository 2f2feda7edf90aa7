"""Whether a text belongs to the label that it got, or to none.

Among the labels, some label is always the likeliest. But the model's last hidden states show
whether a text is like that label's train texts. A text's features are the mean of its own states,
and the state from which the label is chosen. Real texts that were held back show how unlike is too
unlike.
"""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from safetensors.numpy import load, save
from scipy.special import expit
from sklearn.preprocessing import normalize

from guessgym.batching import batched
from guessgym_train.engine.base import Engine
from guessgym_train.engine.tokens import Tokens
from guessgym_train.engine.tree.trie import shared_length
from guessgym_train.predict.confidence import Array
from guessgym_train.predict.words import has_words

_BATCH = 64
_LEAST_DEVIATION = 1e-3

# The spread of real texts' cosines is the gap between their median and this quantile.
_LOW_QUANTILE = 0.1
_LEAST_SPREAD = 0.05
_EDGE = 1.75  # So many spreads below the median, the confidence is halved.
_EDGE_WIDTH = 0.25  # It falls over about this many spreads.
# With few held-back rows, two wrong guesses widen the spread until even a cosine of 0, which is no
# likeness at all, would pass. So the edge is at least this share of the median.
_LOWEST_EDGE = 0.25

# Train's texts have a distance of about 1. Between these two, a text goes from near to far.
_NEAR = 1.25
_FAR = 1.4
_FAR_EDGE = 0.5  # A far text's confidence is halved at this share of the median cosine.
_FAR_EDGE_WIDTH = 0.02


class Likeness(NamedTuple):
    """How much each of some texts is like those of train."""

    cosines: Array  # to the train texts of its own label
    distances: Array  # of its mean state from train's, in standard deviations


@dataclass(frozen=True)
class Scope:
    """What train's texts are like. A calibration stores these fields.

    The sequences that it takes are prompts, each followed by the start that all replies share.
    """

    before: int  # So many tokens come before the text,
    after: int  # and so many after it.
    arrays: str  # These are the mean and deviation of train's features, and each label's direction.
    usual: float = 0.0  # This is the median cosine of real texts.
    spread: float = 1.0
    needs_words: bool | None = None  # Train has hardly any bare URL or number, if that is known.
    ignores_case: bool = False  # Train is known to have hardly any text in capitals.

    @classmethod
    def of(
        cls, engine: Engine, sequences: Sequence[Tokens], labels: Sequence[int], label_count: int
    ) -> "Scope":
        """Measure some train rows. `labels` has the place of each one's label."""
        before = _shared_by_all(sequences)
        after = _shared_by_all([tokens[::-1] for tokens in sequences])
        features = _features(engine, sequences, before, after)
        mean = features.mean(axis=0)
        deviation = features.std(axis=0) + _LEAST_DEVIATION

        sums_by_label = np.zeros((label_count, len(mean)))
        np.add.at(sums_by_label, list(labels), normalize((features - mean) / deviation))
        directions = normalize(sums_by_label).astype(np.float16)
        arrays = save({"mean": mean, "deviation": deviation, "directions": directions})
        return cls(before, after, base64.b64encode(arrays).decode())

    def fitted(self, cosines: Array) -> "Scope":
        """Return the scope with its edge set by real texts that the model has not trained on."""
        low, median = np.quantile(cosines, [_LOW_QUANTILE, 0.5]).tolist()
        widest = median * (1 - _LOWEST_EDGE) / _EDGE
        spread = min(median - low, widest)
        return replace(self, usual=median, spread=max(spread, _LEAST_SPREAD))

    def likeness(
        self, engine: Engine, sequences: Sequence[Tokens], labels: Sequence[int]
    ) -> Likeness:
        """Compare each sequence with train, and with the train rows of its label."""
        known = self._arrays
        features = _features(engine, sequences, self.before, self.after)
        standardised = (features - known["mean"]) / known["deviation"]
        directions = known["directions"][list(labels)]
        cosines = (normalize(standardised) * directions).sum(axis=1, dtype=float)
        mean_states, _ = np.hsplit(standardised, 2)
        return Likeness(cosines, np.sqrt(np.square(mean_states).mean(axis=1, dtype=float)))

    def in_scope(self, likeness: Likeness, texts: Sequence[str] | None) -> Array:
        """Return how surely, from 0 to 1, each text belongs to its label. Photos have no `texts`.

        A text that is far from all of train, as "-" or "ok" is from sentences, can lie in a label's
        direction by chance. So it needs a higher cosine than a near one does.
        """
        cosines = likeness.cosines
        if_near: Array = expit(((cosines - self.usual) / self.spread + _EDGE) / _EDGE_WIDTH)
        if texts is None:
            return if_near

        if_far = np.minimum(if_near, expit((cosines - _FAR_EDGE * self.usual) / _FAR_EDGE_WIDTH))
        farness = np.interp(likeness.distances, [_NEAR, _FAR], [0, 1])
        blended = (1 - farness) * if_near + farness * if_far

        # Where nothing is known of train's words, a text without any is let in only if it is near.
        need_for_words = farness if self.needs_words is None else float(self.needs_words)
        is_worded = [has_words(text) for text in texts]
        return np.where(is_worded, blended, (1 - need_for_words) * blended)

    @cached_property
    def _arrays(self) -> dict[str, Array]:
        return load(base64.b64decode(self.arrays))


def _shared_by_all(sequences: Sequence[Tokens]) -> int:
    """Return the length of the prefix that all the sequences have."""
    return shared_length(min(sequences), max(sequences))


def _features(engine: Engine, sequences: Sequence[Tokens], before: int, after: int) -> Array:
    """Return, for each sequence, the mean state of its text and then its last state."""
    rows = []
    for batch in batched(sequences, _BATCH):
        for states in engine.states(batch):
            # A text may be shorter than what train's texts shared, but it keeps one state.
            end = max(len(states) - after, 1)
            start = min(before, end - 1)
            mean_state = states[start:end].float().mean(dim=0)
            rows.append(torch.cat([mean_state, states[-1].float()]))
    return torch.stack(rows).cpu().numpy()
