"""TRL's trainer on samples that a subclass has collected and weighted.

TRL thinks in rows, each with one prompt and one completion. Here a row's completion is the replies
of its samples and nothing else. Each reply is scored after the very prompt that it was sampled
from, so a chat template may rewrite earlier turns.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from accelerate.utils import set_seed
from datasets import Dataset
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase
from trl import GRPOConfig
from trl.models import unwrap_model_for_generation

from guessgym_train.engine.base import Engine, Pair, Sample, Sampling, Tokens
from guessgym_train.engine.constraints import Constraint
from guessgym_train.engine.constraints.grammar import Grammar
from guessgym_train.grpo.base import Batch, EngineTrainer, update_budget
from guessgym_train.grpo.obstacles import is_sharded, sampling_of

T = TypeVar("T")

_STATE_FILE = "episodes_{process}.pt"  # It is part of a checkpoint.


class WeightedBatch(NamedTuple):
    """A whole batch, the same in every process, with an entry for each row."""

    samples: list[list[Sample]]
    rewards: list[float]  # TRL only logs these and the texts.
    texts: list[str]


class SampleTrainer(EngineTrainer):
    """A subclass calls `learn_from` in its `training_step`, whenever `needs_new_batch`."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: PreTrainedTokenizerBase,
        stop_tokens: Sequence[int],
        args: GRPOConfig,
    ) -> None:
        self._engine = engine
        self._batch = WeightedBatch([], [], [])  # This process's rows.
        self._vllm_logprobs: dict[Pair, list[float]] = {}
        self._vllm_supports: dict[Pair, list[list[int]]] = {}
        # The update scores each reply by the distribution that it was sampled from.
        self._grammars: dict[Tokens, Constraint] = {}
        self.around_saving: Callable[[], AbstractContextManager[None]] = nullcontext

        self._micro_steps_per_batch = args.steps_per_generation * args.num_iterations
        self._batches_per_step = args.gradient_accumulation_steps / self._micro_steps_per_batch
        # The subclass chooses the prompts, so TRL's dataset only counts them.
        prompts_per_batch = args.generation_batch_size // args.num_generations
        prompts = prompts_per_batch * math.ceil(args.max_steps * self._batches_per_step)
        blank_prompts = Dataset.from_dict({"prompt": [""] * prompts})

        super().__init__(
            engine.model, self.env_reward, args, blank_prompts, processing_class=tokenizer
        )
        self.rollout_func = self._as_rollout
        self.scale_rewards = "none"  # The weights are final.
        self.eos_token_ids[:] = stop_tokens  # TRL's generation settings hold this same list.

    # What a subclass provides

    def step_state(self) -> dict[str, Any]:
        """Return what a checkpoint must hold for the next batch to be the same after resuming."""
        raise NotImplementedError

    def restore_step_state(self, stored: Mapping[str, Any], batches: int) -> None:
        """Go on from a checkpoint's state, which was saved after so many batches."""
        raise NotImplementedError

    # What a subclass uses

    def needs_new_batch(self) -> bool:
        """Return whether TRL has used up the last batch, and will ask for a new one."""
        return self._buffered_inputs is None or self._step % self._micro_steps_per_batch == 0

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Prepare the engine to sample a batch, and to keep what the update can use again."""
        self._vllm_logprobs = {}
        self._vllm_supports = {}
        self._grammars = {}
        self.model.train()
        self._engine.reset(update_budget(self.model, self._engine.token_budget))
        with self.accelerator.autocast():
            yield

    def own_rows(self, batch_size: int) -> range:
        """Return the rows of a batch that this process plays and learns from."""
        share = batch_size // self.accelerator.num_processes
        first = self.accelerator.process_index * share
        return range(first, first + share)

    def sample(
        self, prompts: list[Tokens], sampling: Sampling, allowed: Sequence[Constraint | None]
    ) -> list[Tokens]:
        """Return a reply to each prompt. Free ones follow TRL's settings, and may be vLLM's."""
        grammars = {
            prompt: constraint
            for prompt, constraint in zip(prompts, allowed, strict=False)
            if isinstance(constraint, Grammar)
        }
        if grammars and sampling.temperature:
            # A closed set of replies is different: the rules want its replies scored freely.
            self._grammars |= grammars
            sampling = self._sampling([], None) or sampling
        if allowed or not sampling.temperature:
            with self.gathered_weights():
                return self._engine.sample(prompts, sampling, allowed)

        prompt_ids = [list(prompt) for prompt in prompts]
        reply_ids, logprobs, supports = self._generate_single_turn(prompt_ids, None, {}, 1)
        replies = [tuple(ids) for ids in reply_ids]
        pairs = list(zip(prompts, replies, strict=True))
        if logprobs:
            self._vllm_logprobs.update(zip(pairs, logprobs, strict=True))
        if supports:
            self._vllm_supports.update(zip(pairs, supports, strict=True))
        return replies

    def learn_from(self, batch: WeightedBatch) -> None:
        """Keep this process's rows of `batch`, for TRL to take in place of generating."""
        rows = self.own_rows(len(batch.samples))
        own = slice(rows.start, rows.stop)
        self._batch = WeightedBatch(batch.samples[own], batch.rewards[own], batch.texts[own])

    @contextmanager
    def gathered_weights(self) -> Iterator[None]:
        """Give this process the whole weights for a while, if they are sharded."""
        with ExitStack() as stack:
            if is_sharded(self.args):
                model = self.model_wrapped
                stack.enter_context(unwrap_model_for_generation(model, self.accelerator))
                stack.enter_context(self._dist.summon_full_params(model, recurse=False))
            yield

    def train(self, resume_from_checkpoint: str | None = None) -> object:
        """Train from the adapter as it is now, however long ago this trainer was made."""
        for name, weight in self.model.named_parameters():
            if ".ref." in name:  # TRL copied the adapter as the reference for its KL term.
                weight.data.copy_(self.model.get_parameter(name.replace(".ref.", ".default.")))
        set_seed(self.args.seed, device_specific=True)
        return super().train(resume_from_checkpoint=resume_from_checkpoint)

    def save_checkpoint(self) -> None:
        """Save a checkpoint now, outside the loop's own schedule."""
        self._save_checkpoint(self.model_wrapped, None)
        self.callback_handler.on_save(self.args, self.state, self.control)

    # Handing a batch to TRL

    def _generate_and_score_completions(self, inputs: object) -> Batch:
        """Return TRL's tensors for the batch, with each token's weight as its advantage."""
        prompts = [{"prompt": text} for text in self._batch.texts]
        batch: Batch = super()._generate_and_score_completions(prompts)
        batch["turns"] = self._turns()

        width = batch["completion_ids"].shape[1]
        advantages = []
        for samples in self._batch.samples:
            weights = [sample.weight for sample in samples for _ in sample.reply]
            advantages.append(weights + [0.0] * (width - len(weights)))
        batch["advantages"] = batch["advantages"].new_tensor(advantages)
        return batch

    def env_reward(self, **_: object) -> list[float]:
        """Return the rewards, as TRL's one reward function. Its name is what TRL logs."""
        return self._batch.rewards

    def _as_rollout(self, *_: object) -> dict[str, object]:
        """Return the batch as TRL's `rollout_func` would."""
        stop = self.eos_token_ids[0]
        prompt_ids = []
        completion_ids = []
        env_mask = []
        for turns in self._turns():
            if turns:
                first_prompt, _ = turns[0]
                tokens = [token for _, reply in turns for token in reply]
                prompt_ids.append(list(first_prompt))
                completion_ids.append(tokens)
                env_mask.append([1] * len(tokens))
            else:  # TRL cannot take an empty row, so it gets one masked token.
                prompt_ids.append([stop])
                completion_ids.append([stop])
                env_mask.append([0])
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": completion_ids,
            "env_mask": env_mask,
            "logprobs": self._by_row(self._vllm_logprobs, filler=0.0),
        }

    def _generate(self, prompts: list[object]) -> tuple[object, ...]:
        """Add the tokens that vLLM drew among, which a `rollout_func` cannot hand over."""
        *before, _, fields, images, tool_images = super()._generate(prompts)
        supports = self._by_row(self._vllm_supports, filler=[0])
        return *before, supports, fields, images, tool_images

    def _turns(self) -> list[list[Pair]]:
        """Return each row's prompts and replies."""
        return [[(each.prompt, each.reply) for each in row] for row in self._batch.samples]

    def _by_row(self, by_turn: Mapping[Pair, list[T]], filler: T) -> list[list[T]] | None:
        """Join what vLLM said of each reply's tokens into rows, if it said anything."""
        if not by_turn:
            return None
        rows = []
        for turns in self._turns():
            row = [value for turn in turns for value in by_turn.get(turn, ())]
            rows.append(row or [filler])
        return rows

    def _sampling(self, prompts: list[list[int]], images: object) -> Sampling | None:
        sampling = sampling_of(self.model, self.generation_config)
        if isinstance(sampling, str) or is_sharded(self.args):
            return None
        return sampling

    # Scoring a micro-batch

    def _compute_loss(self, model: nn.Module, inputs: Batch) -> Any:
        # TRL trims a micro-batch's padding from everything but the advantages.
        if inputs["advantages"].ndim == 2:
            width = inputs["completion_ids"].shape[1]
            inputs["advantages"] = inputs["advantages"][:, :width]
        return super()._compute_loss(model, inputs)

    def _scored_tokens(self, batch: Batch) -> Tensor:
        """Leave out the rows that have no weight, where that changes no gradient."""
        scored = super()._scored_tokens(batch)
        every_row_counts = (
            self.beta
            or self._entropy_bonus_enabled
            or self.top_entropy_quantile < 1
            or self.aux_loss_enabled
            or self.use_vllm
        )
        if every_row_counts or not self.args.skip_zero_advantage or "advantages" not in batch:
            return scored
        has_weight: Tensor = batch["advantages"].reshape(len(scored), -1).any(dim=1, keepdim=True)
        return scored & has_weight

    def _pairs(self, batch: Batch) -> list[Pair]:
        is_scored = self._scored_tokens(batch).any(dim=1)
        rows = zip(batch["turns"], is_scored, strict=True)
        return [pair for turns, scored in rows if scored for pair in turns]

    def _get_per_token_logps_and_entropies(
        self,
        model: nn.Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        width: int,
        **options: object,
    ) -> Any:
        """Score the replies with the engine, in place of TRL's forward pass."""
        how = {
            "temperature": self.temperature,
            "entropy_gradient": self._entropy_bonus_enabled,
            "constraints": self._grammars,
        }
        if not self._loss_batch:  # TRL asks about the old or the reference policy, unshuffled.
            turns = self._turns()
            has_turns = attention_mask.new_tensor([[bool(row)] for row in turns])
            whole = {
                "turns": turns,
                "completion_mask": attention_mask[:, -width:] * has_turns,
                "sampling_mask": options.get("sampling_mask"),
            }
            return self._score(self._engine, model, [whole], other_weights=bool(self.beta), **how)

        if self._window:  # It was scored together with an earlier micro-batch.
            logprobs, entropy = self._in_rows(self._loss_batch, self._window.take())
            return logprobs, entropy, None

        if self.aux_loss_enabled or is_sharded(self.args):
            batches = [self._loss_batch]
        else:
            batches = self._with_later_micro_batches(self._loss_batch)
        return self._score(
            self._engine, model, batches, balancing_loss=self.aux_loss_enabled, **how
        )

    # Checkpoints

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        """Add the subclass's state, and the batch if it has not been used up."""
        # Grammars cannot be saved, so a batch that needs them is sampled anew after resuming.
        unused_batch = None if self.needs_new_batch() or self._grammars else self._buffered_inputs
        state = {**self.step_state(), "batches": unused_batch}
        folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        with self.around_saving():
            super()._save_checkpoint(model, trial)
            torch.save(state, folder / _STATE_FILE.format(process=self.accelerator.process_index))

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        """Also load what `_save_checkpoint` added."""
        super()._load_optimizer_and_scheduler(checkpoint)
        file = Path(checkpoint, _STATE_FILE.format(process=self.accelerator.process_index))
        if not file.exists():  # There were fewer processes, and all drew the same cases.
            file = Path(checkpoint, _STATE_FILE.format(process=0))
        state = {}
        if file.exists():
            state = torch.load(file, map_location=self.accelerator.device, weights_only=True)

        step = self.state.global_step
        self.restore_step_state(state, int(step * self._batches_per_step))
        unused_batch = state.get("batches") or ()
        if len(unused_batch) == self.args.steps_per_generation:
            self._buffered_inputs = unused_batch
            self._step = step * self.args.gradient_accumulation_steps

    def create_model_card(self, *args: object, **kwargs: object) -> None:
        """Write none. TRL's would warn at each checkpoint that an offline run has no URL."""

    def _send_telemetry(self) -> None:
        """Send none. TRL would report each run to the hub."""
