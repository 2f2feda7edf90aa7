"""The drop-in trainer, with a game's episodes as its rows and our objectives as its advantages.

A row's completion is all the replies of its episode and nothing else. Each reply is scored after
the very prompt that it was sampled from, so a template may rewrite earlier turns.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from torch import Tensor
from trl.models import unwrap_model_for_generation
from trl.trainer.utils import pad

from guessgym.game import Game
from guessgym.rollouts import Rollout
from guessgym_train.config import TrainConfig
from guessgym_train.grpo.trainer import Batch, GRPOTrainer
from guessgym_train.grpo.tree.logprobs import Pair
from guessgym_train.grpo.tree.trie import Tokens
from guessgym_train.models.policy import Policy
from guessgym_train.recipe import objectives
from guessgym_train.recipe.collector import Collector, CollectorSettings, Row
from guessgym_train.recipe.muon import Muon
from guessgym_train.recipe.processes import together
from guessgym_train.recipe.schedule import Schedule
from guessgym_train.runs.folder import saving

_FREE_PLAY_EVERY = 5  # steps
_STATE = "episodes_{}.pt"  # in a checkpoint, for each process


class EpisodeTrainer(GRPOTrainer):
    """`rollouts` is the latest batch as the policy played it, before any exploration.

    While it samples among candidates, `free_rollouts` holds greedy, unrestricted play at times.
    """

    _shares_cores = False  # the pipeline sees to that, for all stages

    def __init__(self, policy: Policy, game: Game, schedule: Schedule, config: TrainConfig) -> None:
        self.policy, self.game, self.schedule = policy, game, schedule
        self.rollouts: list[Rollout] = []
        self.free_rollouts: list[Rollout] = []
        self.learning_share = 1.0  # of groups that give a gradient
        self._schedule_at_failure: dict[str, Any] | None = None
        self._token_budget = config.tree_token_budget
        self._skips_zero_advantage = config.skip_zero_advantage
        self._collector = Collector(policy, game, config.part(CollectorSettings))
        generations = math.ceil(config.max_steps / config.steps_between_generations)
        # The schedule chooses the prompts, so TRL's dataset only counts them.
        places = Dataset.from_dict({"prompt": [""] * config.prompts_per_generation * generations})
        tokenizer = policy.codec.tokenizer
        super().__init__(policy.model, self.env_reward, config, places, processing_class=tokenizer)
        self.rollout_func = self._as_rollout
        self.eos_token_ids[:] = sorted(policy.stop_tokens)  # TRL's generation settings hold it too
        if config.use_muon:
            settings = {"lr": config.learning_rate, "momentum": config.adam_beta1}
            self.optimizer_cls_and_kwargs = (Muon, settings)
        if config.scale_rewards == "success":
            self.scale_rewards = "none"

    def env_reward(self, **_: Any) -> list[float]:
        return [row.trained.reward for row in self._rows]

    def take_present_adapter_as_reference(self) -> None:
        for name, weight in self.model.named_parameters():
            if ".ref." in name:
                weight.data.copy_(self.model.get_parameter(name.replace(".ref.", ".default.")))

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        if self.args.push_to_hub:  # else each checkpoint warns that an offline run has no URL
            super().create_model_card(*args, **kwargs)

    def _send_telemetry(self) -> None:
        """TRL would report each run to the hub."""

    def _choose_path(self) -> str | None:
        return self.policy.tree_obstacle

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Batch:
        size, first = self.num_generations, self.accelerator.process_index * len(inputs)
        before = self.schedule.state(), torch.get_rng_state()
        try:
            with self.accelerator.autocast():
                self._rows, free = together(lambda: self._collect(first, len(inputs)))
        except Exception:  # so that a checkpoint taken now stands before this step
            self._schedule_at_failure = before[0]
            torch.set_rng_state(before[1])
            raise
        rows: list[Row] = gather_object(self._rows)
        self.rollouts, self.free_rollouts = [row.own for row in rows], gather_object(free)
        self.schedule.observe([self.rollouts[n : n + size] for n in range(0, len(rows), size)])
        shown = [{"prompt": row.trained.text} for row in self._rows]
        batch: Batch = super()._generate_and_score_completions(shown)
        batch["turns"] = [row.turns for row in self._rows]
        batch["advantages"] = self._advantages(rows, batch["advantages"], first)
        return batch

    def _collect(self, first: int, count: int) -> tuple[list[Row], list[Rollout]]:
        size, collector, memory = self.num_generations, self._collector, self._memory()
        drawn = self.schedule.take(self.args.prompts_per_generation)
        cases = [drawn[row // size] for row in range(first, first + count)]
        self._vllm_logprobs: dict[Pair, list[float]] = {}
        due = collector.sampling.restricted and (self.state.global_step + 1) % _FREE_PLAY_EVERY == 0
        rows = collector.collect(cases, first, self._sample, memory)
        return rows, collector.play_freely(cases[::size], memory) if due else []

    def _sample(self, prompts: list[Tokens]) -> list[Tokens]:
        sampling = self._collector.sampling
        if self.policy.on_tree:
            return self.policy.generate(prompts, sampling, self._memory())
        if sampling.restricted:
            with self.gathered_weights():
                return self.policy.generate(prompts, sampling)
        ids, logprobs, _ = self._generate_single_turn(list(map(list, prompts)), None, {}, 1)
        replies = list(map(tuple, ids))
        self._vllm_logprobs |= zip(zip(prompts, replies, strict=True), logprobs or (), strict=False)
        return replies

    def _as_rollout(self, *_: Any) -> dict[str, Any]:
        episodes, known = [row.turns for row in self._rows], self._vllm_logprobs
        return {
            "prompt_ids": [list(turns[0][0]) for turns in episodes],
            "completion_ids": [[t for _, reply in turns for t in reply] for turns in episodes],
            "logprobs": [[p for t in turns for p in known[t]] for turns in episodes]
            if known
            else None,
        }

    def _advantages(self, rows: list[Row], trls_own: Tensor, first: int) -> Tensor:
        size, metric, mine = self.num_generations, self.game.success_metric, len(trls_own)
        values = [[r.trained.reward, r.trained.metrics[metric], r.logprob] for r in rows]
        rewards, success, logprobs = trls_own.new_tensor(values).T.unflatten(1, (-1, size))
        if self.args.objective == "likelihood":
            seen: dict[Any, int] = {}
            new = [seen.setdefault((n // size, *r.turns), n) == n for n, r in enumerate(rows)]
            distinct = torch.tensor(new, device=rewards.device).view_as(rewards)
            counted = objectives.right_episodes(rewards, success) & distinct
            span = self.args.annealing * self.args.max_steps
            sharpness = min(self.state.global_step / span, 1) if span else 1
            weights = objectives.likelihood_weights(rewards, counted, sharpness * logprobs)
            advantages = weights.flatten()[first : first + mine]
        else:
            by_success = self.args.scale_rewards == "success"
            weights = objectives.advantage_scale(rewards, success, by_success)
            advantages = trls_own * weights.flatten()[first : first + mine]
            advantages = advantages if self.args.negative_advantages else advantages.clamp(min=0)
        self.learning_share = weights.any(dim=1).float().mean().item()
        return advantages

    def _episodes(self, batch: Batch | None) -> list[list[Pair]]:
        """Before the batch is shuffled, its rows are the latest ones."""
        return (batch or {}).get("turns") or [row.turns for row in self._rows]

    def _pairs(self, batch: Batch) -> list[Pair]:
        rows = zip(self._episodes(batch), self._scored_tokens(batch).any(dim=1), strict=True)
        return [pair for turns, scored in rows if scored for pair in turns]

    def _get_per_token_logps_and_entropies(  # type: ignore[override]
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, width: int, **options: Any
    ) -> Any:
        score = super()._get_per_token_logps_and_entropies
        if self.policy.on_tree:
            return score(model, input_ids, attention_mask, width, **options)
        episodes = self._episodes(self._loss_batch)  # TRL's path gets a row for each turn
        prompts, replies = zip(*(pair for turns in episodes for pair in turns), strict=True)
        before = pad(list(map(torch.tensor, prompts)), -1, "left")
        ids = torch.cat([before, pad(list(map(torch.tensor, replies)), -1)], 1).to(input_ids.device)
        given = ids[:, before.shape[1] :] >= 0
        padded = ids.masked_fill(ids < 0, self.policy.codec.tokenizer.pad_token_id)
        *scores, balancing_loss = score(model, padded, (ids >= 0).long(), given.shape[1], **options)
        lengths = input_ids.new_tensor([sum(len(r) for _, r in turns) for turns in episodes])
        own = torch.arange(width, device=lengths.device) < lengths[:, None]
        rows = [
            s if s is None else s.new_zeros(own.shape).masked_scatter(own, s[given]) for s in scores
        ]
        return *rows, balancing_loss

    @contextmanager
    def gathered_weights(self) -> Iterator[None]:
        """For generating off the tree, where the weights may be sharded."""
        with (
            unwrap_model_for_generation(self.model_wrapped, self.accelerator),
            self._dist.summon_full_params(self.model_wrapped, recurse=False),
        ):
            yield

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        with saving(self.args.output_dir):
            super()._save_checkpoint(model, trial)
            life = self.args.steps_per_generation * self.num_iterations
            unused = self._step % life  # replies that are sampled and still to be trained on
            state = {
                "schedule": self._schedule_at_failure or self.schedule.state(),
                "batches": self._buffered_inputs if unused else None,
                "rollouts": [asdict(rollout) for rollout in self.rollouts] if unused else [],
            }
            folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
            torch.save(state, folder / _STATE.format(self.accelerator.process_index))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None:
            return
        step = int(Path(checkpoint).name.rpartition("-")[2])
        if (file := Path(checkpoint, _STATE.format(self.accelerator.process_index))).exists():
            state = torch.load(file, map_location=self.accelerator.device)
            self.schedule.restore(**state["schedule"])
            self.rollouts = [Rollout(**record) for record in state["rollouts"]]
            self._buffered_inputs = state["batches"]
            self._step = step * self.args.gradient_accumulation_steps
        else:  # a run folder of version 1
            generations = int(step // self.args.steps_between_generations)
            self.schedule.restore(generations * self.args.prompts_per_generation, {})
