"""What an engine does, and the data that it takes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from guessgym_train.engine.constraints import Constraint
from guessgym_train.engine.constraints.replies import ReplySet as ReplySet
from guessgym_train.engine.constraints.scoring import constrained_scores
from guessgym_train.engine.softmax import token_scores
from guessgym_train.engine.tokens import Pair, Tokens

# With nothing to score the model still runs on this, as other processes wait for its gradients.
_DUMMY_PAIR: Pair = ((0,), (0,))


class Sample(NamedTuple):
    """One turn to learn from: the update follows `weight` × ∇ log π(reply | prompt)."""

    prompt: Tokens
    reply: Tokens
    weight: float


@dataclass(frozen=True)
class Sampling:
    """How to draw replies, in transformers' words. A temperature of 0 is greedy decoding."""

    max_new_tokens: int
    eos_token_id: Sequence[int] = ()
    temperature: float = 0.0
    top_k: int | None = 0
    top_p: float | None = 1.0
    min_p: float | None = None
    suppress_tokens: Sequence[int] | None = None  # in free replies; a constraint overrules it


@dataclass(frozen=True)
class Scoring:
    """Which distribution to score replies by, and what else to compute."""

    temperature: float = 1.0
    entropy_gradient: bool = False
    # The ids that each token was drawn among, as vLLM reports them: tokens × ids, padded with -1.
    supports: Tensor | None = None
    # Whether to return the balancing loss of a mixture of experts. Only the plain engine can.
    balancing_loss: bool = False
    # Whether the weights are others than the cached ones, as those of a reference adapter are.
    other_weights: bool = False
    # The constraint that each prompt's replies were sampled under. It replaces their `supports`.
    constraints: Mapping[Tokens, Constraint] = field(default_factory=dict)


class Scores(NamedTuple):
    """The scores of the tokens of all replies, one reply after another."""

    logprobs: Tensor
    entropy: Tensor
    balancing_loss: Tensor | None


class Predictions(Protocol):
    """What one pass of the model says about the tokens of its replies."""

    @property
    def balancing_loss(self) -> Tensor | None:
        """That of a mixture of experts, if it was asked for."""

    def scores(self, targets: Tensor, scoring: Scoring) -> Tensor:
        """Return 2 × targets: the log-probabilities, and the entropy."""

    def logits_before(self, places: Tensor) -> Tensor:
        """Return the logits that predict the reply tokens at these places."""


class Logits(NamedTuple):
    """`Predictions` whose logits have all been computed."""

    logits: Tensor  # positions × vocabulary
    rows: Tensor  # for each reply token, the position that predicts it
    balancing_loss: Tensor | None = None

    def scores(self, targets: Tensor, scoring: Scoring) -> Tensor:
        """Return 2 × targets: the log-probabilities, and the entropy."""
        return token_scores(
            self.logits,
            self.rows,
            targets,
            scoring.temperature,
            scoring.entropy_gradient,
            scoring.supports,
        )

    def logits_before(self, places: Tensor) -> Tensor:
        """Return the logits that predict the reply tokens at these places."""
        return self.logits[self.rows[places]]


class ScoringPass(NamedTuple):
    """Some of the pairs to score, and the pass of the model that predicts their replies."""

    pairs: list[Pair]
    run: Callable[[], Predictions]


