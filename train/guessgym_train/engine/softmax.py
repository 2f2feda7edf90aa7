"""From logits to the log-probabilities of chosen tokens and the entropy, with their gradient."""

from typing import Any

import torch
from torch import Tensor


def token_scores(
    logits: Tensor,
    rows: Tensor,
    targets: Tensor,
    temperature: float,
    entropy_gradient: bool,
    supports: Tensor | None,
) -> Tensor:
    """Return 2 × targets: each one's log-probability in its row of logits, and that row's entropy.

    With `supports`, a log-probability is normalised over the target's own ids alone.
    """
    with torch.autocast(logits.device.type, enabled=False):
        scores: Tensor = _TokenScores.apply(logits, rows, targets, temperature, entropy_gradient)
        if supports is None:
            return scores
        candidates = _tempered(logits[rows[:, None], supports], temperature)
        normaliser = candidates.masked_fill(supports < 0, -torch.inf).logsumexp(dim=1)
        logprobs = _tempered(logits[rows, targets], temperature) - normaliser
        return torch.stack([logprobs, scores[1]])


class _TokenScores(torch.autograd.Function):
    """It takes a few rows at a time, so that they stay in the processor's cache."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        rows: Tensor,
        targets: Tensor,
        temperature: float,
        entropy_gradient: bool,
    ) -> Tensor:
        normalisers = []
        entropies = []
        for part in logits.split(_rows_at_once(logits)):
            logprobs = _tempered(part, temperature).log_softmax(dim=-1)
            # Any token's tempered logit exceeds its log-probability by the row's normaliser.
            normalisers.append(part.amax(dim=-1).float() / temperature - logprobs.amax(dim=-1))
            entropies.append(-logprobs.exp().mul_(logprobs).sum(dim=-1))
        entropy = torch.cat(entropies)
        ctx.save_for_backward(logits, rows, targets, entropy if entropy_gradient else None)
        ctx.temperature = temperature
        chosen = _tempered(logits[rows, targets], temperature) - torch.cat(normalisers)[rows]
        return torch.stack([chosen, entropy[rows]])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """By a logit, a log-probability changes by `one_hot - p`, and H by `-p (log p + H)`."""
        logits, rows, targets, entropy = ctx.saved_tensors
        by_target = gradients[0] / ctx.temperature
        by_row = by_target.new_zeros(2, len(logits)).index_add_(1, rows, by_target)
        logprob_gradient, entropy_gradient = by_row
        result = torch.empty_like(logits)
        size = _rows_at_once(logits)
        for start in range(0, len(logits), size):
            part = slice(start, start + size)
            tempered = _tempered(logits[part], ctx.temperature)
            weight = logprob_gradient[part, None]
            if entropy is not None:
                centred = tempered.log_softmax(dim=-1).add_(entropy[part, None])
                weight = weight + entropy_gradient[part, None] * centred
            gradient = tempered.softmax(dim=-1).mul_(-weight)
            # Both terms are summed before rounding, as they nearly cancel for a likely token.
            own = ((rows >= start) & (rows < start + size)).nonzero()[:, 0]
            places = rows[own] - start, targets[own]
            result[part] = gradient.index_put_(places, by_target[0, own], accumulate=True)
        return result, None, None, None, None


def _tempered(logits: Tensor, temperature: float) -> Tensor:
    return logits.float() if temperature == 1 else logits.float() / temperature


def _rows_at_once(logits: Tensor) -> int:
    return 8 if logits.is_cpu else 256
