"""`trl.GRPOTrainer`, with its sampling and its log-probabilities on a prefix tree."""

import functools
import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import trl
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel, TrainerCallback
from transformers.trainer_utils import TrainOutput

from guessgym_train.engine.base import Sampling
from guessgym_train.engine.safety import tree_obstacle
from guessgym_train.engine.tokens import Pair
from guessgym_train.engine.tree.engine import TreeEngine
from guessgym_train.engine.tree.speculation import RecentReplies
from guessgym_train.grpo import obstacles
from guessgym_train.grpo.base import Batch, BatchScores, EngineTrainer, update_budget
from guessgym_train.grpo.fingerprint import Fingerprint

_LEAST_TOKEN_BUDGET = 1536
_SCORING_SIGNATURE = inspect.signature(trl.GRPOTrainer._get_per_token_logps_and_entropies)
# The other arguments of TRL's scoring describe images.
_TEXT_ARGUMENTS = (
    *("self", "model", "input_ids", "attention_mask", "logits_to_keep", "batch_size"),
    *("compute_entropy", "compute_aux_loss", "sampling_mask"),
)
# A subclass that overrides any of these may see, or change, each micro-batch on its own.
_STEP_METHODS = (
    "training_step",
    "_prepare_inputs",
    "compute_loss",
    "_compute_loss",
    "_get_per_token_logps_and_entropies",
)


