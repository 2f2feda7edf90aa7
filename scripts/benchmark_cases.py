"""The trainers that scripts/benchmark.py times. Both of a pair get the same of everything."""

import json
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium
import torch
import trl
from datasets import Dataset
from peft import PeftModel
from transformers import AutoProcessor, PreTrainedTokenizerBase

from benchmark_step import PROMPTS, RANK
from guessgym.data.images import image_of, image_urls
from guessgym.game import Game
from guessgym.loader import game_of, open_game
from guessgym.play import openings, play
from guessgym.task import Example, Messages, Task, text_of
from guessgym.terminal import note
from guessgym.types import Episode
from guessgym_train import GRPOTrainer, TrainConfig, train
from guessgym_train.models import hardware, loading
from guessgym_train.predict.local import load_policy
from guessgym_train.recipe import trainers
from guessgym_train.recipe.policy import make_policy
from guessgym_train.recipe.practice.schedule import Schedule
from guessgym_train.recipe.preparation import prepare
from guessgym_train.runs.folder import RunFolder
from guessgym_train.settings.request import Request


@dataclass(frozen=True)
class Workload:
    """One trainer on one task, with the settings that a case may vary."""

    model: str
    steps: int
    micro_batch: int
    dtype: str
    adapter: str = ""
    env_id: str = "CzechBeer-v0"
    env_args: str = "{}"
    stock: bool = False
    trl_defaults: bool = False  # checkpointing and bf16, whatever the hardware
    group: int = 8
    reply_tokens: int = 12
    never_stops: bool = False
    tuned: bool = True  # the allocator, as `guessgym train` does

    def game(self) -> Game:
        """Open the task."""
        return open_game(self.env_id, json.loads(self.env_args))

    def schedule(self, game: Game) -> Schedule:
        """Return the order of prompts, which is the same for both trainers."""
        return Schedule(game, range(game.size("train")), seed=0, balanced=True)

    def settings(self, folder: str) -> dict[str, Any]:
        """Return the arguments that `GRPOConfig` and our recipe share."""
        return {
            "output_dir": folder,
            "max_steps": self.steps,
            "num_generations": self.group,
            "max_completion_length": self.reply_tokens,
            "per_device_train_batch_size": self.micro_batch,
            "gradient_accumulation_steps": PROMPTS * self.group // self.micro_batch,
            "learning_rate": 1e-6,  # so that the policy, and with it the work, stays the same
            "shuffle_dataset": False,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
            "use_cpu": hardware.checked_device().type == "cpu",
        }

    def recipe(self, folder: str) -> TrainConfig:
        """Set our recipe to TRL's algorithm: all layers, free sampling, AdamW, its advantages."""
        return TrainConfig(
            **self.settings(folder),
            env_id=self.env_id,
            env_args=self.env_args,
            model_name_or_path=self.model,
            dtype=self.dtype,
            init_adapter=self.adapter or None,
            lora_r=RANK,
            lora_layers=0,
            sample_candidates=False,
            objective="advantage",
            scale_rewards="group",
            negative_advantages=True,
            use_muon=False,
            skip_zero_advantage=False,
        )


class _Dice(gymnasium.Env[str, str]):
    """A game that never ends, and of which no two histories are alike."""

    metadata = {"history": "all"}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        observation, _, _, _, info = self.step("")
        return observation, info

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        rolled = f"I rolled {self.np_random.integers(100, 1000)}."
        return rolled, 0.0, False, False, {"legal_replies": ["odd", "even"]}


def seconds_to_play(model: str, episodes: int, turns: int) -> float:
    """Time episodes of so many turns, each of which sees its whole history."""
    game = game_of(_Dice()).with_turns(turns, None)
    player = load_policy(model, game).player(8)
    play(game, game.held_out(1), player)  # This packs the weights.
    started = time.perf_counter()
    play(game, game.held_out(episodes), player)
    return time.perf_counter() - started


def save_adapter(work: Workload, folder: str, warmup_steps: int) -> None:
    """Save an adapter that has had the format warm-up and nothing else."""
    config = work.recipe(folder).changed(
        format_warmup_steps=warmup_steps,
        max_steps=0,
        max_eval_examples=0,
        learning_rate=1e-3,
        word_dropout=0,
    )
    train(config)


