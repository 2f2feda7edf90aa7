"""Our trainer and stock TRL on the same replies. Run by torchrun, it compares in two processes."""

import os
import sys
from pathlib import Path

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForSequenceClassification, TrainerCallback

from guessgym_train import GRPOTrainer
from tiny import tiny_tokenizer

_OPENING = "Name the Czech beer brand from a description of its bottle. " * 6
_WORDS = ["goat", "old bison", "gold crown tall", "red", "small pale goat", "neat", "dark", "worn"]


def uneven(completion_ids, weight, **_):
    """Gives a random model advantages, except in the groups of weight 0."""
    return [float(w * (sum(ids) % 4)) for ids, w in zip(completion_ids, weight, strict=True)]


async def later(completions, **_):
    return [len(str(completion)) / 10 for completion in completions]


def sometimes(completion_ids, **_):
    return [1.0 if ids[0] % 2 else None for ids in completion_ids]


def two_turns(prompts, trainer):
    first_prompts = tiny_tokenizer()(prompts)["input_ids"]
    first = trainer._generate_single_turn(first_prompts, None, {}, 1)[0]
    history = [[*reply, 70, 71, 72] for reply in first]
    second = trainer._generate_single_turn(
        [p + h for p, h in zip(first_prompts, history, strict=True)], None, {}, 1
    )[0]
    masks = [[1] * len(a) + [0] * 3 + [1] * len(b) for a, b in zip(first, second, strict=True)]
    return {
        "prompt_ids": first_prompts,
        "completion_ids": [h + reply for h, reply in zip(history, second, strict=True)],
        "logprobs": [[0.0] * len(mask) for mask in masks],
        "env_mask": masks,
    }


def build(
    kind,
    model,
    folder,
    chat=False,
    lora=True,
    lora_dropout=0.0,
    several_rewards=False,
    rollouts=False,
    ragged=True,
    budget=None,
    tokenizer=None,
    **settings,
):
    texts = [_OPENING + (word if ragged else str(n)) for n, word in enumerate(_WORDS)] * 3
    rows = [
        {"prompt": [{"role": "user", "content": text}] if chat else text, "weight": n % 3}
        for n, text in enumerate(texts)
    ]
    rewards, options = [uneven], {}
    if several_rewards:
        torch.manual_seed(1)
        judge = AutoModelForSequenceClassification.from_pretrained(model, num_labels=1)
        rewards += [later, sometimes, judge]
    if lora:
        options["peft_config"] = LoraConfig(
            r=4, target_modules="all-linear", lora_dropout=lora_dropout, task_type="CAUSAL_LM"
        )
    defaults = {
        "bf16": False,
        "max_steps": 2,
        "num_generations": 4,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 4,
        "max_completion_length": 5,
        "top_k": 3,  # so that replies share tokens
        "optim": "sgd",
        "learning_rate": 0.05,
        "logging_steps": 1,
        "save_strategy": "no",
        "activation_checkpointing": False,
    }
    fixed = {"use_cpu": True, "report_to": "none", "disable_tqdm": True}
    config = trl.GRPOConfig(str(folder), **defaults | settings, **fixed, pad_to_multiple_of=None)
    trainer = kind(
        model,
        rewards,
        config,
        Dataset.from_list(rows),
        Dataset.from_list(rows[:4]),
        processing_class=tokenizer,
        rollout_func=two_turns if rollouts else None,
        **options,
    )
    trainer._token_budget = budget
    return trainer


def replay(trainer, replies):
    """Makes stock TRL draw what ours drew, and leave the random state as ours did."""
    remaining = iter(replies)

    def sample(*_):
        drawn, state = next(remaining)
        torch.set_rng_state(state)
        return drawn, None, None

    trainer._generate_single_turn = sample


def outcome(trainer, resume=None):
    replies, gradients, sample = [], [], trainer._generate_single_turn

    def recording(*arguments):
        drawn, *rest = sample(*arguments)
        # Some end early, as a random model's hardly would.
        drawn = [[*ids[: ids[0] % 4], 1] if ids[-1] % 2 else ids for ids in drawn]
        replies.append((drawn, torch.get_rng_state()))
        return drawn, *rest

    def trained(part):
        return torch.cat([part(p).flatten() for p in trainer.model.parameters() if p.requires_grad])

    class Gradients(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            gradients.append(trained(lambda w: torch.zeros(1) if w.grad is None else w.grad))

    if sample.__name__ != "sample":
        trainer._generate_single_turn = recording
    trainer.add_callback(Gradients())
    trainer.train(resume_from_checkpoint=resume)
    timed = ("time", "_per_second", "flos")
    return {
        "replies": replies,
        "gradients": torch.stack(gradients),
        "weights": trained(torch.Tensor.detach),
        "logs": [
            {name: value for name, value in entry.items() if not name.endswith(timed)}
            for entry in trainer.state.log_history
        ],
    }


def assert_same_training(model, folder, **settings):
    trainer = build(GRPOTrainer, model, folder, **settings)
    assert trainer.tree_obstacle is None
    ours = outcome(trainer)
    stock = build(trl.GRPOTrainer, model, folder, **settings)
    replay(stock, ours["replies"])
    expected = outcome(stock)
    assert expected["gradients"].abs().amax(dim=1).min() > 1e-3
    for part in ("gradients", "weights", "logs"):
        torch.testing.assert_close(ours[part], expected[part], rtol=1e-3, atol=2e-5)


if __name__ == "__main__":
    for options in ({}, {"budget": 30, "beta": 0.1, "steps_per_generation": 2}):
        assert_same_training(*sys.argv[1:], **options)
    Path(f"same-{os.environ['RANK']}").touch()
