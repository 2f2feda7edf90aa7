"""Whether a text belongs to the label that it got, or to none.

Among the labels, some label is always the likeliest. But the model's last hidden states show
whether a text is like that label's train texts: their mean over the text, and the state from which
the label is chosen. Real texts that were held back show how unlike is too unlike.
"""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from safetensors.numpy import load, save
from scipy.special import expit
from sklearn.preprocessing import normalize

from guessgym_train.engine.base import Engine, Tokens
from guessgym_train.engine.tree.trie import shared_length
from guessgym_train.predict.confidence import Array

_UNUSUAL = 0.1  # the quantile of real texts whose distance from their median is the spread
_LEAST_SPREAD = 0.05
_EDGE, _WIDTH = 1.75, 0.25  # in spreads: where confidence is halved, and how fast it falls there
_BATCH = 64


@dataclass(frozen=True)
class Scope:
    """Its sequences are prompts, each with the start that all replies share."""

    before: int  # the tokens on either side of the text
    after: int
    arrays: str  # the mean and deviation of train's features, and each label's direction
    usual: float = 0.0  # a real text's cosine to its label
    spread: float = 1.0

    @classmethod
    def of(
        cls, engine: Engine, sequences: Sequence[Tokens], labels: Sequence[int], count: int
    ) -> "Scope":
        """From train rows, with their places among `count` labels."""
        backwards = [tokens[::-1] for tokens in sequences]
        before, after = (shared_length(min(each), max(each)) for each in (sequences, backwards))
        features = _features(engine, sequences, before, after)
        mean, deviation = features.mean(axis=0), features.std(axis=0) + 1e-3
        sums = np.eye(count)[list(labels)].T @ normalize((features - mean) / deviation)
        directions = normalize(sums).astype(np.float16)
        arrays = save({"mean": mean, "deviation": deviation, "directions": directions})
        return cls(before, after, base64.b64encode(arrays).decode())

    def fitted(self, cosines: Array) -> "Scope":
        """To those of real texts that the model has not trained on."""
        unusual, usual = np.quantile(cosines, [_UNUSUAL, 0.5]).tolist()
        return replace(self, usual=usual, spread=max(usual - unusual, _LEAST_SPREAD))

    def cosines(self, engine: Engine, sequences: Sequence[Tokens], labels: Sequence[int]) -> Array:
        features, known = _features(engine, sequences, self.before, self.after), self._arrays
        units = normalize((features - known["mean"]) / known["deviation"])
        cosines: Array = (units * known["directions"][list(labels)]).sum(axis=1, dtype=float)
        return cosines

    def factors(self, cosines: Array) -> Array:
        factors: Array = expit(((cosines - self.usual) / self.spread + _EDGE) / _WIDTH)
        return factors

    @cached_property
    def _arrays(self) -> dict[str, Array]:
        return load(base64.b64decode(self.arrays))


def _features(engine: Engine, sequences: Sequence[Tokens], before: int, after: int) -> Array:
    rows = []
    for start in range(0, len(sequences), _BATCH):
        for states in engine.states(sequences[start : start + _BATCH]):
            end = max(len(states) - after, 1)  # a text may be shorter than what train's shared
            text = states[min(before, end - 1) : end].float().mean(dim=0)
            rows.append(torch.cat([text, states[-1].float()]))
    return torch.stack(rows).cpu().numpy()
