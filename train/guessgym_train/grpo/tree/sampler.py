"""Exact sampling on a prefix tree: replies share every node until they differ."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from guessgym_train.grpo.tree.drafts import KnownReplies, RecentReplies
from guessgym_train.grpo.tree.memory import TreeMemory
from guessgym_train.grpo.tree.plan import Path
from guessgym_train.grpo.tree.trie import ROOT, Tokens, tree_logits, within_budget

_LOGITS_PER_PASS = 384  # each is as wide as the vocabulary
_LONG_REPLY = 64  # tokens, from which decoding takes most of a step
# A sampled token keeps only its keys and values, so many more fit than in a tree for the update.
_PROMPT_BUDGETS, _HISTORY_BUDGETS, _REPLY_BUDGETS = 4, 8, 16


@dataclass(frozen=True)
class Sampling:
    """A temperature of 0 is greedy decoding."""

    max_tokens: int
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float | None = None
    restricted: bool = False  # draw only among the sampler's known replies

    def filters(self) -> LogitsProcessorList:
        filters = LogitsProcessorList()
        if self.top_k:
            filters.append(TopKLogitsWarper(self.top_k))
        if self.top_p < 1:
            filters.append(TopPLogitsWarper(self.top_p))
        if self.min_p:
            filters.append(MinPLogitsWarper(self.min_p))
        return filters


@dataclass
class _Branch:
    """Rows whose replies agree so far. `path` ends before `unseen`, which is not yet computed."""

    rows: list[int]
    reply: Tokens
    path: Path
    unseen: Tokens


class TreeSampler:
    """Samples replies, computing the tokens that `drafts` expects in the same pass.

    Every token is still drawn from the model's own distribution: a wrong draft only wastes that
    work. Restricted sampling takes known replies as given, and runs the model only at their forks.
    """

    def __init__(
        self,
        model: Any,
        stop_tokens: Collection[int],
        token_budget: int,
        drafts: KnownReplies | RecentReplies,
    ) -> None:
        self._model, self._stop_tokens, self._token_budget = model, set(stop_tokens), token_budget
        self._drafts = drafts

    @torch.inference_mode()
    def sample(
        self, prompts: Sequence[Tokens], sampling: Sampling, memory: TreeMemory
    ) -> list[Tokens]:
        """One reply for each prompt, its stop token included."""
        rows_of: dict[Tokens, list[int]] = defaultdict(list)
        for row, prompt in enumerate(prompts):
            rows_of[prompt].append(row)
        # Drawn up front, so that a reply does not depend on how the batch is packed.
        draws = torch.rand(len(prompts), sampling.max_tokens) if sampling.temperature else None
        replies: list[Tokens] = [()] * len(prompts)
        distinct = sorted(rows_of)
        reply_tokens = max(map(len, rows_of.values()), default=1) * sampling.max_tokens
        most_prompts = max(_REPLY_BUDGETS * self._token_budget // reply_tokens, 1)
        chunks = [
            slice(start, min(start + most_prompts, run.stop))
            for run in within_budget(distinct, _PROMPT_BUDGETS * self._token_budget)
            for start in range(run.start, run.stop, most_prompts)
        ]
        for chunk in chunks:
            if len(memory.tree) > _HISTORY_BUDGETS * self._token_budget:
                memory.restart()
            start = self._draft((), sampling.max_tokens) if sampling.restricted else ()
            waiting = [_Branch(rows_of[p], start, ROOT, p + start) for p in distinct[chunk]]
            while waiting:
                waiting = self._advance(memory, waiting, sampling, draws, replies)
        return replies

    def _advance(
        self,
        memory: TreeMemory,
        waiting: list[_Branch],
        sampling: Sampling,
        draws: Tensor | None,
        replies: list[Tokens],
    ) -> list[_Branch]:
        """Run one pass of the model, and return the branches that need another."""
        tree, ready, slots, wanted = memory.tree, [], dict[int, int](), list[int]()
        for branch in waiting:
            if len(slots) >= _LOGITS_PER_PASS or tree.pending >= self._token_budget:
                break
            draft = self._draft(branch.reply, sampling.max_tokens)
            path = tree.add(branch.unseen + draft, branch.path)
            end = len(path) - len(draft)
            for depth in range(end, len(path) + 1):
                if (node := int(path[depth - 1])) not in slots:
                    slots[node] = len(wanted)
                    wanted.append(tree.in_next_pass(path[:depth]))
            ready.append(_Branch(branch.rows, branch.reply, path[:end], ()))
        waiting = waiting[len(ready) :]
        inputs = memory.inputs(wanted, self._model.device)
        inputs["attention_plan"].long_replies = sampling.max_tokens >= _LONG_REPLY
        logits = tree_logits(self._model, inputs)
        filters = sampling.filters()
        while ready:
            branch = ready.pop()
            node = int(branch.path[-1])
            scores, allowed = logits[slots[node]], None
            if sampling.restricted and isinstance(self._drafts, KnownReplies):
                allowed = self._drafts.followers(branch.reply)
                scores = scores[allowed]
            for choice, rows in _choose(
                scores, branch, sampling.temperature, filters, draws
            ).items():
                token = allowed[choice] if allowed else choice
                reply = (*branch.reply, token)
                if allowed:
                    reply += tuple(self._drafts.draft(reply))
                if reply[-1] in self._stop_tokens or len(reply) >= sampling.max_tokens:
                    for row in rows:
                        replies[row] = reply[: sampling.max_tokens]
                elif not allowed and tree.child(node, token) in slots:
                    ready.append(_Branch(rows, reply, tree.add((token,), branch.path), ()))
                else:
                    waiting.append(_Branch(rows, reply, branch.path, reply[len(branch.reply) :]))
        return sorted(waiting, key=lambda branch: branch.path.tobytes())  # relatives side by side

    def _draft(self, reply: Tokens, max_tokens: int) -> Tokens:
        """A reply's last token is never computed."""
        going_on = takewhile(
            lambda token: token not in self._stop_tokens, self._drafts.draft(reply)
        )
        return tuple(islice(going_on, max_tokens - 1 - len(reply)))


def _choose(
    logits: Tensor,
    branch: _Branch,
    temperature: float,
    filters: LogitsProcessorList,
    draws: Tensor | None,
) -> dict[int, list[int]]:
    """The branch's rows by the next token that each draws."""
    if draws is None:
        return {int(logits.float().argmax()): branch.rows}
    scores = logits.float() / temperature
    if filters:
        scores = filters(None, scores[None])[0]
    cumulative = scores.softmax(dim=-1).cumsum(dim=-1)
    # In (0, 1], so that a token of zero probability is never drawn.
    points = (1 - draws[branch.rows, len(branch.reply)]).to(logits.device) * cumulative[-1]
    choices = defaultdict(list)
    for row, token in zip(
        branch.rows, torch.searchsorted(cumulative, points).tolist(), strict=True
    ):
        choices[token].append(row)
    return choices
