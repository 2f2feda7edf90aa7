"""Scoring replies by the distribution that constrained sampling drew them from."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from guessgym_train.engine.constraints import Constraint, TokenIds
from guessgym_train.engine.softmax import token_scores
from guessgym_train.engine.tokens import Pair, Tokens

_CHOICES_AT_ONCE = 128  # Each has logits as wide as the vocabulary.
_BARRED_LOGIT = -30_000.0  # Minus infinity would make the entropy NaN, and this fits float16.

LogitsBefore = Callable[[Tensor], Tensor]  # given the places of tokens among those of all replies


@dataclass
class _Choice:
    """A point at which the model chose, and the tokens that replies with this prefix took there."""

    allowed_bits: NDArray[np.uint8] | None  # None allows every token.
    places: list[int] = field(default_factory=list)


def constrained_scores(
    pairs: Sequence[Pair],
    constraints: Mapping[Tokens, Constraint],
    logits_before: LogitsBefore,
    targets: Tensor,
    temperature: float,
    entropy_gradient: bool,
) -> Tensor:
    """Return 2 × targets: each token's log-probability among the allowed ones, and the entropy.

    Both are 0 for a forced token, whose logits are never computed.
    """

    def score(choices: list[_Choice], places: Tensor) -> Tensor:
        logits = logits_before(places.new_tensor([choice.places[0] for choice in choices]))
        barred = torch.from_numpy(_barred(choices, logits.shape[1])).to(logits.device)
        rows = places.new_tensor([row for row, choice in enumerate(choices) for _ in choice.places])
        logits = logits.masked_fill(barred, _BARRED_LOGIT)
        return token_scores(logits, rows, targets[places], temperature, entropy_gradient, None)

    all_choices = _choices(pairs, constraints)
    scores = targets.new_zeros(2, len(targets), dtype=torch.float32)
    for start in range(0, len(all_choices), _CHOICES_AT_ONCE):
        choices = all_choices[start : start + _CHOICES_AT_ONCE]
        places = targets.new_tensor([place for choice in choices for place in choice.places])
        if torch.is_grad_enabled() and choices[-1] is not all_choices[-1]:
            part = checkpoint(score, choices, places, use_reentrant=False)
        else:
            part = score(choices, places)
        scores = scores.index_copy(1, places, part)
    return scores


def _choices(pairs: Sequence[Pair], constraints: Mapping[Tokens, Constraint]) -> list[_Choice]:
    """Return the distinct points of the replies at which more than one token was allowed."""
    choices: dict[tuple[Pair, bool], _Choice] = {}
    place = 0
    for prompt, reply in pairs:
        for length, allowed in enumerate(_allowed_along(reply, constraints.get(prompt))):
            is_forced = allowed is not None and len(allowed) == 1
            # The very first token always counts, so that the scores always have a gradient.
            if not is_forced or place == 0:
                # A reply that breaks the constraint here shares no choice with one that keeps it.
                key = (prompt, reply[:length]), allowed is None
                if key not in choices:
                    choices[key] = _Choice(_as_bits(allowed))
                choices[key].places.append(place)
            place += 1
    return list(choices.values())


def _allowed_along(reply: Tokens, constraint: Constraint | None) -> Iterator[TokenIds | None]:
    """Yield the allowed tokens before each token of the reply, or None where all were.

    A reply that breaks its constraint was not sampled under it, and is free from there on.
    """
    state = constraint.start() if constraint else None
    for token in reply:
        if state is None or token not in state.allowed:
            state = None
            yield None
        else:
            yield state.allowed
            state = state.after(token)


def _as_bits(allowed: TokenIds | None) -> NDArray[np.uint8] | None:
    """Pack the ids into a bit each. Inside a string, nearly the whole vocabulary is allowed."""
    if allowed is None:
        return None
    mask = np.zeros(allowed[-1] + 1, dtype=bool)
    mask[allowed] = True
    return np.packbits(mask)


def _barred(choices: Sequence[_Choice], vocabulary: int) -> NDArray[np.bool_]:
    barred = np.zeros((len(choices), vocabulary), dtype=bool)
    for row, choice in zip(barred, choices, strict=True):
        if choice.allowed_bits is not None:
            row[:] = np.unpackbits(choice.allowed_bits, count=vocabulary) == 0
    return barred
