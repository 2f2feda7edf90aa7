"""Time a GRPO step here and in an unmodified `trl.GRPOTrainer`. Run nothing beside it.

Each case runs in a process of its own. Both trainers get the same model, prompts, adapter, group
size, token limit, optimiser, threads and allocator settings.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # stock TRL reports each run to the hub
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

import gymnasium
import torch
from datasets import Dataset
from peft import PeftModel
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from guessgym.rollouts import Env, messages_at, play, task_of
from guessgym.terminal import note, print_table
from guessgym_train import TrainConfig, hardware, loading
from guessgym_train.batches import prompt_order
from guessgym_train.imitation import warm_up_format
from guessgym_train.preparation import make_codec, make_policy
from guessgym_train.trainer import GuessTrainer

PROMPTS, REPLY_TOKENS, RANK = 4, 12, 16
SECTIONS = ("beer", "spam", "scaling", "scoring")


@dataclass(frozen=True)
class Case:
    model: str
    steps: int
    micro_batch: int
    adapter: str = ""
    env_id: str = "CzechBeer-v0"
    env_args: str = "{}"
    stock: bool = False
    skip: bool = False
    group: int = 8

    def env(self) -> Env:
        return gymnasium.make(self.env_id, **json.loads(self.env_args))

    def shared_settings(self, folder: str) -> dict[str, Any]:
        return {
            "output_dir": folder,
            "max_steps": self.steps,
            "num_generations": self.group,
            "max_completion_length": REPLY_TOKENS,
            "learning_rate": 1e-6,  # so that the policy, and with it the work, stays the same
            "activation_checkpointing": False,
            "pad_to_multiple_of": None,
            "shuffle_dataset": False,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }

    def config(self, folder: str, **overrides: Any) -> TrainConfig:
        """Stock TRL's algorithm: every layer adapted, free sampling, AdamW, its advantages."""
        settings = {
            "model_name_or_path": self.model,
            "init_adapter": self.adapter or None,
            "prompts_per_step": PROMPTS,
            "lora_r": RANK,
            "lora_layers": 0,
            "sample_candidates": False,
            "scale_rewards": "group",
            "negative_advantages": True,
            "use_muon": False,
            "skip_zero_advantage": self.skip,
        }
        return TrainConfig(**{**self.shared_settings(folder), **settings, **overrides})


