"""What both trainers share: TRL's loop and loss, with replies and scores from an engine."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import trl
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel

from guessgym_train.engine.base import Engine, Sampling, Scores, Scoring, patched
from guessgym_train.engine.plain import until_stop
from guessgym_train.engine.tokens import Pair
from guessgym_train.grpo.obstacles import lacks_experts
from guessgym_train.grpo.window import Window

Batch = dict[str, Any]  # as TRL makes it, with a row for each completion
# The log-probabilities and the entropy, each rows × tokens, and the experts' balancing loss.
BatchScores = tuple[Tensor, Tensor | None, Tensor | None]


class EngineTrainer(trl.GRPOTrainer):
    """TRL's trainer, with an engine in place of `generate` and of the model's forward pass.

    The micro-batches of one optimizer step are scored together, and take their parts of the result
    from a `Window`.
    """

    _engine: Engine
    _window: Window | None = None
    _micro_step: int | None = None  # its number within the optimizer step, while one runs
    _micro_steps_done = 0
    _loss_batch: Batch | None = None  # the micro-batch whose loss is being computed

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not self._keeps_balancing_loss():
            self.aux_loss_enabled = False

    def _keeps_balancing_loss(self) -> bool:
        """Tell whether to keep the loss that TRL turns on from a model's own config.

        That coefficient was chosen for pretraining, and the tree cannot compute the loss. So it is
        kept only if the user asks for it, and the model really has experts.
        """
        return bool(self.args.router_aux_loss_coef) and not lacks_experts(self.model)

    def _sampling(self, prompts: list[list[int]], images: object) -> Sampling | None:
        """Return how the engine samples these prompts, or None to leave them to TRL."""
        raise NotImplementedError

    def _pairs(self, batch: Batch) -> list[Pair]:
        """Return the scored tokens, row by row, each run of them with all that comes before it."""
        raise NotImplementedError

    def _scored_tokens(self, batch: Batch) -> Tensor:
        """Return the mask of the completions' tokens that need a score."""
        scored: Tensor = (batch["completion_mask"] * batch.get("tool_mask", 1)).bool()
        return scored

    def _samples_elsewhere(self) -> bool:
        return bool(self.use_vllm or self.use_transformers_continuous_batching)

    def _generate_single_turn(
        self, prompt_ids: list[list[int]], images: object, *args: Any, **kwargs: Any
    ) -> tuple[list[list[int]], Any, Any]:
        """Return the replies, and the log-probabilities and supports that only vLLM reports."""
        sampling = None if self._samples_elsewhere() else self._sampling(prompt_ids, images)
        if sampling is None:
            return super()._generate_single_turn(prompt_ids, images, *args, **kwargs)
        with self.accelerator.autocast():
            replies = self._engine.sample([tuple(ids) for ids in prompt_ids], sampling)
        # As in TRL, `generate` pads a reply that it ends, and the trainer's own stop tokens cut it.
        longest = max(map(len, replies))
        completions = []
        for reply in replies:
            padding = (self.generation_config.pad_token_id,) * (longest - len(reply))
            completions.append(list(until_stop(reply + padding, self.eos_token_ids)))
        return completions, None, None

    def training_step(self, model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        """Run one micro-batch, and reset the engine after the last one of an optimizer step."""
        self._micro_step = self._micro_steps_done
        self._micro_steps_done = 0
        try:
            with ExitStack() as patches:
                if self._window and model.training:  # Setting each module's mode again is slow.
                    patches.enter_context(patched(model, train=lambda mode=True: model))
                loss = super().training_step(model, *args, **kwargs)
            if not self.accelerator.sync_gradients:
                self._micro_steps_done = self._micro_step + 1
            return loss
        finally:
            self._micro_step = None
            if not self._micro_steps_done:  # The weights change now, or there was an error.
                self._window = None
                self._engine.reset()

    def _compute_loss(self, model: nn.Module, inputs: Batch) -> Tensor:
        with patched(self, _loss_batch=inputs):
            return super()._compute_loss(model, inputs)

    def _with_later_micro_batches(self, batch: Batch) -> list[Batch]:
        """Return the batch, and the later ones that are sampled and will meet the same weights."""
        buffered = self._buffered_inputs
        if self._micro_step is None or not buffered:
            return [batch]
        if batch is not buffered[self._step % len(buffered)]:
            return [batch]
        left_in_step = self.current_gradient_accumulation_steps - self._micro_step
        uses_of_buffer = len(buffered) * self.num_iterations
        left_in_buffer = uses_of_buffer - self._step % uses_of_buffer
        steps = range(self._step, self._step + min(left_in_step, left_in_buffer))
        return [buffered[step % len(buffered)] for step in steps]

    def _score(
        self, engine: Engine, model: nn.Module, batches: Sequence[Batch], **scoring: Any
    ) -> BatchScores:
        """Score the batches together, and return the first one's scores as TRL wants them.

        Those of the others wait in the window. The keywords are fields of `Scoring`.
        """
        pairs = [pair for batch in batches for pair in self._pairs(batch)]
        if batches[0].get("sampling_mask") is not None:
            supports = [batch["sampling_mask"][self._scored_tokens(batch)] for batch in batches]
            scoring["supports"] = torch.cat(supports)
        # The backward pass comes with the last micro-batch, and DDP decides in the forward one.
        if len(batches) > 1 and isinstance(model, DistributedDataParallel):
            model.require_backward_grad_sync = True
        with self.accelerator.autocast():
            scores = _through_wrapper(
                model, engine, lambda: engine.score(pairs, Scoring(**scoring))
            )
        if self._loss_batch and (len(batches) > 1 or self.accelerator.sync_gradients):
            engine.reset()  # The backward pass needs the memory, and no later pass needs the keys.
        of_tokens = torch.stack([scores.logprobs, scores.entropy])
        if len(batches) == 1:
            return *self._in_rows(batches[0], of_tokens), scores.balancing_loss
        sizes = [int(self._scored_tokens(batch).sum()) for batch in batches]
        self._window = Window(of_tokens, sizes)
        return *self._in_rows(batches[0], self._window.take()), None

    def _in_rows(self, batch: Batch, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Spread the scored tokens' log-probabilities and entropy over the batch's rows.

        At the other tokens, the ratio to the old policy is 1, and the entropy is the mean one.
        """
        logprobs, entropy = scores
        scored = self._scored_tokens(batch)
        other_logprobs = batch.get("old_per_token_logps", logprobs.new_zeros(scored.shape))
        other_entropy = batch["completion_mask"] * entropy.detach().mean().nan_to_num()
        return (
            other_logprobs.masked_scatter(scored, logprobs),
            other_entropy.masked_scatter(scored, entropy),
        )


def update_budget(model: PreTrainedModel, token_budget: int) -> int:
    """Return the budget in tokens for the activations that sampling keeps for the update."""
    if model.is_activation_checkpointing:
        return token_budget
    return 2 * token_budget  # This is still less than TRL's own pass takes without checkpointing.


def _through_wrapper(wrapper: nn.Module, engine: Engine, score: Callable[[], Scores]) -> Scores:
    """Call `score` inside the wrapper's forward pass, in which DDP prepares the backward one."""
    if wrapper is engine.model:
        return score()
    with ExitStack() as patches:

        def forward(_: None) -> tuple[Tensor | None, ...]:
            patches.close()  # The engine needs the model's own forward pass again.
            return tuple(score())

        patches.enter_context(patched(engine.model, forward=forward))
        return Scores(*wrapper(None))
