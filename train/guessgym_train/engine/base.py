"""What an engine does, and the data that it takes."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from guessgym_train.engine.softmax import token_scores

Tokens = tuple[int, ...]
Pair = tuple[Tokens, Tokens]  # a prompt and a reply


class Sample(NamedTuple):
    """One turn to learn from: the update follows `weight` × ∇ log π(reply | prompt)."""

    prompt: Tokens
    reply: Tokens
    weight: float


@dataclass(frozen=True)
class Sampling:
    """Named as in transformers. A temperature of 0 is greedy decoding."""

    max_new_tokens: int
    eos_token_id: Sequence[int] = ()
    temperature: float = 0.0
    top_k: int | None = 0
    top_p: float | None = 1.0
    min_p: float | None = None
    suppress_tokens: Sequence[int] | None = None


@dataclass(frozen=True)
class Scoring:
    temperature: float = 1.0
    entropy_gradient: bool = False
    supports: Tensor | None = None  # tokens × ids, padded with -1: all that each was drawn among
    balancing_loss: bool = False  # of a mixture of experts
    other_weights: bool = False  # a reference adapter's, say, for which nothing cached holds


class Scores(NamedTuple):
    """At the tokens of all replies in turn."""

    logprobs: Tensor
    entropy: Tensor
    balancing_loss: Tensor | None


class Logits(NamedTuple):
    logits: Tensor  # positions × vocabulary
    rows: Tensor  # for each reply token, the position that predicts it
    balancing_loss: Tensor | None = None

    def scores(self, targets: Tensor, scoring: Scoring) -> Tensor:
        options = scoring.temperature, scoring.entropy_gradient, scoring.supports
        return token_scores(self.logits, self.rows, targets, *options)


class Predictions(Protocol):
    """What one pass says about the tokens of its replies."""

    @property
    def balancing_loss(self) -> Tensor | None: ...

    def scores(self, targets: Tensor, scoring: Scoring) -> Tensor:
        """2 × targets: the log-probabilities, and the entropy."""


class ReplySet:
    """A closed set of replies, such as a task's candidates."""

    def __init__(self, replies: Iterable[Tokens] = ()) -> None:
        self._followers: dict[Tokens, set[int]] = defaultdict(set)
        for reply in replies:
            for length, token in enumerate(reply):
                self._followers[reply[:length]].add(token)

    def followers(self, reply: Tokens) -> list[int]:
        return sorted(self._followers.get(reply, ()))

    def draft(self, reply: Tokens) -> Iterator[int]:
        """The tokens up to the next fork."""
        while len(tokens := self._followers.get(reply, ())) == 1:
            reply = (*reply, *tokens)
            yield reply[-1]


class Engine(ABC):
    """It may keep what it has computed, so whoever changes the weights calls `reset`."""

    def __init__(self, model: Any, token_budget: int) -> None:
        self.model, self.token_budget = model, token_budget
        self.before_pass: Callable[[], None] = lambda: None

    def kept_together(self, prompts: Sequence[Tokens]) -> int:
        """How many of the first prompts it can remember from one turn to the next."""
        return len(prompts)

    @abstractmethod
    def sample(
        self, prompts: Sequence[Tokens], sampling: Sampling, allowed: Sequence[ReplySet] = ()
    ) -> list[Tokens]:
        """A reply to each prompt, its stop token included; if given, one of its `allowed`."""

    @abstractmethod
    def states(self, sequences: Sequence[Tokens]) -> Iterator[Tensor]:
        """For each in turn, the last hidden state of every token."""

    def reset(self, update_budget: int = 0) -> None:  # noqa: B027
        """With a budget in tokens, what is computed next is also kept for an update."""

    def score(self, pairs: Sequence[Pair], scoring: Scoring = Scoring()) -> Scores:
        """Past the token budget, all passes but the last are run again in the backward pass."""
        # With nothing to score the model still runs, as other processes wait for its gradients.
        distinct = sorted({pair for pair in pairs if pair[1]}) or [((0,), (0,))]
        lengths, device = [len(reply) for _, reply in pairs], self.model.device
        given = scoring.supports if sum(lengths) else None
        supports = {} if given is None else dict(zip(pairs, given.split(lengths), strict=True))

        def scored(part: list[Pair], run: Callable[[], Predictions], targets: Tensor) -> Any:
            support = torch.cat([supports[pair] for pair in part]) if supports else None
            predicted = run()
            scores = predicted.scores(targets, replace(scoring, supports=support))
            return scores, predicted.balancing_loss

        results = []
        for part, run in self._passes(distinct, scoring):
            targets = torch.tensor([token for _, reply in part for token in reply], device=device)
            if torch.is_grad_enabled() and part[-1] != distinct[-1]:
                results.append(checkpoint(scored, part, run, targets, use_reentrant=False))
            else:
                results.append(scored(part, run, targets))
        ends = dict(zip(distinct, accumulate(len(reply) for _, reply in distinct), strict=True))
        index = [n for p in pairs if p[1] for n in range(ends[p] - len(p[1]), ends[p])]
        parts, losses = zip(*results, strict=True)
        scores = torch.cat(parts, dim=1)[:, torch.tensor(index, dtype=torch.int64, device=device)]
        loss = torch.stack(losses).mean() if scoring.balancing_loss else None
        return Scores(scores[0], scores[1], loss)

    @torch.no_grad()
    def logprobs(self, pairs: Sequence[Pair]) -> list[float]:
        """Of each whole reply."""
        scores = self.score(pairs).logprobs.cpu().double()
        return [part.sum().item() for part in scores.split([len(reply) for _, reply in pairs])]

    @abstractmethod
    def _passes(
        self, pairs: list[Pair], scoring: Scoring
    ) -> Iterator[tuple[list[Pair], Callable[[], Predictions]]]:
        """Sorted pairs in consecutive parts, each with the pass that computes it."""


@contextmanager
def patched(target: Any, **attributes: Any) -> Iterator[None]:
    """Only for a while, so that a model can be copied, saved and used as if we were not there."""
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)
