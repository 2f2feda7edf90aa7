"""A run's trainer on its own, for tests that look inside a step."""

from dataclasses import replace

import torch

from guessgym_train.recipe.policy import make_policy
from guessgym_train.recipe.preparation import open_requested_game, prepare
from guessgym_train.recipe.trainers import make_trainer
from guessgym_train.runs.folder import RunFolder
from guessgym_train.settings.request import Request


def plan_of(config, env=None):
    request = Request.of(config)
    return prepare(request, open_requested_game(request, env))


def episode_trainer(config, env, positions):
    """It takes the train cases at `positions` in order."""
    plan = plan_of(config.changed(shuffle_dataset=False, word_dropout=0), env)
    plan = replace(plan, train_rows=replace(plan.train_rows, practice=positions))
    policy = make_policy(plan)
    trainer = make_trainer("grpo", policy, plan, RunFolder(config.output_dir))
    trainer.policy, trainer.current_gradient_accumulation_steps = policy, 1
    return trainer


def next_batch(trainer):
    trainer.collect_batch()
    return trainer._generate_and_score_completions(None)


def gradient(trainer, loss):
    trainer.model.zero_grad()
    loss.backward()
    weights = [weight for weight in trainer.model.parameters() if weight.requires_grad]
    return torch.cat([weight.grad.flatten() for weight in weights])
