"""A run's trainer on its own, for tests that look inside a step."""

from dataclasses import replace

import torch

from guessgym.loader import game_of
from guessgym_train.recipe import preparation, stages
from guessgym_train.recipe.schedule import ScheduleSettings
from guessgym_train.recipe.settings import resolve
from guessgym_train.runs.folder import RunFolder


def episode_trainer(config, env, positions):
    """It takes the train cases at `positions` in order."""
    game = game_of(env)
    settings, codec = resolve(config, game)
    order = ScheduleSettings(0, shuffle_dataset=False)
    settings = replace(settings, practice=positions, schedule=order)
    policy = preparation.make_policy(settings.model, game, codec)
    source = stages.source_of("grpo", policy, game, settings)
    trainer = stages.trainer_of("grpo", policy, source, settings, RunFolder(config.output_dir))
    trainer.policy, trainer.current_gradient_accumulation_steps = policy, 1
    return trainer


def next_batch(trainer):
    return trainer._generate_and_score_completions([{}] * trainer.args.generation_batch_size)


def gradient(trainer, loss):
    trainer.model.zero_grad()
    loss.backward()
    weights = [weight for weight in trainer.model.parameters() if weight.requires_grad]
    return torch.cat([weight.grad.flatten() for weight in weights])
