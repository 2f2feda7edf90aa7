"""`trl.GRPOTrainer`, with its sampling and its log-probabilities on a prefix tree."""

import functools
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import trl
from torch import Tensor

from guessgym_train.grpo.cores import sharing_cores
from guessgym_train.grpo.obstacles import find_obstacle
from guessgym_train.grpo.tree.drafts import RecentReplies
from guessgym_train.grpo.tree.logprobs import Pair, token_scores
from guessgym_train.grpo.tree.memory import Tape, TreeMemory
from guessgym_train.grpo.tree.sampler import Sampling, TreeSampler
from guessgym_train.grpo.tree.support import enable_tree
from guessgym_train.grpo.tree.trie import Tokens
from guessgym_train.grpo.window import Window

Batch = dict[str, Any]  # as TRL makes it, with a row for each completion
_LEAST_TOKEN_BUDGET = 1024


class GRPOTrainer(trl.GRPOTrainer):
    """TRL's arguments, algorithm, logs and checkpoints, computing each distinct prefix once.

    `tree_obstacle` is None on the prefix tree, else the reason for taking TRL's own path.
    """

    _token_budget: int | None = None  # by default, what the user's own micro-batch holds
    _skips_zero_advantage = False  # it changes no gradient, but does change the logged entropy
    _shares_cores = True

    @functools.wraps(trl.GRPOTrainer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.tree_obstacle = self._choose_path()
        self._sampled: tuple[int, TreeMemory] | None = None
        self._tape, self._drafts = Tape(), RecentReplies()
        self._window: Window | None = None
        self._micro_step: int | None = None  # within the optimizer step, while one runs
        self._micro_steps_done = 0
        self._loss_batch: Batch | None = None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with sharing_cores(self.model) if self._shares_cores else nullcontext():
                return super().train(*args, **kwargs)
        finally:
            self._tape, self._sampled = Tape(), None

    def _choose_path(self) -> str | None:
        reason = "the model takes images" if self._is_vlm else find_obstacle(self.args, self.model)
        if self.max_completion_length is None:
            reason = "max_completion_length is not set"
        for model in filter(None, [self.model, self.ref_model]):
            reason = reason or enable_tree(model)
        if reason and self.accelerator.is_main_process:
            warnings.warn(f"Not sharing prefixes, since {reason}. Using TRL's path.", stacklevel=3)
        return reason

    def _memory(self, row_tokens: int = 0) -> TreeMemory:
        if self._sampled is None or self._sampled[0] != self.state.global_step:
            # Twice the budget is still less than TRL's own pass takes without checkpointing.
            times = 1 if self._token_budget or self.model.is_activation_checkpointing else 2
            self._tape.rewind(times * self._budget(row_tokens))
            tape = self._tape if self.model.training else None
            self._sampled = self.state.global_step, TreeMemory(tape)
        return self._sampled[1]

    def _sampling(self) -> Sampling:
        return Sampling(
            self.max_completion_length, self.temperature, self.top_k, self.top_p, self.min_p
        )

    def _generate_single_turn(self, prompt_ids: list[list[int]], *args: Any, **kwargs: Any) -> Any:
        if self.tree_obstacle:
            return super()._generate_single_turn(prompt_ids, *args, **kwargs)
        width = max(map(len, prompt_ids)) + self.max_completion_length
        sampler = TreeSampler(self.model, self.eos_token_ids, self._budget(width), self._drafts)
        prompts = list(map(tuple, prompt_ids))
        with self.accelerator.autocast():
            replies = sampler.sample(prompts, self._sampling(), self._memory(width))
        # Copies within a group were never a second chance to guess right.
        self._drafts.learn([reply for _, reply in sorted({*zip(prompts, replies, strict=True)})])
        return list(map(list, replies)), None, None

    def training_step(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        self._micro_step, self._micro_steps_done = self._micro_steps_done, 0
        if self._window and model.training:  # setting each module's mode again is slow
            model.train = lambda mode=True: model
        try:
            loss = super().training_step(model, *args, **kwargs)
            if not self.accelerator.sync_gradients:
                self._micro_steps_done = self._micro_step + 1
            return loss
        finally:
            vars(model).pop("train", None)
            self._micro_step = None
            if not self._micro_steps_done:  # also after an error
                self._window = None

    def _compute_loss(self, model: Any, inputs: Batch) -> Any:
        self._loss_batch = inputs
        try:
            return super()._compute_loss(model, inputs)
        finally:
            self._loss_batch = None

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """TRL calls this for the loss, and before it for the old and the reference policy."""
        if self.tree_obstacle:
            return super()._get_per_token_logps_and_entropies(
                model, input_ids, attention_mask, logits_to_keep, *args, **kwargs
            )
        if (batch := self._loss_batch) is None:
            batch = {
                "prompt_ids": input_ids[:, :-logits_to_keep],
                "prompt_mask": attention_mask[:, :-logits_to_keep],
                "completion_ids": input_ids[:, -logits_to_keep:],
                "completion_mask": attention_mask[:, -logits_to_keep:],
            }
            scores = self._score(model, [batch], None)
        else:
            scores = self._loss_scores(model, batch)
        scored = self._scored_tokens(batch)
        # Elsewhere the ratio to the old policy is 1, and the entropy leaves its mean as it is.
        blank = scores.new_zeros(scored.shape)
        usual_entropy = batch["completion_mask"] * scores[1].detach().mean().nan_to_num()
        logprobs = batch.get("old_per_token_logps", blank).masked_scatter(scored, scores[0])
        return logprobs, usual_entropy.masked_scatter(scored, scores[1]), None

    def _loss_scores(self, model: Any, batch: Batch) -> Tensor:
        if self._window and self._micro_step is not None:
            return self._window.take()
        batches, memory = self._with_later_micro_batches(batch), self._memory()
        self._sampled = None
        # The backward pass comes with the last micro-batch, and DDP decides in the forward one.
        if len(batches) > 1 and isinstance(model, torch.nn.parallel.DistributedDataParallel):
            model.require_backward_grad_sync = True
        scores = self._score(model, batches, memory)
        if len(batches) == 1:
            return scores
        self._window = Window(scores, [int(self._scored_tokens(b).sum()) for b in batches])
        return self._window.take()

    def _with_later_micro_batches(self, batch: Batch) -> list[Batch]:
        """Those that are already sampled and will meet the same weights."""
        buffered, step = self._buffered_inputs, self._step
        if self._micro_step is None or not buffered or batch is not buffered[step % len(buffered)]:
            return [batch]
        life = len(buffered) * self.num_iterations
        count = min(self.current_gradient_accumulation_steps - self._micro_step, life - step % life)
        return [buffered[(step + later) % len(buffered)] for later in range(count)]

    def _score(self, model: Any, batches: Sequence[Batch], memory: TreeMemory | None) -> Tensor:
        pairs = [pair for batch in batches for pair in self._pairs(batch)]
        width = max((len(prompt) + len(reply) for prompt, reply in pairs), default=0)
        with self.accelerator.autocast():
            return token_scores(
                model,
                pairs,
                self._budget(width),
                self.temperature,
                self._entropy_bonus_enabled,
                memory,
            )

    def _budget(self, row_tokens: int) -> int:
        own = self.args.per_device_train_batch_size * row_tokens
        return self._token_budget or max(own, _LEAST_TOKEN_BUDGET)

    def _scored_tokens(self, batch: Batch) -> Tensor:
        scored: Tensor = (batch["completion_mask"] * batch.get("tool_mask", 1)).bool()
        every_row_counts = self.beta or self._entropy_bonus_enabled or self.top_entropy_quantile < 1
        if self._skips_zero_advantage and "advantages" in batch and not every_row_counts:
            return scored & (batch["advantages"] != 0)[:, None]
        return scored

    def _pairs(self, batch: Batch) -> list[Pair]:
        """Each run of scored tokens, row by row, with all that comes before it."""
        columns = (batch["prompt_ids"], batch["prompt_mask"], batch["completion_ids"])
        rows = (column.cpu().numpy() for column in (*columns, self._scored_tokens(batch)))
        pairs = []
        for ids, kept, completion, scored in zip(*rows, strict=True):
            prompt: Tokens = tuple(ids[kept > 0].tolist())
            tokens: Tokens = tuple(completion.tolist())
            edges = np.flatnonzero(np.diff(scored, prepend=False, append=False)).reshape(-1, 2)
            pairs += [(prompt + tokens[:start], tokens[start:end]) for start, end in edges]
        return pairs
