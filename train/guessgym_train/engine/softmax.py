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
    """2 × targets. With `supports`, a log-probability is normalised over its own ids alone."""
    with torch.autocast(logits.device.type, enabled=False):
        scores: Tensor = _TokenScores.apply(logits, rows, targets, temperature, entropy_gradient)
        if supports is None:
            return scores
        among = _tempered(logits[rows[:, None], supports], temperature)
        total = among.masked_fill(supports < 0, -torch.inf).logsumexp(dim=1)
        return torch.stack([_tempered(logits[rows, targets], temperature) - total, scores[1]])


class _TokenScores(torch.autograd.Function):
    """A few rows at a time: rows as wide as the vocabulary then stay in the processor's cache."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        rows: Tensor,
        targets: Tensor,
        temperature: float,
        entropy_gradient: bool,
    ) -> Tensor:
        shifts, entropies = [], []
        for part in logits.split(_rows_at_once(logits)):
            logprobs = _tempered(part, temperature).log_softmax(dim=-1)
            shifts.append(logprobs.amax(dim=-1) - part.amax(dim=-1).float() / temperature)
            entropies.append(-logprobs.exp().mul_(logprobs).sum(dim=-1))
        shift, entropy = torch.cat(shifts), torch.cat(entropies)
        ctx.save_for_backward(logits, rows, targets, entropy if entropy_gradient else None)
        ctx.temperature = temperature
        chosen = _tempered(logits[rows, targets], temperature) + shift[rows]
        return torch.stack([chosen, entropy[rows]])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        logits, rows, targets, entropy = ctx.saved_tensors
        each = gradients[0] / ctx.temperature
        for_logprob, for_entropy = each.new_zeros(2, len(logits)).index_add_(1, rows, each)
        result, size = torch.empty_like(logits), _rows_at_once(logits)
        for start in range(0, len(logits), size):
            part = slice(start, start + size)
            tempered, pull = _tempered(logits[part], ctx.temperature), for_logprob[part, None]
            if entropy is not None:
                surprise = tempered.log_softmax(dim=-1).add_(entropy[part, None])
                pull = pull + for_entropy[part, None] * surprise
            own = ((rows >= start) & (rows < start + size)).nonzero()[:, 0]
            # Summed before rounding, as the two nearly cancel for a likely token.
            result[part] = (
                tempered.softmax(dim=-1)
                .mul_(-pull)
                .index_put_((rows[own] - start, targets[own]), each[0, own], accumulate=True)
            )
        return result, *[None] * 4


def _tempered(logits: Tensor, temperature: float) -> Tensor:
    return logits.float() if temperature == 1 else logits.float() / temperature


def _rows_at_once(logits: Tensor) -> int:
    return 8 if logits.is_cpu else 256
