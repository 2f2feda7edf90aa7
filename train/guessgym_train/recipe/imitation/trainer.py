"""A step of imitation: a teacher shows turns, and the policy learns their mean log-likelihood."""

import random
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from trl import GRPOConfig

from guessgym_train.engine.base import Pair, Sample, patched
from guessgym_train.grpo.base import Batch
from guessgym_train.grpo.samples import SampleTrainer, WeightedBatch
from guessgym_train.models.policy import Policy
from guessgym_train.recipe.practice.schedule import Schedule
from guessgym_train.settings.settings import Settings

# A teacher draws from the schedule, and returns the turns of one step.
Teacher = Callable[[Schedule, random.Random], list[Pair]]

_ROWS_PER_PROCESS = 2  # This is the smallest batch that TRL allows. The turns are dealt out to it.

# These settings shape GRPO's loss. Imitation leaves them at TRL's defaults, where they do nothing.
_SETTINGS_OF_GRPO = (
    "beta",
    "delta",
    "entropy_coef",
    "gradient_accumulation_steps",
    "importance_sampling_level",
    "log_completions",
    "loss_type",
    "mask_truncated_completions",
    "num_iterations",
    "off_policy_mask_threshold",
    "sync_ref_model",
    "temperature",
    "top_entropy_quantile",
    "use_adaptive_entropy",
    "use_vllm",
)


class ImitationTrainer(SampleTrainer):
    """Every turn has the weight 1, which makes the policy gradient supervised learning."""

    def __init__(
        self,
        policy: Policy,
        teacher: Teacher,
        schedule: Schedule,
        settings: Settings,
        folder: Path,
        steps: int,
        learning_rate: float,
    ) -> None:
        arguments = settings.for_trainer(
            **{name: getattr(GRPOConfig, name) for name in _SETTINGS_OF_GRPO},
            output_dir=str(folder),
            max_steps=steps,
            learning_rate=learning_rate,
            num_generations=_ROWS_PER_PROCESS,
            per_device_train_batch_size=_ROWS_PER_PROCESS,
            generation_batch_size=_ROWS_PER_PROCESS * settings.world_size,
            steps_per_generation=1,
            report_to=[],
        )
        # TRL refuses an adapter on the head for the sake of its own scoring, which is not used.
        with patched(policy.model, get_output_embeddings=lambda: None):
            super().__init__(policy.engine, policy.codec.tokenizer, policy.stop_tokens, arguments)
        self._teacher = teacher
        self._schedule = schedule
        self._cases_learned_from = 0  # The schedule has drawn more while a step is under way.

    def training_step(self, model: nn.Module, inputs: object, num_items_in_batch: object) -> Tensor:
        """Add the gradient of one step's turns."""
        with self.collecting():
            samples = self.lesson()
        rows = self.args.generation_batch_size
        dealt = [samples[row::rows] for row in range(rows)]
        self.learn_from(WeightedBatch(dealt, rewards=[0.0] * rows, texts=[""] * rows))
        return super().training_step(model, inputs, num_items_in_batch)

    def lesson(self) -> list[Sample]:
        """Return the samples of this step, which are the same in every process."""
        rng = random.Random(f"{self.args.seed}/{self.state.global_step}")
        turns = self._teacher(self._schedule, rng)
        self._cases_learned_from = self._schedule.drawn
        return [Sample(prompt, reply, 1.0) for prompt, reply in turns]

    def create_scheduler(
        self, num_training_steps: int, optimizer: Optimizer | None = None
    ) -> LambdaLR:
        """Rise in two steps, hold, and fall in the second half. No step has a rate of 0."""

        def factor(step: int) -> float:
            rising = (step + 1) / 2
            falling = 2 * (1 - step / num_training_steps)
            return min(rising, 1, falling)

        self.lr_scheduler = LambdaLR(optimizer or self.optimizer, factor)
        return self.lr_scheduler

    def _generate_and_score_completions(self, inputs: object) -> Batch:
        """Divide the loss by the number of turns, where TRL divides by the number of tokens."""
        batch = super()._generate_and_score_completions(inputs)
        own_turns = sum(len(turns) for turns in batch["turns"])
        batch["num_items_in_batch"].fill_(sum(gather_object([own_turns])))
        return batch

    def step_state(self) -> dict[str, Any]:
        return {"drawn": self._cases_learned_from}

    def restore_step_state(self, stored: Mapping[str, Any], batches: int) -> None:
        self._schedule.skip_to(stored["drawn"])
        self._cases_learned_from = stored["drawn"]
