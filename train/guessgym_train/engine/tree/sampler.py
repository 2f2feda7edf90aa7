"""Exact sampling on a prefix tree: replies share every node until they differ."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from guessgym_train.engine.base import Sampling
from guessgym_train.engine.constraints import Constraint, ConstraintState, TokenIds
from guessgym_train.engine.tokens import Tokens
from guessgym_train.engine.tree.cache import KVCache
from guessgym_train.engine.tree.drawing import TokenDrawer
from guessgym_train.engine.tree.speculation import Drafter
from guessgym_train.engine.tree.trie import ROOT, Path, within_budget

LOGITS_PER_PASS = 384  # Each is as wide as the vocabulary.
# A sampled token keeps only its keys and values, so many more fit than in a tree for the update.
# These are the most token budgets of prompts, and of their replies, that are sampled together.
_PROMPT_BUDGETS = 4
_REPLY_BUDGETS = 16


@dataclass
class _Branch:
    """Rows of the batch whose prompts and replies agree so far."""

    rows: list[int]
    state: ConstraintState | None  # of their constraint, after `reply`
    reply: Tokens
    path: Path  # to the last of their tokens that has been computed
    uncomputed: Tokens  # their tokens after that

    def append(self, token: int) -> None:
        self.reply += (token,)
        self.uncomputed += (token,)
        if self.state:
            self.state = self.state.after(token)


class _Attempt(NamedTuple):
    """A branch in a pass. Tokens are drawn after its reply, and after each token of the draft."""

    branch: _Branch
    draft: Tokens
    path: Path  # to the end of the draft

    @property
    def draws(self) -> int:
        return len(self.draft) + 1


class TreeSampler:
    """Samples one batch of replies, computing the tokens that `drafter` expects in the same pass.

    Every token is still drawn from the model's own distribution: a wrong draft only wastes that
    work. Under a constraint, the model is asked only where more than one token is allowed.
    """

    def __init__(
        self, cache: KVCache, sampling: Sampling, token_budget: int, drafter: Drafter
    ) -> None:
        self._cache = cache
        self._token_budget = token_budget
        self._drafter = drafter
        self._drawer = TokenDrawer(cache.model.head, sampling)
        self._is_greedy = not sampling.temperature
        self._stops = set(sampling.eos_token_id)
        self._most_tokens = sampling.max_new_tokens

    @torch.inference_mode()
    def sample(
        self, prompts: Sequence[Tokens], constraints: Sequence[Constraint | None]
    ) -> list[Tokens]:
        """Return a reply to each prompt. `constraints` is empty, or has an entry for each."""
        self._replies: list[Tokens] = [()] * len(prompts)
        if not self._is_greedy:
            # These are drawn up front, so that a reply does not depend on how the batch is packed.
            self._points = 1 - torch.rand(len(prompts), self._most_tokens).numpy()
        branches = _first_branches(prompts, constraints or [None] * len(prompts))
        for waiting in self._waves([branch for branch in branches if self._goes_on(branch)]):
            self._cache.make_room(self._token_budget)
            while waiting:
                waiting = self._run_pass(waiting)
        return self._replies

    def _waves(self, branches: list[_Branch]) -> Iterator[list[_Branch]]:
        """Cut the prompts into groups that fit in the cache, with their longest replies."""
        most_rows = max((len(branch.rows) for branch in branches), default=1)
        reply_tokens = most_rows * max(self._most_tokens, 1)
        most_prompts = max(_REPLY_BUDGETS * self._token_budget // reply_tokens, 1)
        prompts = [branch.uncomputed for branch in branches]
        for run in within_budget(prompts, _PROMPT_BUDGETS * self._token_budget):
            for start in range(run.start, run.stop, most_prompts):
                yield branches[start : min(start + most_prompts, run.stop)]

    def _goes_on(self, branch: _Branch) -> bool:
        """Append the branch's forced tokens. If its reply is then whole, record it and say no."""
        while not self._has_ended(branch.reply):
            if branch.state is None or len(branch.state.allowed) > 1:
                return True
            if len(branch.state.allowed) == 0:
                break
            branch.append(int(branch.state.allowed[0]))
        for row in branch.rows:
            self._replies[row] = branch.reply
        return False

    def _has_ended(self, reply: Tokens) -> bool:
        return len(reply) >= self._most_tokens or (bool(reply) and reply[-1] in self._stops)

    def _run_pass(self, waiting: list[_Branch]) -> list[_Branch]:
        """Run one pass of the model, and return the branches that need another."""
        tree = self._cache.tree
        attempts = []
        nodes: list[int] = []
        allowed: list[TokenIds | None] = []
        for branch in waiting:
            if len(nodes) >= LOGITS_PER_PASS or len(tree.pending) >= self._token_budget:
                break
            draft = () if branch.state else self._draft(branch.reply)
            attempt = _Attempt(branch, draft, tree.add(branch.uncomputed + draft, branch.path))
            attempts.append(attempt)
            nodes += attempt.path[-attempt.draws :].tolist()
            allowed += [branch.state.allowed] if branch.state else [None] * attempt.draws

        self._cache.compute()
        points = self._points_for(attempts, len(nodes))
        drawn = iter(self._drawer.draw(self._cache.hidden[nodes], allowed, points).tolist())

        waiting = waiting[len(attempts) :]
        for attempt in attempts:
            branches = _fork(attempt, list(islice(drawn, attempt.draws)))
            waiting += filter(self._goes_on, branches)
        # Relatives stand side by side, so that attention reads their shared keys together.
        return sorted(waiting, key=lambda branch: branch.path.tobytes())

    def _draft(self, reply: Tokens) -> Tokens:
        """Return the drafter's guess, without a reply's last token, which is never computed."""
        going_on = takewhile(lambda token: token not in self._stops, self._drafter.draft(reply))
        return tuple(islice(going_on, self._most_tokens - 1 - len(reply)))

    def _points_for(self, attempts: list[_Attempt], nodes: int) -> NDArray[np.float32]:
        """Return, for each node that is drawn at, the random point of each row of its branch."""
        most_rows = max(len(attempt.branch.rows) for attempt in attempts)
        points = np.ones((nodes, most_rows), dtype=np.float32)
        if self._is_greedy:
            return points
        node = 0
        for attempt in attempts:
            rows = attempt.branch.rows
            length = len(attempt.branch.reply)
            own = self._points[rows, length : length + attempt.draws]
            points[node : node + attempt.draws, : len(rows)] = own.T
            node += attempt.draws
        return points


