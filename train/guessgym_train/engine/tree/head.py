"""The output head: from last hidden states to logits, or straight to the scores of tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig

from guessgym_train.engine.base import Logits, Scoring
from guessgym_train.engine.tree.kernels import kernels_for
from guessgym_train.engine.tree.kernels.packing import fastest_format, matmul_dtype
from guessgym_train.engine.tree.kernels.weights import Weights

_MOST_PACKED = 175_000_000  # numbers, which is enough for Gemma 3 270M
_ROWS_AT_ONCE_ON_CPU = 160  # of logits
_ROWS_AT_ONCE_ELSEWHERE = 1024


class Summary(NamedTuple):
    """All that an update needs of each position's distribution, in far less room than logits."""

    top: Tensor  # the likeliest token
    logprob: Tensor  # of that token
    entropy: Tensor
    offset: Tensor  # the head's expected row less the top token's, as the two nearly cancel


class Head:
    """A model's output layer, with its scale and cap. It holds until the weights change."""

    def __init__(self, module: nn.Linear, config: PreTrainedConfig) -> None:
        """Any other kind of module is only ever called."""
        self._module = module
        self._is_plain = type(module) is nn.Linear and module.bias is None
        self._scale = getattr(config, "logit_scale", 1) / getattr(config, "logits_scaling", 1)
        self._softcap = getattr(config, "final_logit_softcapping", None)
        self._matrices: dict[torch.dtype, Weights] = {}

    def logits(self, hidden: Tensor, tokens: Sequence[int] = ()) -> Tensor:
        """Return the logits of the whole vocabulary, or only those of `tokens`."""
        if not self._is_plain or torch.is_grad_enabled():
            logits = self._module(hidden)
            if tokens:
                logits = logits[:, list(tokens)]
        elif tokens:
            logits = self._products_of(tokens, hidden)
        else:
            logits = self._products(hidden)
        if self._scale != 1:
            logits = logits * self._scale
        if self._softcap:
            logits = torch.tanh(logits / self._softcap) * self._softcap
        return logits

    def summarises(self, scoring: Scoring) -> bool:
        """Return whether a `Summary` gives these scores and gradients, so no logits are kept."""
        if not self._is_plain or self._softcap or scoring.supports is not None:
            return False
        if not torch.is_grad_enabled():
            return True
        return not scoring.entropy_gradient and not self._module.weight.requires_grad

    def scores(self, hidden: Tensor, rows: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """Return each target's log-probability after its row of `hidden`, and the entropy there."""
        temperature = temperature / self._scale
        summary = self._summarise(hidden.detach(), temperature, hidden.requires_grad)
        states = hidden[rows].float()
        weight = self._module.weight.detach()
        from_top_to_target = weight[targets].float() - weight[summary.top[rows]].float()
        logprobs = summary.logprob[rows] + (states * from_top_to_target).sum(dim=1) / temperature
        if hidden.requires_grad:
            # This is 0, and has the gradient of the top token's log-probability.
            change = states - states.detach()
            logprobs = logprobs - (change * summary.offset[rows]).sum(dim=1) / temperature
        return torch.stack([logprobs, summary.entropy[rows]])

    @torch.no_grad()
    def _summarise(self, hidden: Tensor, temperature: float, for_update: bool) -> Summary:
        """Go through the rows a few at a time. Only a summary `for_update` has offsets."""
        count, width = hidden.shape
        # Its room is made first, since results left between freed logits would fragment the heap.
        summary = Summary(
            top=hidden.new_empty(count, dtype=torch.int64),
            logprob=hidden.new_empty(count, dtype=torch.float32),
            entropy=hidden.new_empty(count, dtype=torch.float32),
            offset=hidden.new_empty(count, width if for_update else 0, dtype=torch.float32),
        )
        at_once = _ROWS_AT_ONCE_ON_CPU if hidden.is_cpu else _ROWS_AT_ONCE_ELSEWHERE
        for start in range(0, count, at_once):
            rows = slice(start, start + at_once)
            part = Summary(*(field[rows] for field in summary))
            self._write_summary(hidden[rows], temperature, for_update, part)
        return summary

    def _write_summary(
        self, hidden: Tensor, temperature: float, for_update: bool, summary: Summary
    ) -> None:
        odds = self._products(hidden)  # The kernel turns these logits into odds against the top.
        top, total, weighted_total = kernels_for(odds).odds(odds, temperature)
        summary.top.copy_(top)
        summary.logprob.copy_(-total.log1p())
        summary.entropy.copy_(total.log1p() - weighted_total / (1 + total))
        if for_update:
            with torch.autocast(odds.device.type, enabled=False):
                weighted_rows = self._matrix(odds.dtype).transposed.times(odds)
            total = total[:, None]
            summary.offset.copy_((weighted_rows - total * self._module.weight[top]) / (1 + total))

    def _products(self, hidden: Tensor) -> Tensor:
        """Return the unscaled logits."""
        dtype = matmul_dtype(self._module.weight)
        with torch.autocast(hidden.device.type, enabled=False):
            return self._matrix(dtype).times(hidden.to(dtype))

    def _products_of(self, tokens: Sequence[int], hidden: Tensor) -> Tensor:
        """Return the unscaled logits of a few tokens."""
        dtype = matmul_dtype(self._module.weight)
        with torch.autocast(hidden.device.type, enabled=False):
            return functional.linear(hidden.to(dtype), self._module.weight[list(tokens)].to(dtype))

    def _matrix(self, dtype: torch.dtype) -> Weights:
        if dtype not in self._matrices:
            self._matrices[dtype] = fastest_format([self._module.weight], dtype, _MOST_PACKED)
        return self._matrices[dtype]


class Positions(NamedTuple):
    """The predictions of a pass, as `Logits` are, but before the head."""

    head: Head
    hidden: Tensor
    rows: Tensor  # for each reply token, the row of `hidden` that predicts it
    balancing_loss: None = None

    def scores(self, targets: Tensor, scoring: Scoring) -> Tensor:
        """Return 2 × targets: the log-probabilities, and the entropy."""
        if self.head.summarises(scoring):
            return self.head.scores(self.hidden, self.rows, targets, scoring.temperature)
        return Logits(self.head.logits(self.hidden), self.rows).scores(targets, scoring)