def make_trainer(work: Workload, folder: str) -> trl.GRPOTrainer:
    """Return a workload's trainer, ready to train."""
    game = work.game()
    task = game.task
    assert task is not None
    if task.shows_photos and not work.stock:
        return _recipe_trainer(work, game, folder)

    def reward(completions: list[Messages], position: list[int], **_: object) -> list[float]:
        rewards = []
        for chat, row in zip(completions, position, strict=True):
            reply = text_of(chat[-1]["content"])
            rewards.append(task.score(game.example("train", row), reply).reward)
        return rewards

    model = loading.load_model(work.model, getattr(torch, work.dtype))
    settings = work.settings(folder)
    if not work.trl_defaults:
        settings |= {"activation_checkpointing": False, "bf16": model.dtype == torch.bfloat16}
    episodes = openings(game, work.schedule(game).take(PROMPTS * work.steps))
    if task.shows_photos:
        processor = AutoProcessor.from_pretrained(work.model, do_image_splitting=False)
    else:
        processor = loading.load_tokenizer(work.model)
    rollout = None
    if task.moves:
        examples = {text_of(each.messages[-1]["content"]): each.example for each in episodes}
        rollout = partial(_play_every_turn, task, examples)
    trainer_class = trl.GRPOTrainer if work.stock else GRPOTrainer
    trainer = trainer_class(
        PeftModel.from_pretrained(model, work.adapter, is_trainable=True),
        reward,
        trl.GRPOConfig(**settings),
        Dataset.from_list([_dataset_row(task, episode) for episode in episodes]),
        processing_class=processor,
        rollout_func=rollout,
    )
    if work.never_stops:  # The only stop token becomes one that is never sampled.
        trainer.eos_token_ids[:] = [processor.convert_tokens_to_ids("<reponame>") or 0]
    return trainer


def _recipe_trainer(work: Workload, game: Game, folder: str) -> trl.GRPOTrainer:
    """Return the recipe's trainer, which alone keeps photos encoded."""
    plan = prepare(Request.of(work.recipe(folder).changed(shuffle_dataset=True)), game)
    policy = make_policy(plan)
    schedule = Schedule(game, plan.train_rows.practice, plan.settings.seed, balanced=True)
    cases = schedule.take(PROMPTS * work.steps)
    started = time.perf_counter()
    plan.codec.encode_all(game, cases, quiet=True)  # type: ignore[attr-defined]
    note(f"Encoding a photo, once: {(time.perf_counter() - started) / len(cases):.2f} s")
    return trainers.make_trainer("grpo", policy, plan, RunFolder(folder))


def _dataset_row(task: Task, episode: Episode) -> dict[str, object]:
    row: dict[str, object] = {"prompt": episode.messages, "position": episode.case.position}
    if task.shows_photos:  # TRL takes a photo in a column of its own.
        row["prompt"] = [{"role": "user", "content": task.instructions}]
        row["image"] = image_of(image_urls(episode.messages)[0])
    return row


def _play_every_turn(
    task: Task, examples: dict[str, Example], prompts: list[Messages], trainer: trl.GRPOTrainer
) -> dict[str, object]:
    """Play as a plain `rollout_func` would. Each hint is given whatever the reply was."""
    tokenizer = trainer.processing_class
    prompt_ids = tokenizer.apply_chat_template(
        prompts, add_generation_prompt=True, return_dict=False
    )
    states = [examples[text_of(chat[-1]["content"])] for chat in prompts]
    completions: list[list[int]] = [[] for _ in prompts]
    masks: list[list[int]] = [[] for _ in prompts]
    for _ in task.config.part_rewards:
        histories = [start + rest for start, rest in zip(prompt_ids, completions, strict=True)]
        replies = trainer._generate_single_turn(histories, None, {}, 1)[0]
        for row, reply in enumerate(replies):
            hint_ids = []
            follow_up = task.follow_up(states[row], task.moves[0])
            if follow_up:
                states[row], hint = follow_up
                hint_ids = _user_turn(tokenizer, hint)
            completions[row] += reply + hint_ids
            masks[row] += [1] * len(reply) + [0] * len(hint_ids)
    return {
        "prompt_ids": prompt_ids,
        "completion_ids": completions,
        "logprobs": None,
        "env_mask": masks,
    }


def _user_turn(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """Return the tokens from the end of one reply, through a user's message, to the next reply."""
    blank = [{"role": "system", "content": ""}]
    skipped = len(tokenizer.apply_chat_template(blank, return_dict=False)) - 1
    chat = [*blank, {"role": "user", "content": text}]
    tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    return list(tokens[skipped:])