def _first_branches(
    prompts: Sequence[Tokens], constraints: Sequence[Constraint | None]
) -> list[_Branch]:
    """Return a branch for each distinct prompt and constraint, in the order of the prompts."""
    groups: dict[tuple[Tokens, Constraint | None], list[int]] = defaultdict(list)
    for row, key in enumerate(zip(prompts, constraints, strict=True)):
        groups[key].append(row)
    branches = []
    for (prompt, constraint), rows in groups.items():
        state = constraint.start() if constraint else None
        branches.append(_Branch(rows, state, (), ROOT, prompt))
    return sorted(branches, key=lambda branch: branch.uncomputed)


def _fork(attempt: _Attempt, drawn: list[list[int]]) -> Iterator[_Branch]:
    """Follow the draft with the rows that drew it, and yield a branch wherever others leave it.

    `drawn` has, for each step along the draft, what each of the branch's rows would draw there.
    """
    branch, draft, path = attempt
    following = list(range(len(branch.rows)))
    for step, tokens in enumerate(drawn):
        by_token = defaultdict(list)
        for place in following:
            by_token[tokens[place]].append(place)
        following = by_token.pop(draft[step], []) if step < len(draft) else []
        for token, places in by_token.items():
            rows = [branch.rows[place] for place in places]
            computed = path[: len(path) - len(draft) + step]
            new = _Branch(rows, branch.state, branch.reply + draft[:step], computed, ())
            new.append(token)
            yield new