class StepTimer(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds.append(time.perf_counter() - self._started)


def save_adapter(case: Case, folder: str, warmup_steps: int) -> str:
    hardware.tune_process()
    env = case.env()
    config = case.config(folder, format_warmup_steps=warmup_steps, learning_rate=1e-3)
    policy = make_policy(config, env, make_codec(config, env))
    if warmup_steps:
        order = prompt_order(task_of(env), range(len(task_of(env).examples("train"))), False, 0)
        warm_up_format(policy, env, order, config)
    policy.model.save_pretrained(folder)
    return folder


def stock_trainer(case: Case, env: Env, schedule: list[int], folder: str) -> Any:
    def reward(completions: list[Any], index: list[int], **_: Any) -> list[float]:
        pairs = zip(index, completions, strict=True)
        return [play(env, "train", i, reply[0]["content"]).reward for i, reply in pairs]

    device = hardware.default_device()
    model = loading.load_model(case.model, hardware.best_dtype(device))
    config = GRPOConfig(
        **case.shared_settings(folder),
        per_device_train_batch_size=case.micro_batch,
        gradient_accumulation_steps=PROMPTS * case.group // case.micro_batch,
        use_cpu=device.type == "cpu",
        bf16=model.dtype == torch.bfloat16,
    )
    rows = [{"prompt": messages_at(env, "train", i), "index": i} for i in schedule]
    model = PeftModel.from_pretrained(model, case.adapter, is_trainable=True)
    tokenizer = loading.load_tokenizer(case.model)
    return GRPOTrainer(model, reward, config, Dataset.from_list(rows), processing_class=tokenizer)


def count_matrix_work(model: Any) -> list[float]:
    """A list that gathers the FLOPs of the frozen matrices, forward and backward."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    outside = {embedding.weight, head.weight}
    body = sum(p.numel() for p in model.parameters() if not p.requires_grad and p not in outside)
    work: list[float] = []
    for module, size in ((embedding, body), (head, head.weight.numel())):

        def hook(_: Any, inputs: Any, size: int = size) -> None:
            work.append(2 * size * inputs[0].shape[:2].numel() * (1 + torch.is_grad_enabled()))

        module.register_forward_pre_hook(hook)
    return work


def measure(case: Case) -> dict[str, float]:
    hardware.tune_process()
    env = case.env()
    order = prompt_order(task_of(env), range(len(task_of(env).examples("train"))), True, 0)
    schedule = list(islice(order, PROMPTS * case.steps))
    with tempfile.TemporaryDirectory() as folder:
        if case.stock:
            trainer, work = stock_trainer(case, env, schedule, folder), []
        else:
            config = case.config(folder)
            policy = make_policy(config, env, make_codec(config, env))
            trainer = GuessTrainer(policy, env, schedule, config)
            work = count_matrix_work(policy.model)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(timer := StepTimer())
        trainer.train()
    render = trainer.processing_class.apply_chat_template
    lengths = [
        len(render(messages_at(env, "train", i), add_generation_prompt=True, return_dict=False))
        for i in schedule
    ]
    return {
        "seconds": statistics.median(timer.seconds),
        "megabytes": hardware.peak_memory_mb(),
        "prompt_tokens": statistics.mean(lengths),
        "flops_per_second": sum(work) / sum(timer.seconds),
    }


def matrix_rate() -> float:
    """FLOPs a second of one large product, at best."""
    hardware.tune_process()
    device = hardware.default_device()
    matrix = torch.randn(2048, 2048, dtype=hardware.best_dtype(device), device=device)
    seconds = []
    for _ in range(10):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * len(matrix) ** 3 / min(seconds)


def scoring_rates(replies: int = 200_000) -> dict[str, float]:
    env = gymnasium.make("CzechBeer-v0")
    task = task_of(env)
    examples, answers = task.examples("train"), [task.reply(a) for a in task.candidates]
    started = time.perf_counter()
    for n in range(replies):
        task.score(examples[n % len(examples)], answers[n % len(answers)])
    scored = time.perf_counter()
    for n in range(replies):
        env.reset(options={"index": n % len(examples)})
        env.step(answers[n % len(answers)])
    played = time.perf_counter()
    return {"score": replies / (scored - started), "reset and step": replies / (played - scored)}


def isolated(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def plan(args: argparse.Namespace, scratch: Path) -> dict[str, Case]:
    """Cases by name. Each is compared with the stock case of the same name before the colon."""
    plain = Case(args.model, args.steps, args.micro_batch)

    def warmed(case: Case, steps: int) -> Case:
        return replace(
            case, adapter=isolated(save_adapter, case, tempfile.mkdtemp(dir=scratch), steps)
        )

    compared: dict[str, Case] = {}
    cases = {}
    if {"beer", "scaling"} & set(args.only):
        beer = warmed(plain, args.warmup_steps)
    if "beer" in args.only:
        compared |= {"beer, base": warmed(plain, 0), "beer, warmed up": beer}
    if "spam" in args.only:
        arguments = json.dumps({"data_path": args.spam_data, "max_examples": 200})
        spam = replace(plain, env_id="SpamDetection-v0", env_args=arguments)
        compared["spam, warmed up"] = warmed(spam, args.warmup_steps // 2)
    for name, case in compared.items():
        cases[f"{name}: stock TRL"] = replace(case, stock=True)
        cases[f"{name}: nothing skipped"] = case
        cases[f"{name}: skipping"] = replace(case, skip=True)
    if "scaling" in args.only:
        cases |= {f"beer, group of {size}": replace(beer, group=size) for size in (8, 32, 128)}
        for words in (25, 100, 400):
            arguments = json.dumps({"min_words": words, "max_words": words})
            case = replace(plain, env_id="WordCount-v0", env_args=arguments)
            cases[f"word count, base, {words} words"] = case
    return cases if args.stock else {name: case for name, case in cases.items() if not case.stock}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=TrainConfig.model_name_or_path)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--spam-data", help="data_path of the spam task; by default the hub")
    parser.add_argument("--steps", type=int, default=5, help="timed steps of each case")
    parser.add_argument("--warmup-steps", type=int, default=20, help="of the format warm-up")
    parser.add_argument(
        "--micro-batch", type=int, default=4, choices=[1, 2, 4, 8, 16, 32], help="stock TRL's"
    )
    parser.add_argument("--no-stock", dest="stock", action="store_false", help="skip the slow half")
    args = parser.parse_args()
    rate, rows, results = isolated(matrix_rate), [], {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, case in plan(args, Path(scratch)).items():
            result = results[name] = isolated(measure, case)
            note(f"{name}: {result['seconds']:.2f} s")
            stock = results.get(f"{name.partition(':')[0]}: stock TRL")
            rows.append([
                name,
                f"{result['prompt_tokens']:.0f}",
                f"{result['seconds']:.2f}",
                f"{stock['seconds'] / result['seconds']:.1f}×" if stock else "",
                f"{result['megabytes']:.0f}",
                "" if case.stock else f"{result['flops_per_second'] / rate:.0%}",
            ])  # fmt: skip
    device = hardware.default_device()
    print_table(
        f"{hardware.describe_hardware(device)}, {hardware.best_dtype(device)}, "
        f"{rate / 1e9:.0f} GFLOP/s",
        ["case", "prompt tokens", "s a step", "speed-up", "peak MB", "of matrix rate"],
        rows,
    )
    if "scoring" in args.only:
        rates = [[name, f"{value:,.0f}"] for name, value in scoring_rates().items()]
        print_table("Scoring short beer replies", ["", "a second"], rates)


if __name__ == "__main__":
    main()
