"""Exact sampling on a prefix tree: replies share every node until they differ."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, takewhile

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessorList, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from guessgym_train.engine.base import ReplySet, Sampling, Tokens
from guessgym_train.engine.tree.cache import KVCache
from guessgym_train.engine.tree.kernels import kernels_for
from guessgym_train.engine.tree.speculation import RecentReplies
from guessgym_train.engine.tree.trie import ROOT, Path, within_budget

LOGITS_PER_PASS = 384  # each is as wide as the vocabulary
# A sampled token keeps only its keys and values, so many more fit than in a tree for the update.
_PROMPT_BUDGETS, _REPLY_BUDGETS = 4, 16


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
        if self._sampling.temperature:
            self._points = 1 - torch.rand(len(prompts), self._most).numpy()
        self._replies: list[Tokens] = [()] * len(prompts)
        starts = []
        for (prompt, among), rows in sorted(rows_of.items(), key=lambda item: item[0][0]):
            forced = self._draft(among, ()) if among else ()
            starts.append(_Branch(rows, among, forced, ROOT, prompt + forced))
        reply_tokens = max(map(len, rows_of.values()), default=1) * self._most
        most_prompts = max(_REPLY_BUDGETS * self._budget // reply_tokens, 1)
        for run in within_budget([b.unseen for b in starts], _PROMPT_BUDGETS * self._budget):
            for first in range(run.start, run.stop, most_prompts):
                self._cache.make_room(self._budget)
                waiting = starts[first : min(first + most_prompts, run.stop)]
                while waiting:
                    waiting = self._advance(waiting)
        return self._replies

    def _advance(self, waiting: list[_Branch]) -> list[_Branch]:
        """Run one pass of the model, and return the branches that need another."""
        tree, ready, nodes = self._cache.tree, [], list[int]()
        for branch in waiting:
            if len(nodes) >= LOGITS_PER_PASS or len(tree.pending) >= self._budget:
                break
            draft = () if branch.allowed else self._draft(self._drafter, branch.reply)
            path = tree.add(branch.unseen + draft, branch.path)
            nodes += path[-1 - len(draft) :].tolist()
            ready.append(replace(branch, path=path, unseen=draft))
        waiting = waiting[len(ready) :]
        self._cache.compute()
        drawn = iter(self._draw(ready, self._cache.hidden[nodes]))
        for branch in ready:
            waiting += self._follow(branch, list(islice(drawn, len(branch.unseen) + 1)))
        return sorted(waiting, key=lambda branch: branch.path.tobytes())  # relatives side by side

    def _draw(self, ready: list[_Branch], hidden: Tensor) -> list[list[int]]:
        """At each node, what each row of its branch would draw. The host waits for this alone."""
        followers = [b.allowed.followers(b.reply) for b in ready if b.allowed]
        wanted, sampling = sorted({t for own in followers for t in own}), self._sampling
        logits, device = self._cache.model.head.logits(hidden, wanted), hidden.device
        if wanted:
            barred = np.ones((len(ready), len(wanted)), dtype=bool)
            for row, own in zip(barred, followers, strict=True):
                row[np.searchsorted(wanted, own)] = False
            logits.masked_fill_(torch.from_numpy(barred).to(device), -torch.inf)
        elif sampling.suppress_tokens:
            logits[:, list(sampling.suppress_tokens)] = -torch.inf
        width, temperature = max(len(branch.rows) for branch in ready), sampling.temperature
        if not temperature:
            columns = logits.argmax(dim=1, keepdim=True).expand(-1, width)
        else:
            points, node = np.ones((len(logits), width), dtype=np.float32), 0
            for branch in ready:
                own = self._points[branch.rows, len(branch.reply) :][:, : len(branch.unseen) + 1]
                points[node : (node := node + own.shape[1]), : len(own)] = own.T
            if self._filters:
                logits, temperature = self._filters(None, logits.float() / temperature), 1.0
            columns = kernels_for(logits).draw(
                logits, temperature, torch.from_numpy(points).to(device)
            )
        drawn = columns.cpu().numpy()
        if drawn.max() >= logits.shape[1]:
            raise RuntimeError("The model's logits are not finite, so no token can be drawn.")
        return list((np.array(wanted)[drawn] if wanted else drawn).tolist())

    def _follow(self, branch: _Branch, drawn: list[list[int]]) -> Iterator[_Branch]:
        """Rows go along the draft, `unseen`, while they draw it, and then form new branches."""
        draft, among, along = branch.unseen, branch.allowed, list(range(len(branch.rows)))
        for step, tokens in enumerate(drawn):
            choices, so_far = defaultdict(list), branch.reply + draft[:step]
            for place in along:
                choices[tokens[place]].append(place)
            along = choices.pop(draft[step], []) if step < len(draft) else []
            for token, places in choices.items():
                reply, rows = (*so_far, token), [branch.rows[place] for place in places]
                reply += tuple(among.draft(reply)) if among else ()
                if reply[-1] in self._stops or len(reply) >= self._most:
                    for row in rows:
                        self._replies[row] = reply[: self._most]
                else:
                    path = branch.path[: len(branch.path) - len(draft) + step]
                    yield _Branch(rows, among, reply, path, reply[len(so_far) :])

    def _draft(self, drafter: ReplySet | RecentReplies, reply: Tokens) -> Tokens:
        """A reply's last token is never computed."""
        going_on = takewhile(lambda token: token not in self._stops, drafter.draft(reply))
        return tuple(islice(going_on, self._most - 1 - len(reply)))
