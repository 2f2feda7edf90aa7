"""What both trainers share: TRL's loop and loss, with replies and scores from an engine."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import trl
from torch import Tensor

from guessgym_train.engine.base import Engine, Pair, Sampling, Scores, Scoring, patched
from guessgym_train.engine.plain import until_stop
from guessgym_train.grpo.obstacles import lacks_experts
from guessgym_train.grpo.window import Window

Batch = dict[str, Any]  # as TRL makes it, with a row for each completion


class EngineTrainer(trl.GRPOTrainer):
    _engine: Engine
    _window: Window | None = None
    _micro_step: int | None = None  # within the optimizer step, while one runs
    _micro_steps_done = 0
    _loss_batch: Batch | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.aux_loss_enabled: bool = self.aux_loss_enabled and self._keeps_balancing_loss()

    def _keeps_balancing_loss(self) -> bool:
        """Tell whether to keep the loss that TRL turns on from the model's own config."""
        return bool(self.args.router_aux_loss_coef) and not lacks_experts(self.model)

    def _sampling(self, prompts: list[list[int]], images: Any) -> Sampling | None:
        """None leaves these prompts to TRL's own sampler."""
        raise NotImplementedError

    def _pairs(self, batch: Batch) -> list[Pair]:
        """The scored tokens, row by row, each run of them with all that comes before it."""
        raise NotImplementedError

    def _scored_tokens(self, batch: Batch) -> Tensor:
        scored: Tensor = (batch["completion_mask"] * batch.get("tool_mask", 1)).bool()
        return scored

    def _generate_single_turn(self, prompt_ids: Any, images: Any, *args: Any, **kwargs: Any) -> Any:
        outside = self.use_vllm or self.use_transformers_continuous_batching
        if outside or not (sampling := self._sampling(prompt_ids, images)):
            return super()._generate_single_turn(prompt_ids, images, *args, **kwargs)
        with self.accelerator.autocast():
            replies = self._engine.sample(list(map(tuple, prompt_ids)), sampling)
        # As in TRL, `generate` pads a reply that it ends, and the trainer's own stop tokens cut it.
        longest, pad = max(map(len, replies)), self.generation_config.pad_token_id
        padded = ([*reply, *[pad] * (longest - len(reply))] for reply in replies)
        return [list(until_stop(reply, self.eos_token_ids)) for reply in padded], None, None

    def training_step(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        self._micro_step, self._micro_steps_done = self._micro_steps_done, 0
        # Setting each module's mode again is slow.
        shortcut = {"train": lambda mode=True: model} if self._window and model.training else {}
        try:
            with patched(model, **shortcut):
                loss = super().training_step(model, *args, **kwargs)
            if not self.accelerator.sync_gradients:
                self._micro_steps_done = self._micro_step + 1
            return loss
        finally:
            self._micro_step = None
            if not self._micro_steps_done:  # the weights change now, or there was an error
                self._window = None
                self._engine.reset()

    def _compute_loss(self, model: Any, inputs: Batch) -> Any:
        with patched(self, _loss_batch=inputs):
            return super()._compute_loss(model, inputs)

    def _with_later_micro_batches(self, batch: Batch) -> list[Batch]:
        """Those that are already sampled and will meet the same weights."""
        buffered, step = self._buffered_inputs, self._step
        if self._micro_step is None or not buffered or batch is not buffered[step % len(buffered)]:
            return [batch]
        life = len(buffered) * self.num_iterations
        count = min(self.current_gradient_accumulation_steps - self._micro_step, life - step % life)
        return [buffered[(step + later) % len(buffered)] for later in range(count)]

    def _score(self, engine: Engine, model: Any, batches: Sequence[Batch], **how: Any) -> Any:
        """As TRL wants it, for the first of `batches`. The others' scores wait in the window."""
        pairs = [pair for batch in batches for pair in self._pairs(batch)]
        if batches[0].get("sampling_mask") is not None:
            how["supports"] = torch.cat(
                [b["sampling_mask"][self._scored_tokens(b)] for b in batches]
            )
        # The backward pass comes with the last micro-batch, and DDP decides in the forward one.
        if len(batches) > 1 and isinstance(model, torch.nn.parallel.DistributedDataParallel):
            model.require_backward_grad_sync = True
        with self.accelerator.autocast():
            *scores, loss = _through(model, engine, lambda: engine.score(pairs, Scoring(**how)))
        if self._loss_batch and (len(batches) > 1 or self.accelerator.sync_gradients):
            engine.reset()  # the backward pass needs the memory, and no later one the keys
        if len(batches) == 1:
            return *self._in_rows(batches[0], scores), loss
        self._window = Window(
            torch.stack(scores), [int(self._scored_tokens(b).sum()) for b in batches]
        )
        return *self._in_rows(batches[0], self._window.take()), None

    def _in_rows(self, batch: Batch, scores: Sequence[Tensor] | Tensor) -> tuple[Tensor, Tensor]:
        """Elsewhere the ratio to the old policy is 1, and the entropy leaves its mean as it is."""
        scored = self._scored_tokens(batch)
        logprobs = batch.get("old_per_token_logps", scores[0].new_zeros(scored.shape))
        entropy = batch["completion_mask"] * scores[1].detach().mean().nan_to_num()
        return logprobs.masked_scatter(scored, scores[0]), entropy.masked_scatter(scored, scores[1])


def update_budget(model: Any, token_budget: int) -> int:
    """Twice the budget is still less than TRL's own pass takes without checkpointing."""
    return token_budget * (1 if model.is_activation_checkpointing else 2)


def _through(wrapper: Any, engine: Engine, score: Callable[[], Scores]) -> Any:
    """DDP and its like prepare the backward pass in their forward one, so that must be entered."""
    if wrapper is engine.model:
        return score()
    with ExitStack() as stack:

        def forward(_: None) -> Any:
            stack.close()
            return tuple(score())

        stack.enter_context(patched(engine.model, forward=forward))
        return wrapper(None)
