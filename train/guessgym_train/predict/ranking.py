"""Each label's share of the probability that a policy gives to the replies of all labels."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import logsumexp, softmax

from guessgym_train.grpo.tree.memory import TreeMemory
from guessgym_train.grpo.tree.plan import Path
from guessgym_train.grpo.tree.trie import ROOT, Tokens, shared_length
from guessgym_train.models.policy import Policy

_NEGLIGIBLE = 0.005  # of a text's probability; such labels are not followed further
_SETTLED = 0.98  # a label with this share has won, whatever the rest of its reply costs
_LOGITS_PER_PASS = 384


@dataclass(slots=True)
class _Branch:
    """Labels whose replies agree in the first `length` tokens, which have this log-probability."""

    labels: list[int]
    length: int
    logprob: float
    path: Path  # of what is computed
    unseen: Tokens


class Ranker:
    def __init__(self, policy: Policy, replies: Sequence[Tokens]) -> None:
        self._policy, self._replies = policy, replies

    @torch.inference_mode()
    def shares(self, prompts: Sequence[Tokens], exact: bool = False) -> NDArray[np.float64]:
        """Prompts × labels. Unless `exact`, a reply is followed only while it can matter."""
        if not self._policy.on_tree:
            pairs = [(prompt, reply) for prompt in prompts for reply in self._replies]
            scores = self._policy.reply_logprob(pairs).view(len(prompts), -1).cpu().double()
            return softmax(scores.numpy(), axis=1)
        everything, memory = list(range(len(self._replies))), TreeMemory()
        start = min(self._fork(everything), len(self._replies[0]) - 1)  # all pay alike up to there
        opening = self._replies[0][:start]
        rows = [[_Branch(everything, start, 0.0, ROOT, prompt + opening)] for prompt in prompts]
        while due := [(row, branch) for row in rows for branch in self._due(row, exact)]:
            self._advance(memory, due)
        shares = np.zeros((len(prompts), len(everything)))
        for row, branches in zip(shares, rows, strict=True):
            for branch, share in zip(branches, softmax([b.logprob for b in branches]), strict=True):
                row[branch.labels] = share / len(branch.labels)
        return shares

    def _due(self, branches: list[_Branch], exact: bool) -> list[_Branch]:
        unfinished = [b for b in branches if b.length < len(self._replies[b.labels[0]])]
        if exact or not unfinished:
            return unfinished
        total = logsumexp([branch.logprob for branch in branches])
        best = max(branches, key=lambda branch: branch.logprob)
        if len(best.labels) == 1 and best.logprob - total > np.log(_SETTLED):
            return []
        return [b for b in unfinished if b.logprob - total > np.log(_NEGLIGIBLE) or b is best]

    def _advance(self, memory: TreeMemory, due: list[tuple[list[_Branch], _Branch]]) -> None:
        """One pass of the model takes branches over their next fork, or to their end."""
        tree, wanted, steps = memory.tree, list[int](), []
        for row, branch in due:
            if len(wanted) >= _LOGITS_PER_PASS or tree.pending >= self._policy.token_budget:
                break
            reply = self._replies[branch.labels[0]]
            forced = reply[branch.length : min(self._fork(branch.labels), len(reply) - 1)]
            path = tree.add(branch.unseen + forced, branch.path)
            steps.append((row, branch, forced, path, len(wanted)))
            ends = range(len(path) - len(forced), len(path) + 1)
            wanted += [tree.in_next_pass(path[:end]) for end in ends]
        model = self._policy.model
        logits = model(**memory.inputs(wanted, model.device)).logits[0]
        logprobs = logits.float().log_softmax(dim=-1).cpu().numpy()
        for row, branch, forced, path, first in steps:
            reached = branch.logprob + sum(logprobs[n, t] for n, t in enumerate(forced, first))
            length, by_token = branch.length + len(forced), defaultdict(list)
            for label in branch.labels:
                by_token[self._replies[label][length]].append(label)
            row[:] = [other for other in row if other is not branch] + [
                _Branch(
                    labels,
                    length + 1,
                    float(reached + logprobs[first + len(forced), t]),
                    path,
                    (t,),
                )
                for t, labels in by_token.items()
            ]

    def _fork(self, labels: list[int]) -> int:
        replies = [self._replies[label] for label in labels]
        return shared_length(min(replies), max(replies))
