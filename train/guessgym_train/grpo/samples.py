"""TRL's trainer on samples that someone else has collected and weighted.

A row's completion is the replies of its samples and nothing else. Each is scored after the very
prompt that it was sampled from, so a template may rewrite earlier turns.
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from accelerate.utils import gather_object, set_seed
from datasets import Dataset
from torch import Tensor
from trl import GRPOConfig
from trl.models import unwrap_model_for_generation

from guessgym_train.engine.base import Engine, Pair, ReplySet, Sample, Sampling, Tokens, patched
from guessgym_train.grpo.base import Batch, EngineTrainer, update_budget
from guessgym_train.grpo.obstacles import is_sharded, sampling_of

_STATE = "episodes_{}.pt"  # in a checkpoint, for each process
_OF_GRPO_ALONE = """gradient_accumulation_steps num_iterations beta temperature loss_type use_vllm
mask_truncated_completions top_entropy_quantile entropy_coef use_adaptive_entropy sync_ref_model
off_policy_mask_threshold importance_sampling_level log_completions push_to_hub delta
""".split()  # noqa: SIM905


class Row(NamedTuple):
    samples: list[Sample]
    reward: float = 0.0  # this and `text` are only logged
    text: str = ""


class Source(Protocol):
    def rows(self, trainer: "SampleTrainer") -> list[Row]:
        """A whole batch, the same in every process."""

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any] | None, batches: int) -> None:
        """Run folders of version 1 kept no state, so only the batches drawn are known."""


class SampleTrainer(EngineTrainer):
    def __init__(
        self,
        engine: Engine,
        tokenizer: Any,
        stop_tokens: Sequence[int],
        source: Source,
        args: Any,
        changes: Mapping[str, Any],
    ) -> None:
        """`changes` go over a copy of `args`; making new ones would reset the launcher's state."""
        trackers = [
            name for name in args.report_to or () if name != "wandb"
        ]  # that is logged by us
        vars(args := copy.copy(args)).update(
            {"report_to": trackers, "model_init_kwargs": None, "reward_weights": None, **changes}
        )
        self._engine, self.source = engine, source
        self.saving: Callable[[], AbstractContextManager[None]] = nullcontext
        self._skips_zero_weights = args.skip_zero_advantage
        self._batches_a_step = args.gradient_accumulation_steps / (
            args.steps_per_generation * args.num_iterations
        )
        # The source chooses the prompts, so TRL's dataset only counts them.
        prompts = args.generation_batch_size // args.num_generations
        count = prompts * math.ceil(args.max_steps * self._batches_a_step)
        places = Dataset.from_dict({"prompt": [""] * count})
        super().__init__(engine.model, self.env_reward, args, places, processing_class=tokenizer)
        self.rollout_func, self.scale_rewards = self._as_rollout, "none"
        self.eos_token_ids[:] = stop_tokens  # TRL's generation settings hold this list too

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """It begins from the adapter as it is now, however long ago this trainer was made."""
        for name, weight in self.model.named_parameters():
            if ".ref." in name:
                weight.data.copy_(self.model.get_parameter(name.replace(".ref.", ".default.")))
        set_seed(self.args.seed, device_specific=True)
        return super().train(*args, **kwargs)

    def env_reward(self, **_: Any) -> list[float]:
        return [row.reward for row in self._rows]

    def sample(
        self, prompts: list[Tokens], sampling: Sampling, allowed: Sequence[ReplySet]
    ) -> list[Tokens]:
        """Free replies follow TRL's generation settings, and may come from vLLM."""
        if allowed or not sampling.temperature:
            with self.gathered_weights():
                return self._engine.sample(prompts, sampling, allowed)
        ids, *extras = self._generate_single_turn(list(map(list, prompts)), None, {}, 1)
        replies = list(map(tuple, ids))
        for known, values in zip((self._vllm_logprobs, self._vllm_supports), extras, strict=True):
            known.update(zip(zip(prompts, replies, strict=True), values or (), strict=False))
        return replies

    @contextmanager
    def gathered_weights(self) -> Iterator[None]:
        with ExitStack() as stack:
            if is_sharded(self.args):
                stack.enter_context(
                    unwrap_model_for_generation(self.model_wrapped, self.accelerator)
                )
                stack.enter_context(
                    self._dist.summon_full_params(self.model_wrapped, recurse=False)
                )
            yield

    def save_checkpoint(self) -> None:
        self._save_checkpoint(self.model_wrapped, None)
        self.callback_handler.on_save(self.args, self.state, self.control)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        if self.args.push_to_hub:  # else each checkpoint warns that an offline run has no URL
            super().create_model_card(*args, **kwargs)

    def _send_telemetry(self) -> None:
        """TRL would report each run to the hub."""

    def _sampling(self, prompts: list[list[int]], images: Any) -> Sampling | None:
        sampling = sampling_of(self.model, self.generation_config)
        return None if isinstance(sampling, str) or is_sharded(self.args) else sampling

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Batch:
        self._vllm_logprobs, self._vllm_supports = dict[Pair, Any](), dict[Pair, Any]()
        self._engine.reset(update_budget(self.model, self._engine.token_budget))
        with self.accelerator.autocast():
            rows = self.source.rows(self)
        self._rows = rows[self.accelerator.process_index * len(inputs) :][: len(inputs)]
        batch: Batch = super()._generate_and_score_completions(
            [{"prompt": row.text} for row in self._rows]
        )
        batch["turns"], width = self._turns(), batch["completion_ids"].shape[1]
        weights = [[s.weight for s in row.samples for _ in s.reply] for row in self._rows]
        batch["advantages"] = batch["advantages"].new_tensor(
            [own + [0.0] * (width - len(own)) for own in weights]
        )
        return batch

    def _turns(self) -> list[list[Pair]]:
        return [[(prompt, reply) for prompt, reply, _ in row.samples] for row in self._rows]

    def _by_token(self, known: dict[Pair, Any], filler: Any) -> list[list[Any]] | None:
        rows = [[each for turn in turns for each in known.get(turn, ())] for turns in self._turns()]
        return [row or [filler] for row in rows] if known else None

    def _as_rollout(self, *_: Any) -> dict[str, Any]:
        """A row with no samples gets one masked token, as TRL cannot do with none."""
        rows, stop = self._turns(), self.eos_token_ids[0]
        replies = [[token for _, reply in turns for token in reply] for turns in rows]
        return {
            "prompt_ids": [list(turns[0][0]) if turns else [stop] for turns in rows],
            "completion_ids": [tokens or [stop] for tokens in replies],
            "env_mask": [[1] * len(tokens) or [0] for tokens in replies],
            "logprobs": self._by_token(self._vllm_logprobs, 0.0),
        }

    def _generate(self, prompts: list[Any]) -> Any:
        *before, _, fields, images, tool_images = super()._generate(prompts)
        supports = self._by_token(self._vllm_supports, [0])  # a rollout cannot hand them over
        return *before, supports, fields, images, tool_images

    def _compute_loss(self, model: Any, inputs: Batch) -> Any:
        if inputs["advantages"].ndim == 2:  # TRL trims a micro-batch's padding from all else
            inputs["advantages"] = inputs["advantages"][:, : inputs["completion_ids"].shape[1]]
        return super()._compute_loss(model, inputs)

    def _scored_tokens(self, batch: Batch) -> Tensor:
        scored = super()._scored_tokens(batch)
        every_row_counts = self.beta or self._entropy_bonus_enabled or self.top_entropy_quantile < 1
        if every_row_counts or self.aux_loss_enabled or self.use_vllm or "advantages" not in batch:
            return scored
        weighted = batch["advantages"].reshape(len(scored), -1).any(dim=1, keepdim=True)
        return scored & weighted if self._skips_zero_weights else scored

    def _pairs(self, batch: Batch) -> list[Pair]:
        rows = zip(batch["turns"], self._scored_tokens(batch).any(dim=1), strict=True)
        return [pair for turns, scored in rows if scored for pair in turns]

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, width: int, **options: Any
    ) -> Any:
        how = {"temperature": self.temperature, "entropy_gradient": self._entropy_bonus_enabled}
        if not (batch := self._loss_batch):  # the old or the reference policy, before shuffling
            filled = attention_mask.new_tensor([[bool(turns)] for turns in self._turns()])
            batch = {"turns": self._turns(), "completion_mask": attention_mask[:, -width:] * filled}
            batch["sampling_mask"] = options.get("sampling_mask")
            return self._score(self._engine, model, [batch], other_weights=bool(self.beta), **how)
        if self._window:
            return *self._in_rows(batch, self._window.take()), None
        alone = self.aux_loss_enabled or is_sharded(self.args)
        batches = [batch] if alone else self._with_later_micro_batches(batch)
        return self._score(
            self._engine, model, batches, balancing_loss=self.aux_loss_enabled, **how
        )

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        unused = self._step % (self.args.steps_per_generation * self.num_iterations)
        state = {**self.source.state(), "batches": self._buffered_inputs if unused else None}
        folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        with self.saving():
            super()._save_checkpoint(model, trial)
            torch.save(state, folder / _STATE.format(self.accelerator.process_index))

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        file = Path(checkpoint, _STATE.format(self.accelerator.process_index))
        if not file.exists():  # there were fewer processes, and all had the same source
            file = Path(checkpoint, _STATE.format(0))
        step = self.state.global_step
        state = torch.load(file, map_location=self.accelerator.device) if file.exists() else None
        self.source.restore(state, int(step * self._batches_a_step))
        if state and len(state["batches"] or ()) == self.args.steps_per_generation:
            self._buffered_inputs = state["batches"]
            self._step = step * self.args.gradient_accumulation_steps


class ImitationTrainer(SampleTrainer):
    """The mean log-likelihood of the samples, with none of GRPO's other terms."""

    def __init__(self, engine: Engine, *arguments: Any) -> None:
        *others, args, changes = arguments
        plain = {name: getattr(GRPOConfig, name) for name in _OF_GRPO_ALONE}
        plain |= dict.fromkeys(("per_device_train_batch_size", "num_generations"), 2)
        plain |= {"steps_per_generation": 1, "generation_batch_size": 2 * args.world_size}
        plain |= {"report_to": []}
        # TRL refuses an adapter on the head for the sake of its own scoring, which is not used.
        with patched(engine.model, get_output_embeddings=lambda: None):
            super().__init__(engine, *others, args, plain | changes)  # type: ignore[call-arg]

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """A stage is short, so no step is spent at a rate of 0."""
        self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer or self.optimizer,
            lambda step: min((step + 1) / 2, 1, 2 * (1 - step / num_training_steps)),
        )
        return self.lr_scheduler

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Batch:
        batch = super()._generate_and_score_completions(inputs)
        batch["num_items_in_batch"].fill_(sum(gather_object([sum(map(len, batch["turns"]))])))
        return batch