class GRPOTrainer(EngineTrainer):
    """TRL's arguments, algorithm, logs and checkpoints, computing each distinct prefix once.

    Whatever is not known to give TRL's result on the tree takes TRL's own path, which is decided
    anew for each batch. `tree_obstacle` is None, or else the latest reason for that.
    """

    _token_budget: int | None = None  # By default it is what the user's own micro-batch holds.

    @functools.wraps(trl.GRPOTrainer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._obstacles_said: set[str] = set()
        self._begin()

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        """Train as TRL does, and free the engine's memory afterwards."""
        self._begin()
        try:
            return super().train(*args, **kwargs)
        finally:
            self._engine = self._new_engine()  # This frees the old one's buffers.

    def _keeps_balancing_loss(self) -> bool:
        """Keep it wherever TRL does, since the algorithm and the logs are TRL's."""
        return True

    def _new_engine(self) -> TreeEngine:
        """Return an engine with no token budget yet. `_refresh_engine` sets that for each batch."""
        return TreeEngine(self.model, 0, RecentReplies())

    def _begin(self) -> None:
        """Start afresh, and warn at once of an obstacle that can be seen before any batch."""
        self._engine = self._new_engine()
        self._fingerprint: Fingerprint | None = None
        self.tree_obstacle: str | None = None
        obstacle = self._model_obstacle(self.model, 0, self.aux_loss_enabled)
        if not obstacle and not self._samples_elsewhere():
            sampling = obstacles.sampling_of(self.model, self.generation_config)
            obstacle = sampling if isinstance(sampling, str) else None
        if obstacle:
            self._report(obstacle)

    def _report(self, obstacle: str) -> None:
        """Note why TRL's path is taken, and warn once for each reason."""
        self.tree_obstacle = obstacle
        if obstacle not in self._obstacles_said and self.accelerator.is_main_process:
            self._obstacles_said.add(obstacle)
            message = f"Not sharing prefixes, since {obstacle}. Using TRL's path."
            warnings.warn(message, stacklevel=4)

    def _model_obstacle(
        self, model: PreTrainedModel, longest: int, balancing_loss: bool = False
    ) -> str | None:
        """Return why this model cannot run on the tree with rows of up to `longest` tokens."""
        if balancing_loss and not obstacles.lacks_experts(model):
            return obstacles.BALANCING_LOSS
        obstacle = obstacles.changed_pass_obstacle(self.args) or tree_obstacle(model, longest)
        if obstacle:
            return obstacle
        temperature = obstacles.scoring_temperature(model)
        return temperature if isinstance(temperature, str) else None

    def _refresh_engine(self, row_tokens: int) -> None:
        """Fit the engine to rows of this length, and drop what other weights have computed."""
        engine = self._engine
        micro_batch_tokens = self.args.per_device_train_batch_size * row_tokens
        engine.token_budget = self._token_budget or max(micro_batch_tokens, _LEAST_TOKEN_BUDGET)
        fingerprint = Fingerprint.of(self.model, self.state.global_step)
        if fingerprint == self._fingerprint:
            return
        self._fingerprint = fingerprint
        engine.model = self.model
        if self.model.training:
            engine.reset(update_budget(self.model, engine.token_budget))
        else:
            engine.reset()

    def _sampling(self, prompts: list[list[int]], images: object) -> Sampling | None:
        sampling = obstacles.sampling_of(self.model, self.generation_config)
        longest = max(map(len, prompts))
        if isinstance(sampling, Sampling):
            longest += sampling.max_new_tokens
        obstacle = obstacles.IMAGES if images else self._model_obstacle(self.model, longest)
        if obstacle or isinstance(sampling, str):
            self._report(obstacle or str(sampling))
            return None
        self._refresh_engine(longest)
        return sampling

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> BatchScores:
        """Score a batch. TRL asks for the loss, and before it for the old and reference policy."""
        if self._window and self._loss_batch:
            logprobs, entropy = self._in_rows(self._loss_batch, self._window.take())
            return logprobs, entropy, self._zero_balancing_loss()

        given = _SCORING_SIGNATURE.bind(self, *args, **kwargs).arguments
        wrapper = given["model"]
        model = wrapper.module if isinstance(wrapper, DistributedDataParallel) else wrapper
        if self._loss_batch and self._step_is_trls_own():
            batches = self._with_later_micro_batches(self._loss_batch)
        else:
            batches = [_batch_of(given)]
        obstacle = self._scoring_obstacle(model, batches, given)
        if obstacle:
            self._report(obstacle)
            return super()._get_per_token_logps_and_entropies(*args, **kwargs)

        if model is self.model and torch.is_grad_enabled():
            self._refresh_engine(_longest_row(batches))
            engine = self._engine
        else:
            engine = TreeEngine(model, self._engine.token_budget or _LEAST_TOKEN_BUDGET)
        # A subclass may put the entropy into a loss of its own.
        is_trls_loss = batches[0] is self._loss_batch
        logprobs, own_entropy, _ = self._score(
            engine,
            wrapper,
            batches,
            temperature=obstacles.scoring_temperature(model),
            entropy_gradient=self._entropy_bonus_enabled or not is_trls_loss,
        )
        if not given.get("compute_entropy"):
            own_entropy = None
        return logprobs, own_entropy, self._zero_balancing_loss()

    def _zero_balancing_loss(self) -> Tensor | None:
        """Return what TRL finds for a model without experts. One with them is off the tree."""
        if not self.aux_loss_enabled:
            return None
        return torch.zeros((), device=self.accelerator.device)

    def _scoring_obstacle(
        self, model: PreTrainedModel, batches: Sequence[Batch], given: Mapping[str, Any]
    ) -> str | None:
        """Return why TRL must score these batches itself. `given` has the arguments of its call."""
        if any(value is not None for name, value in given.items() if name not in _TEXT_ARGUMENTS):
            return obstacles.IMAGES
        balancing_loss = given.get("compute_aux_loss", False)
        obstacle = self._model_obstacle(model, _longest_row(batches), balancing_loss)
        if obstacle:
            return obstacle
        for batch in batches:
            masks = batch["prompt_mask"], batch["completion_mask"]
            obstacle = obstacles.padding_obstacle(model, *masks)
            if obstacle:
                return obstacle
        return None

    def _step_is_trls_own(self) -> bool:
        """Tell whether no user's code could notice that micro-batches are scored together."""
        if any(_is_overridden(self, name, GRPOTrainer) for name in _STEP_METHODS):
            return False
        for callback in self.callback_handler.callbacks:
            if _is_overridden(callback, "on_substep_end", TrainerCallback):
                return False
        return not any(
            weight._backward_hooks or weight._post_accumulate_grad_hooks
            for weight in self.model.parameters()
        )

    def _pairs(self, batch: Batch) -> list[Pair]:
        rows = zip(
            batch["prompt_ids"].cpu().numpy(),
            batch["prompt_mask"].cpu().numpy(),
            batch["completion_ids"].cpu().numpy(),
            self._scored_tokens(batch).cpu().numpy(),
            strict=True,
        )
        pairs = []
        for prompt_ids, prompt_mask, completion_ids, scored in rows:
            prompt = tuple(prompt_ids[prompt_mask > 0].tolist())
            completion = tuple(completion_ids.tolist())
            # A run of scored tokens starts and ends where the mask changes.
            changes = np.flatnonzero(np.diff(scored, prepend=False, append=False))
            for start, end in changes.reshape(-1, 2):
                pairs.append((prompt + completion[:start], completion[start:end]))
        return pairs


def _batch_of(given: Mapping[str, Any]) -> Batch:
    """Return the batch that the arguments of TRL's scoring describe."""
    width = given["logits_to_keep"]
    return {
        "prompt_ids": given["input_ids"][:, :-width],
        "prompt_mask": given["attention_mask"][:, :-width],
        "completion_ids": given["input_ids"][:, -width:],
        "completion_mask": given["attention_mask"][:, -width:],
        "sampling_mask": given.get("sampling_mask"),
    }


def _longest_row(batches: Sequence[Batch]) -> int:
    return max(batch["prompt_ids"].shape[1] + batch["completion_ids"].shape[1] for batch in batches)


def _is_overridden(instance: object, method: str, owner: type) -> bool:
    """Tell whether a subclass, or the instance itself, has replaced the owner's method."""
    return getattr(getattr(instance, method), "__func__", None) is not getattr(owner, method)
