"""TRL's `GRPOTrainer`, with rewards from a Gymnasium env and its passes on a prefix tree."""

from collections.abc import Sequence
from typing import Any

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from torch import Tensor
from trl import GRPOTrainer

from guessgym.rollouts import Env, Rollout, messages_at, play, task_of
from guessgym_train.config import TrainConfig
from guessgym_train.muon import Muon
from guessgym_train.policy import Policy
from guessgym_train.tree.logprobs import reply_logprobs
from guessgym_train.tree.sampler import Sampling


def tree_obstacle(config: TrainConfig) -> str | None:
    """The setting that needs TRL's own path, if there is one."""
    obstacles = {
        "vLLM generates the replies": config.use_vllm,
        "the weights are sharded": is_sharded(config),
        "continuous batching is on": config.use_transformers_continuous_batching,
        "--repetition_penalty is set": config.repetition_penalty != 1,
        "--generation_kwargs is set": config.generation_kwargs,
        "--torch_compile is on": config.torch_compile,
        "--cast_lm_head_to_fp32 is on": config.cast_lm_head_to_fp32,
        "dropout is on": not config.disable_dropout or config.neftune_noise_alpha,
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def is_sharded(config: TrainConfig) -> bool:
    engine = str(config.distributed_state.distributed_type).rpartition(".")[2]
    return bool(config.fsdp or config.deepspeed_plugin or engine in ("FSDP", "DEEPSPEED"))


class GuessTrainer(GRPOTrainer):
    """Practises the train examples of `schedule` in order. `rollouts` is the latest batch."""

    def __init__(
        self, policy: Policy, env: Env, schedule: Sequence[int], config: TrainConfig, **options: Any
    ) -> None:
        self.policy, self.env, self.task = policy, env, task_of(env)
        self.rollouts: list[Rollout] = []
        self.had_advantage = True
        self._needed_rows: Tensor | None = None
        chats = {index: messages_at(env, "train", index) for index in set(schedule)}
        config.shuffle_dataset = False
        super().__init__(
            model=policy.model,
            reward_funcs=self.env_reward,
            args=config,
            train_dataset=Dataset.from_list([{"prompt": chats[i], "index": i} for i in schedule]),
            processing_class=policy.codec.tokenizer,
            **options,
        )
        if config.use_muon:
            settings = {"lr": config.learning_rate, "momentum": config.adam_beta1}
            self.optimizer_cls_and_kwargs = (Muon, settings)
        if config.scale_rewards == "success":
            self.scale_rewards = "none"
        among_candidates = config.sample_candidates and len(self.task.candidates) > 1
        self.sampling = Sampling(
            self.max_completion_length,
            self.temperature,
            self.top_k,
            self.top_p,
            self.min_p,
            restricted=among_candidates and policy.on_tree,
        )
        negative = config.negative_advantages
        self._negative_advantages = not among_candidates if negative is None else negative

    def env_reward(
        self, completion_ids: list[list[int]], index: list[int], **_: Any
    ) -> list[float]:
        texts = {ids: self.policy.codec.text(ids) for ids in set(map(tuple, completion_ids))}
        played = [
            play(self.env, "train", position, texts[tuple(ids)])
            for position, ids in zip(index, completion_ids, strict=True)
        ]
        self.rollouts = gather_object(played)  # a group can span processes
        return [rollout.reward for rollout in played]

    def _send_telemetry(self) -> None:
        """TRL would report each run to the hub."""

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        batch: dict[str, Any] = super()._generate_and_score_completions(inputs)
        advantages = batch["advantages"]
        scores = [[r.reward, r.metrics[self.task.success_metric]] for r in self.rollouts]
        rewards, success = advantages.new_tensor(scores).T.unflatten(1, (-1, self.num_generations))
        varied = rewards.amax(dim=1) > rewards.amin(dim=1)
        self.had_advantage = bool(varied.any())
        scale = varied.float()  # exactly 0 for a group of equals, whatever the rounding
        if self.args.scale_rewards == "success":
            # Unlike the standard deviation, this does not cancel a level's multiplier.
            rate = success.mean(dim=1)
            scale /= torch.where(rate > 0, rate.clamp(min=1 / self.num_generations), 1)
        first = self.accelerator.process_index * len(advantages)
        advantages *= scale.repeat_interleave(self.num_generations)[first : first + len(advantages)]
        if not self._negative_advantages:
            advantages.clamp_(min=0)
        return batch

    def _tokenize_prompts(self, prompts: list[Any]) -> Any:
        return [list(self.policy.codec.prompt(messages)) for messages in prompts], None, {}

    def _generate_single_turn(self, prompt_ids: list[list[int]], *args: Any, **kwargs: Any) -> Any:
        if not self.policy.on_tree:
            return super()._generate_single_turn(prompt_ids, *args, **kwargs)
        replies = self.policy.generate([tuple(ids) for ids in prompt_ids], self.sampling)
        return [list(reply) for reply in replies], None, None

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        every_row_counts = self.beta or self._entropy_bonus_enabled or self.top_entropy_quantile < 1
        if self.policy.on_tree and self.args.skip_zero_advantage and not every_row_counts:
            self._needed_rows = inputs["advantages"] != 0
            if (old := inputs.get("old_per_token_logps")) is not None:
                inputs = {**inputs, "old_per_token_logps": old * self._needed_rows[:, None]}
        try:
            return super()._compute_loss(model, inputs)
        finally:
            self._needed_rows = None

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        **kwargs: Any,
    ) -> Any:
        if not self.policy.on_tree or self.aux_loss_enabled:
            return super()._get_per_token_logps_and_entropies(
                model, input_ids, attention_mask, logits_to_keep, **kwargs
            )
        mask = attention_mask.bool()
        if self._needed_rows is not None:
            mask = mask & self._needed_rows[:, None]
        cut = input_ids.shape[1] - logits_to_keep
        pairs = [
            (tuple(ids[:cut][kept[:cut]].tolist()), tuple(ids[cut:][kept[cut:]].tolist()))
            for ids, kept in zip(input_ids.cpu().numpy(), mask.cpu().numpy(), strict=True)
        ]
        with self.accelerator.autocast():
            logprobs, entropies = reply_logprobs(
                model,
                pairs,
                logits_to_keep,
                self.policy.token_budget,
                self.temperature,
                entropy_gradient=self._entropy_bonus_enabled,
            )
        if self._needed_rows is not None:  # keeps the logged entropy a mean over computed rows
            entropies = entropies.where(mask[:, cut:], entropies[mask[:, cut:]].mean().nan_to_num())
        return logprobs, entropies, None
