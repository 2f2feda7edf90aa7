"""The output head: from last hidden states to logits, or straight to the scores of tokens."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from guessgym_train.engine.base import Logits, Scoring
from guessgym_train.engine.tree.kernels import kernels_for
from guessgym_train.engine.tree.kernels.packing import matmul_dtype, packed
from guessgym_train.engine.tree.kernels.panels import Panels

_MOST_PACKED = 2**26  # numbers
_LOGITS_AT_ONCE = {"cpu": 160}  # rows; on other devices 1,024


class Summary(NamedTuple):
    """All that an update needs of each position's distribution, at a width of the hidden state."""

    top: Tensor  # the likeliest token
    logprob: Tensor  # of that token
    entropy: Tensor
    offset: Tensor  # the head's expected row less the top token's, as the two nearly cancel


class Head:
    """It holds until the weights change."""

    def __init__(self, module: Any, config: Any) -> None:
        self._module, self._packed = module, dict[torch.dtype, Any]()
        self._scale = getattr(config, "logit_scale", 1) / getattr(config, "logits_scaling", 1)
        self._cap = getattr(config, "final_logit_softcapping", None)
        self._linear = type(module) is nn.Linear and module.bias is None

    def logits(self, hidden: Tensor, tokens: Sequence[int] = ()) -> Tensor:
        """Of the whole vocabulary, or only of `tokens`."""
        if self._linear and not torch.is_grad_enabled():
            logits = self._times(hidden, tokens)
        else:
            logits = self._module(hidden)[:, list(tokens)] if tokens else self._module(hidden)
        logits = logits if self._scale == 1 else logits * self._scale
        return torch.tanh(logits / self._cap) * self._cap if self._cap else logits

    def summarises(self, scoring: Scoring) -> bool:
        """Whether a `Summary` gives these scores and their gradients. If so, no logits are kept."""
        if not self._linear or self._cap or scoring.supports is not None:
            return False
        more = scoring.entropy_gradient or self._module.weight.requires_grad
        return not (more and torch.is_grad_enabled())

    def scores(self, hidden: Tensor, rows: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """The log-probability of each target after its row of `hidden`, and the entropy there."""
        temperature, weight = temperature / self._scale, self._module.weight
        summary = self._summaries(hidden.detach(), temperature, hidden.requires_grad)
        top, logprob, entropy, offset = (each[rows] for each in summary)
        own, toward = hidden[rows].float(), weight[targets].float() - weight[top].float()
        logprobs = logprob + (own * toward.detach()).sum(dim=1) / temperature
        if hidden.requires_grad:  # this is 0, with the gradient that `logprob` lacks
            logprobs = logprobs - ((own - own.detach()) * offset).sum(dim=1) / temperature
        return torch.stack([logprobs, entropy])

    def _summaries(self, hidden: Tensor, temperature: float, for_update: bool) -> Summary:
        """Into room made first: results left between freed logits would fragment the heap."""
        count, size = len(hidden), _LOGITS_AT_ONCE.get(hidden.device.type, 1024)
        floats = partial(hidden.new_empty, count, dtype=torch.float32)
        offset = floats(hidden.shape[1] if for_update else 1)
        whole = Summary(hidden.new_empty(count, dtype=torch.int64), floats(), floats(), offset)
        for rows in (slice(start, start + size) for start in range(0, count, size)):
            part = self._summary(hidden[rows], temperature, for_update)
            for room, values in zip(whole, part, strict=True):
                room[rows] = values
        return whole

    @torch.no_grad()
    def _summary(self, hidden: Tensor, temperature: float, for_update: bool) -> Summary:
        odds, weight = self._times(hidden), self._module.weight
        top, total, weighted = kernels_for(odds).odds(odds, temperature)
        offset = total[:, None]
        if for_update:
            offset = (self._times_back(odds) - offset * weight[top]) / (1 + offset)
        return Summary(top, -total.log1p(), total.log1p() - weighted / (1 + total), offset)

    def _times(self, hidden: Tensor, tokens: Sequence[int] = ()) -> Tensor:
        weight = self._module.weight
        rows = hidden.to(dtype := matmul_dtype(weight))
        if not tokens and dtype not in self._packed:
            self._packed[dtype] = packed([weight], dtype, _MOST_PACKED)
        with torch.autocast(rows.device.type, enabled=False):
            if not tokens and (copy := self._packed[dtype]):
                return torch.as_tensor(copy.times(rows))
            return functional.linear(rows, (weight[list(tokens)] if tokens else weight).to(dtype))

    def _times_back(self, odds: Tensor) -> Tensor:
        if isinstance(copy := self._packed[odds.dtype], Panels) and copy.paired:
            return copy.transposed.times(odds)
        with torch.autocast(odds.device.type, enabled=False):
            product: Tensor = odds @ self._module.weight.to(odds.dtype)
        return product


class Positions(NamedTuple):
    """As `Logits`, before the head."""

    head: Head
    hidden: Tensor
    rows: Tensor
    balancing_loss: None = None

    def scores(self, targets: Tensor, scoring: Scoring) -> Tensor:
        if self.head.summarises(scoring):
            return self.head.scores(self.hidden, self.rows, targets, scoring.temperature)
        return Logits(self.head.logits(self.hidden), self.rows).scores(targets, scoring)
