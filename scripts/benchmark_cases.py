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
from transformers import AutoProcessor

from guessgym.data.images import image_of, image_urls
from guessgym.episode import openings, play
from guessgym.game import Game
from guessgym.loader import game_of, open_game
from guessgym.task import text_of
from guessgym.terminal import note
from guessgym_train import GRPOTrainer, TrainConfig, train
from guessgym_train.models import hardware, loading
from guessgym_train.predict.local import load_policy
from guessgym_train.recipe import trainers
from guessgym_train.recipe.policy import make_policy
from guessgym_train.recipe.practice.schedule import Schedule
from guessgym_train.recipe.preparation import prepare
from guessgym_train.runs.folder import RunFolder
from guessgym_train.settings.request import Request

PROMPTS, RANK = 4, 16


@dataclass(frozen=True)
class Workload:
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
        return open_game(self.env_id, json.loads(self.env_args))

    def schedule(self, game: Game) -> Schedule:
        return Schedule(game, range(game.size("train")), seed=0, balanced=True)

    def settings(self, folder: str) -> dict[str, Any]:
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
        """Our recipe set to TRL's algorithm: all layers, free sampling, AdamW, its advantages."""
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
    """It never ends, and no two of its histories are alike."""

    metadata = {"history": "all"}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        return self.step("")[::4]

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        rolled = f"I rolled {self.np_random.integers(100, 1000)}."
        return rolled, 0.0, False, False, {"legal_replies": ["odd", "even"]}


def seconds_to_play(model: str, episodes: int, turns: int) -> float:
    game = game_of(_Dice()).with_turns(turns, None)
    player = load_policy(model, game).player(8)
    play(game, game.held_out(1), player)  # this packs the weights
    started = time.perf_counter()
    play(game, game.held_out(episodes), player)
    return time.perf_counter() - started


def save_adapter(work: Workload, folder: str, warmup_steps: int) -> str:
    steps = {"format_warmup_steps": warmup_steps, "max_steps": 0, "max_eval_examples": 0}
    train(work.recipe(folder).changed(**steps, learning_rate=1e-3, word_dropout=0))
    return folder


def make_trainer(work: Workload, folder: str) -> Any:
    game = work.game()
    task: Any = game.task
    if task.shows_photos and not work.stock:  # only the recipe keeps photos encoded
        plan = prepare(Request.of(work.recipe(folder).changed(shuffle_dataset=True)), game)
        policy = make_policy(plan)
        cases = Schedule(game, plan.train_rows.practice, plan.settings.seed, balanced=True).take(
            PROMPTS * work.steps
        )
        started = time.perf_counter()
        plan.codec.encode_all(game, cases, quiet=True)  # type: ignore[attr-defined]
        note(f"Encoding a photo, once: {(time.perf_counter() - started) / len(cases):.2f} s")
        return trainers.make_trainer("grpo", policy, plan, RunFolder(folder))

    def reward(completions: list[Any], position: list[int], **_: Any) -> list[float]:
        examples = (game.example("train", place) for place in position)
        replies = (text_of(chat[-1]["content"]) for chat in completions)
        return [task.score(*pair).reward for pair in zip(examples, replies, strict=True)]

    model = loading.load_model(work.model, getattr(torch, work.dtype))
    fastest = {"activation_checkpointing": False, "bf16": model.dtype == torch.bfloat16}
    config = trl.GRPOConfig(**work.settings(folder), **({} if work.trl_defaults else fastest))
    begun = openings(game, work.schedule(game).take(PROMPTS * work.steps))
    rows = [{"prompt": e.messages, "position": e.case.position} for e in begun]
    processor = loading.load_tokenizer(work.model)
    if task.shows_photos:
        processor = AutoProcessor.from_pretrained(work.model, do_image_splitting=False)
        asked = [{"role": "user", "content": task.instructions}]
        for row, episode in zip(rows, begun, strict=True):
            row |= {"image": image_of(image_urls(episode.messages)[0]), "prompt": asked}
    examples = {episode.messages[-1]["content"]: episode.example for episode in begun if task.moves}
    trainer = (trl.GRPOTrainer if work.stock else GRPOTrainer)(
        PeftModel.from_pretrained(model, work.adapter, is_trainable=True),
        reward,
        config,
        Dataset.from_list(rows),
        processing_class=processor,
        rollout_func=partial(_every_turn, task, examples) if task.moves else None,
    )
    if work.never_stops:
        trainer.eos_token_ids[:] = [processor.convert_tokens_to_ids("<reponame>") or 0]
    return trainer


def _every_turn(task: Any, examples: dict[str, Any], prompts: list[Any], trainer: Any) -> Any:
    """A plain `rollout_func`. Each hint is given whatever the reply, so all episodes are long."""
    tokenizer = trainer.processing_class
    render = partial(tokenizer.apply_chat_template, add_generation_prompt=True, return_dict=False)
    first, states = render(prompts), [examples[chat[-1]["content"]] for chat in prompts]
    completions: list[list[int]] = [[] for _ in prompts]
    masks: list[list[int]] = [[] for _ in prompts]
    blank = [{"role": "system", "content": ""}]
    skipped = len(tokenizer.apply_chat_template(blank, return_dict=False))
    for _ in task.config.part_rewards:
        so_far = [
            prompt + completion for prompt, completion in zip(first, completions, strict=True)
        ]
        for row, reply in enumerate(trainer._generate_single_turn(so_far, None, {}, 1)[0]):
            told = []
            if going_on := task.follow_up(states[row], task.moves[0]):
                states[row], hint = going_on
                told = render([*blank, {"role": "user", "content": hint}])[skipped - 1 :]
            completions[row] += reply + told
            masks[row] += [1] * len(reply) + [0] * len(told)
    return {"prompt_ids": first, "completion_ids": completions, "logprobs": None, "env_mask": masks}