class Engine(ABC):
    """Samples and scores replies with a model.

    It may keep what it has computed, so whoever changes the weights calls `reset`.
    """

    def __init__(self, model: PreTrainedModel, token_budget: int) -> None:
        """`token_budget` is about the most tokens that one pass with gradients computes."""
        self.model = model
        self.token_budget = token_budget

    def kept_together(self, prompts: Sequence[Tokens]) -> int:
        """Return how many of the first prompts it can remember from one turn to the next."""
        return len(prompts)

    @abstractmethod
    def sample(
        self,
        prompts: Sequence[Tokens],
        sampling: Sampling,
        allowed: Sequence[Constraint | None] = (),
    ) -> list[Tokens]:
        """Return a reply to each prompt, with its stop token.

        `allowed` is either empty, or has each prompt's constraint, with None for a free reply.
        """

    @abstractmethod
    def states(self, sequences: Sequence[Tokens]) -> Iterator[Tensor]:
        """Yield, for each sequence in turn, the last hidden state of every token."""

    def reset(self, update_budget: int = 0) -> None:  # noqa: B027
        """Forget what was computed. Given a budget in tokens, keep what follows for an update."""

    def score(self, pairs: Sequence[Pair], scoring: Scoring = Scoring()) -> Scores:
        """Score every token of the replies. Each distinct pair is computed once.

        Past the token budget, all passes but the last are run again in the backward pass.
        """
        distinct = sorted({(prompt, reply) for prompt, reply in pairs if reply}) or [_DUMMY_PAIR]
        supports = _split_supports(pairs, scoring.supports)
        parts = []
        losses = []
        for scoring_pass in self._passes(distinct, scoring):
            own_pairs = scoring_pass.pairs
            targets = self._tensor([token for _, reply in own_pairs for token in reply])
            own_supports = torch.cat([supports[pair] for pair in own_pairs]) if supports else None
            arguments = scoring_pass, targets, replace(scoring, supports=own_supports)
            if torch.is_grad_enabled() and own_pairs[-1] != distinct[-1]:
                part, loss = checkpoint(_run_and_score, *arguments, use_reentrant=False)
            else:
                part, loss = _run_and_score(*arguments)
            parts.append(part)
            losses.append(loss)
        scores = torch.cat(parts, dim=1)[:, self._tensor(_places_among(pairs, distinct))]
        balancing_loss = torch.stack(losses).mean() if scoring.balancing_loss else None
        return Scores(scores[0], scores[1], balancing_loss)

    @torch.no_grad()
    def logprobs(self, pairs: Sequence[Pair]) -> list[float]:
        """Return the log-probability of each whole reply."""
        of_tokens = self.score(pairs).logprobs.cpu().double()
        lengths = [len(reply) for _, reply in pairs]
        return [of_reply.sum().item() for of_reply in of_tokens.split(lengths)]

    @abstractmethod
    def _passes(self, pairs: list[Pair], scoring: Scoring) -> Iterator[ScoringPass]:
        """Cut sorted pairs into consecutive parts, each with the pass that computes it."""

    def _tensor(self, integers: Sequence[int]) -> Tensor:
        return torch.tensor(integers, dtype=torch.int64, device=self.model.device)


def _run_and_score(
    scoring_pass: ScoringPass, targets: Tensor, scoring: Scoring
) -> tuple[Tensor, Tensor | None]:
    """Return the pass's scores, as 2 × targets, and its balancing loss."""
    predictions = scoring_pass.run()
    if any(prompt in scoring.constraints for prompt, _ in scoring_pass.pairs):
        scores = constrained_scores(
            scoring_pass.pairs,
            scoring.constraints,
            predictions.logits_before,
            targets,
            scoring.temperature,
            scoring.entropy_gradient,
        )
    else:
        scores = predictions.scores(targets, scoring)
    return scores, predictions.balancing_loss


def _split_supports(pairs: Sequence[Pair], supports: Tensor | None) -> dict[Pair, Tensor]:
    lengths = [len(reply) for _, reply in pairs]
    if supports is None or not any(lengths):
        return {}
    return dict(zip(pairs, supports.split(lengths), strict=True))


def _places_among(pairs: Sequence[Pair], distinct: Sequence[Pair]) -> list[int]:
    """Return where each reply token of `pairs` stands among the reply tokens of `distinct`."""
    places: dict[Pair, range] = {}
    start = 0
    for prompt, reply in distinct:
        places[prompt, reply] = range(start, start + len(reply))
        start += len(reply)
    return [place for pair in pairs for place in places.get(pair, ())]


@contextmanager
def patched(target: object, **attributes: object) -> Iterator[None]:
    """Give an object other attributes for a while.

    No change of ours outlasts its use, so a model can be copied, saved and used as it was.
    """
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)
