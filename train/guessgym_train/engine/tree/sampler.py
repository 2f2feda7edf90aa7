"""Exact sampling on a prefix tree: replies share every node until they differ."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice, takewhile

import torch
from torch import Tensor
from transformers import LogitsProcessorList, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from guessgym_train.engine.base import ReplySet, Sampling, Tokens
from guessgym_train.engine.tree.cache import KVCache
from guessgym_train.engine.tree.plan import Path
from guessgym_train.engine.tree.speculation import RecentReplies
from guessgym_train.engine.tree.trie import ROOT, within_budget

LOGITS_PER_PASS = 384  # each is as wide as the vocabulary
_LONG_REPLY = 64  # tokens, from which decoding takes most of a step
# A sampled token keeps only its keys and values, so many more fit than in a tree for the update.
_PROMPT_BUDGETS, HISTORY_BUDGETS, _REPLY_BUDGETS = 4, 8, 16


def make_room(cache: KVCache, token_budget: int) -> None:
    if len(cache.tree) > HISTORY_BUDGETS * token_budget:
        cache.clear()


@dataclass
class _Branch:
    """Rows whose replies agree so far. `path` ends before `unseen`, which is not yet computed."""

    rows: list[int]
    allowed: ReplySet | None
    reply: Tokens
    path: Path
    unseen: Tokens


class TreeSampler:
    """Samples replies, computing the tokens that `drafter` expects in the same pass.

    Every token is still drawn from the model's own distribution: a wrong draft only wastes that
    work. Among allowed replies, the model is asked only where they fork.
    """

    def __init__(
        self, cache: KVCache, sampling: Sampling, budget: int, drafter: ReplySet | RecentReplies
    ) -> None:
        self._cache, self._sampling, self._budget, self._drafter = cache, sampling, budget, drafter
        self._stops, self._most = set(sampling.eos_token_id), sampling.max_new_tokens
        self._filters = LogitsProcessorList()
        if sampling.top_k:
            self._filters.append(TopKLogitsWarper(sampling.top_k))
        if sampling.top_p is not None and sampling.top_p < 1:
            self._filters.append(TopPLogitsWarper(sampling.top_p))
        if sampling.min_p:
            self._filters.append(MinPLogitsWarper(sampling.min_p))

    @torch.inference_mode()
    def sample(self, prompts: Sequence[Tokens], allowed: Sequence[ReplySet]) -> list[Tokens]:
        rows_of: dict[tuple[Tokens, ReplySet | None], list[int]] = defaultdict(list)
        for row, prompt in enumerate(prompts):
            rows_of[prompt, allowed[row] if allowed else None].append(row)
        # Drawn up front, so that a reply does not depend on how the batch is packed.
        self._draws = torch.rand(len(prompts), self._most) if self._sampling.temperature else None
        self._replies: list[Tokens] = [()] * len(prompts)
        starts = []
        for (prompt, among), rows in sorted(rows_of.items(), key=lambda item: item[0][0]):
            forced = self._draft(among, ()) if among else ()
            starts.append(_Branch(rows, among, forced, ROOT, prompt + forced))
        reply_tokens = max(map(len, rows_of.values()), default=1) * self._most
        most_prompts = max(_REPLY_BUDGETS * self._budget // reply_tokens, 1)
        for run in within_budget([b.unseen for b in starts], _PROMPT_BUDGETS * self._budget):
            for first in range(run.start, run.stop, most_prompts):
                make_room(self._cache, self._budget)
                waiting = starts[first : min(first + most_prompts, run.stop)]
                while waiting:
                    waiting = self._advance(waiting)
        return self._replies

    def _advance(self, waiting: list[_Branch]) -> list[_Branch]:
        """Run one pass of the model, and return the branches that need another."""
        tree, ready, slots = self._cache.tree, [], dict[int, int]()
        for branch in waiting:
            if len(slots) >= LOGITS_PER_PASS or len(tree.pending) >= self._budget:
                break
            draft = () if branch.allowed else self._draft(self._drafter, branch.reply)
            path = tree.add(branch.unseen + draft, branch.path)
            end = len(path) - len(draft)
            for node in path[end - 1 :].tolist():
                slots.setdefault(node, len(slots))
            ready.append(replace(branch, path=path[:end], unseen=()))
        waiting = waiting[len(ready) :]
        self._cache.compute(long_replies=self._most >= _LONG_REPLY)
        wanted = sorted({t for b in ready if b.allowed for t in b.allowed.followers(b.reply)})
        logits = self._cache.logits(list(slots), wanted)
        if self._sampling.suppress_tokens and not wanted:
            logits[:, list(self._sampling.suppress_tokens)] = -torch.inf
        column = {token: number for number, token in enumerate(wanted)}
        while ready:
            branch = ready.pop()
            node, among = int(branch.path[-1]), branch.allowed
            followers = among.followers(branch.reply) if among else []
            scores = logits[slots[node]]
            scores = scores[[column[token] for token in followers]] if among else scores
            for choice, rows in self._choose(scores, branch).items():
                reply = (*branch.reply, followers[choice] if among else choice)
                reply += tuple(among.draft(reply)) if among else ()
                new = reply[len(branch.reply) :]
                if reply[-1] in self._stops or len(reply) >= self._most:
                    for row in rows:
                        self._replies[row] = reply[: self._most]
                elif not among and tree.child(node, choice) in slots:
                    ready.append(_Branch(rows, among, reply, tree.add(new, branch.path), ()))
                else:
                    waiting.append(_Branch(rows, among, reply, branch.path, new))
        return sorted(waiting, key=lambda branch: branch.path.tobytes())  # relatives side by side

    def _draft(self, drafter: ReplySet | RecentReplies, reply: Tokens) -> Tokens:
        """A reply's last token is never computed."""
        going_on = takewhile(lambda token: token not in self._stops, drafter.draft(reply))
        return tuple(islice(going_on, self._most - 1 - len(reply)))

    def _choose(self, logits: Tensor, branch: _Branch) -> dict[int, list[int]]:
        """The branch's rows by the next token that each draws."""
        if self._draws is None:
            return {int(logits.float().argmax()): branch.rows}
        scores = logits.float() / self._sampling.temperature
        if self._filters:
            scores = self._filters(None, scores[None])[0]
        cumulative = scores.softmax(dim=-1).cumsum(dim=-1)
        # In (0, 1], so that a token of zero probability is never drawn.
        points = (1 - self._draws[branch.rows, len(branch.reply)]).to(logits.device)
        drawn = torch.searchsorted(cumulative, points * cumulative[-1]).tolist()
        choices = defaultdict(list)
        for row, token in zip(branch.rows, drawn, strict=True):
            choices[token].append(row)
        return choices
