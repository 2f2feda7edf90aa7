"""The stages before GRPO, which imitate given replies: the format warm-up and supervised steps."""

import random
from collections.abc import Callable, Iterator
from itertools import islice

import torch

from guessgym.rollouts import Env, messages_at, task_of
from guessgym.terminal import progress_bar
from guessgym_train.config import TrainConfig
from guessgym_train.muon import Muon
from guessgym_train.policy import Policy
from guessgym_train.tree.logprobs import Pair

_WARMUP_REPLIES = range(8, 33)  # a step, at least and about at most


def warm_up_format(policy: Policy, env: Env, order: Iterator[int], config: TrainConfig) -> None:
    """Teach every well-formed answer equally, whatever the prompt's label."""
    task, rng = task_of(env), random.Random(config.seed)

    def batch() -> list[Pair]:
        pairs: list[Pair] = []
        while len(pairs) < _WARMUP_REPLIES.start:
            index = next(order)
            prompt = policy.codec.prompt(messages_at(env, "train", index))
            answers = task.blind_answers(task.examples("train")[index], rng)
            for answer in rng.sample(answers, min(len(answers), _WARMUP_REPLIES[-1])):
                pairs.append((prompt, policy.codec.reply(task.reply(answer))))
        return pairs

    _imitate(policy, batch, config.format_warmup_steps, config, "Format warm-up")


def supervise(policy: Policy, env: Env, order: Iterator[int], config: TrainConfig) -> None:
    task, codec = task_of(env), policy.codec
    examples = task.examples("train")

    def batch() -> list[Pair]:
        return [
            (codec.prompt(messages_at(env, "train", i)), codec.reply(task.gold_reply(examples[i])))
            for i in islice(order, config.generation_batch_size // config.num_generations)
        ]

    _imitate(policy, batch, config.supervised_steps, config, "Supervised")


def _imitate(
    policy: Policy, batch: Callable[[], list[Pair]], steps: int, config: TrainConfig, title: str
) -> None:
    weights = [weight for weight in policy.model.parameters() if weight.requires_grad]
    kind = Muon if config.use_muon else torch.optim.AdamW
    optimizer = kind(weights, lr=config.learning_rate, weight_decay=config.weight_decay)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 2, 1, 2 * (1 - step / steps))
    )
    with progress_bar(disable=config.process_index > 0) as progress:
        for _ in progress.track(range(steps), description=title):
            pairs = batch()
            # Off the tree each reply holds a whole prompt's activations, so they go one by one.
            for part in [pairs] if policy.on_tree else [[pair] for pair in pairs]:
                (-policy.reply_logprob(part).sum() / len(pairs)).backward()
            torch.nn.utils.clip_grad_norm_(weights, config.max_grad_norm or torch.inf)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
