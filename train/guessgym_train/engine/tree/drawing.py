"""Drawing tokens at the nodes of one pass, from their last hidden states."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import LogitsProcessorList, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from guessgym_train.engine.base import Sampling
from guessgym_train.engine.constraints import TokenIds
from guessgym_train.engine.tree.head import Head
from guessgym_train.engine.tree.kernels import kernels_for

_FEW_TOKENS = 1024  # If no node allows more, only those rows of the head are multiplied.


class TokenDrawer:
    """Draws tokens as `generate` would with the same settings."""

    def __init__(self, head: Head, sampling: Sampling) -> None:
        self._head = head
        self._temperature = sampling.temperature
        self._suppressed = list(sampling.suppress_tokens or ())
        self._filters = LogitsProcessorList()
        if sampling.top_k:
            self._filters.append(TopKLogitsWarper(sampling.top_k))
        if sampling.top_p is not None and sampling.top_p < 1:
            self._filters.append(TopPLogitsWarper(sampling.top_p))
        if sampling.min_p:
            self._filters.append(MinPLogitsWarper(sampling.min_p))

    def draw(
        self, hidden: Tensor, allowed: Sequence[TokenIds | None], points: NDArray[np.float32]
    ) -> NDArray[np.int64]:
        """Return a token for each of `points`, which are nodes × draws, and uniform in (0, 1].

        `allowed` has each node's tokens, or None where it is free. The host waits for the device
        here, and nowhere else in a pass.
        """
        few = [tokens for tokens in allowed if tokens is not None and len(tokens) <= _FEW_TOKENS]
        if len(few) < len(allowed):
            return self._draw_columns(self._all_logits(hidden, allowed), points)
        candidates = np.unique(np.concatenate(few))
        logits = self._head.logits(hidden, candidates.tolist())
        _bar_others(logits, [np.searchsorted(candidates, tokens) for tokens in few])
        return candidates[self._draw_columns(logits, points)]

    def _all_logits(self, hidden: Tensor, allowed: Sequence[TokenIds | None]) -> Tensor:
        logits = self._head.logits(hidden)
        if self._suppressed:
            is_free = np.array([tokens is None for tokens in allowed])
            logits[np.flatnonzero(is_free)[:, None], self._suppressed] = -torch.inf
        if any(tokens is not None for tokens in allowed):
            _bar_others(logits, allowed)
        return logits

    def _draw_columns(self, logits: Tensor, points: NDArray[np.float32]) -> NDArray[np.int64]:
        temperature = self._temperature
        if not temperature:
            columns = logits.argmax(dim=1, keepdim=True).expand(points.shape)
        else:
            if self._filters:
                logits = self._filters(None, logits.float() / temperature)
                temperature = 1.0
            on_device = torch.from_numpy(points).to(logits.device)
            columns = kernels_for(logits).draw(logits, temperature, on_device)
        drawn = columns.cpu().numpy()
        if drawn.max() >= logits.shape[1]:
            raise RuntimeError("The model's logits are not finite, so no token can be drawn.")
        return drawn


def _bar_others(logits: Tensor, allowed: Sequence[TokenIds | None]) -> None:
    """Leave each row only its allowed columns, or all of them where it has None."""
    barred = np.ones(logits.shape, dtype=bool)
    for row, columns in zip(barred, allowed, strict=True):
        row[slice(None) if columns is None else columns] = False
    logits.masked_fill_(torch.from_numpy(barred).to(logits.device), -torch.inf)
