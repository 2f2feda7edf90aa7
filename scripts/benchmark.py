"""Time a step of `guessgym_train.GRPOTrainer` and of `trl.GRPOTrainer`. Run nothing beside it.

Each runs in a process of its own, with the same `GRPOConfig`, model, adapter, prompts, threads
and allocator settings.
"""

import argparse
import hashlib
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # Stock TRL reports each run to the hub.
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

import gymnasium
import torch
import trl
from transformers import PrinterCallback

import benchmark_models
from benchmark_cases import Workload, make_trainer, save_adapter, seconds_to_play
from benchmark_models import GRANITE, LARGE_MODEL, Cost, step_cost
from benchmark_profile import PARTS, StepProfile
from benchmark_step import StepTimer
from guessgym.terminal import note, print_table
from guessgym_cli.process import tune_process
from guessgym_train import TrainConfig
from guessgym_train.models import hardware, loading

TASK_SECTIONS = (
    *("beer", "defaults", "long", "longer", "untuned"),
    *("hints", "photos", "spam", "scaling"),
)
MODEL_SECTIONS = ("granite", "prefix", "int8", "large")
SECTIONS = (*TASK_SECTIONS, *MODEL_SECTIONS, "decoding", "turns", "scoring")

Result = TypeVar("Result")


class Case(NamedTuple):
    """A row of the table of tasks."""

    name: str
    work: Workload
    has_stock: bool = True  # whether stock TRL is timed on it too


class Measurement(NamedTuple):
    """What a workload cost. Only for our trainer is it known what the time went into."""

    cost: Cost
    flops: float  # that a step cannot do without
    shares: dict[str, float]  # of the time, by part


def isolated(function: Callable[..., Result], *arguments: object) -> Result:
    """Call a function in a new process."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(work: Workload) -> Measurement:
    """Train on a workload in this process."""
    if work.tuned:
        tune_process()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder  # so that photos are encoded anew
        trainer = make_trainer(work, folder)
        trainer.remove_callback(PrinterCallback)
        timer = StepTimer()
        trainer.add_callback(timer)
        profile = None if work.stock else StepProfile(trainer)
        if profile:
            trainer.add_callback(profile)
        trainer.train()
    cost = Cost(statistics.median(timer.seconds), hardware.peak_memory_mb())
    if profile is None:
        return Measurement(cost, 0, {})
    return Measurement(cost, statistics.median(profile.flops), profile.shares())


def stock_cost(work: Workload, kept: Path) -> Cost:
    """Time stock TRL, unless `kept` has its time on this machine."""
    machine = hardware.describe_hardware(hardware.checked_device())
    file = path_for(kept, work, machine, trl.__version__, torch.__version__).with_suffix(".json")
    if not file.exists():
        file.write_text(json.dumps(isolated(measure, work).cost._asdict()))
    return Cost(**json.loads(file.read_text()))


def path_for(kept: Path, *identity: object) -> Path:
    """Return where in `kept` something that depends on `identity` belongs."""
    return kept / hashlib.sha256(repr(identity).encode()).hexdigest()[:16]


def matmul_rate(dtype: str) -> float:
    """Return the FLOPs a second of one large matmul, at best."""
    tune_process()
    matrix = torch.randn(2048, 2048, dtype=getattr(torch, dtype), device=hardware.checked_device())
    seconds = []
    for _ in range(10):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * len(matrix) ** 3 / min(seconds)


def task_cases(args: argparse.Namespace, kept: Path) -> Iterator[Case]:
    """Yield the chosen cases on tasks. Their adapters are trained first, unless they are kept."""
    beer = Workload(args.model, args.steps, args.micro_batch, args.dtype)

    def with_adapter(work: Workload, warmup_steps: int = args.warmup_steps) -> Workload:
        folder = path_for(kept, work.model, work.env_id, work.env_args, warmup_steps)
        if not (folder / "adapter_config.json").exists():
            isolated(save_adapter, work, str(folder), warmup_steps)
        return replace(work, adapter=str(folder))

    def on_task(work: Workload, env_id: str, **env_args: object) -> Workload:
        return replace(work, env_id=env_id, env_args=json.dumps(env_args))

    def long_replies(tokens: int) -> Workload:
        return replace(with_adapter(beer, 0), reply_tokens=tokens, never_stops=True)

    if "beer" in args.only:
        yield Case("beer, warmed up", with_adapter(beer))
        yield Case("beer, base", with_adapter(beer, 0))
    if "defaults" in args.only:
        yield Case(
            "beer, warmed up, TRL's defaults", replace(with_adapter(beer), trl_defaults=True)
        )
    if "long" in args.only:
        yield Case("beer, 128 tokens", long_replies(128))
    if "longer" in args.only:
        yield Case("beer, 512 tokens", replace(long_replies(512), steps=min(args.steps, 2)))
    if "untuned" in args.only:
        yield Case("beer, warmed up, untuned process", replace(with_adapter(beer), tuned=False))
        yield Case("beer, 128 tokens, untuned process", replace(long_replies(128), tuned=False))
    if "hints" in args.only:
        yield Case("hints, four turns", with_adapter(on_task(beer, "CzechBeerHints-v0")))
    if "photos" in args.only and args.images_dir:
        photos = on_task(beer, "ClassifyImages-v0", images_dir=args.images_dir)
        yield Case("photos", with_adapter(replace(photos, model=loading.SEEING_MODEL)))
    if "spam" in args.only:
        spam = on_task(beer, "SpamDetection-v0", data_path=args.spam_data, max_examples=200)
        yield Case("spam, warmed up", with_adapter(spam))
    if "scaling" in args.only:
        for size in (8, 32, 128):
            work = replace(with_adapter(beer), group=size)
            yield Case(f"beer, group of {size}", work, has_stock=False)
        for words in (25, 100, 400):
            work = on_task(with_adapter(beer, 0), "WordCount-v0", min_words=words, max_words=words)
            yield Case(f"word count, base, {words} words", work, has_stock=False)


def cells(ours: Cost, other: Cost | None) -> list[str]:
    """Return the cells of our cost, of another's, and of how much faster we are."""
    row = [f"{ours.seconds:.2f}", f"{ours.megabytes:.0f}"]
    if other:
        speed_up = other.seconds / ours.seconds
        row += [f"{other.seconds:.2f}", f"{other.megabytes:.0f}", f"{speed_up:.2f}×"]
    return row


def report_tasks(args: argparse.Namespace, kept: Path) -> None:
    """Print our steps beside their floor and stock TRL's, and where their time goes."""
    rate = isolated(matmul_rate, args.dtype)
    rows = []
    shares = []
    for name, work, has_stock in task_cases(args, kept):
        ours = isolated(measure, work)
        stock = None
        if has_stock and args.stock:
            stock = stock_cost(
                replace(work, stock=True, steps=args.stock_steps or work.steps), kept
            )
        rows.append([name, f"{ours.flops / rate:.2f}", *cells(ours.cost, stock)])
        shares.append([name, *(f"{ours.shares[part]:.0%}" for part in PARTS)])
        note(", ".join(rows[-1]))
    print_table(
        f"{args.dtype}, {rate / 1e9:.0f} GFLOP/s. The floor is a step's matmuls at that rate.",
        ["case", "floor", "s a step", "peak MB", "stock TRL, s", "stock TRL, MB", "speed-up"],
        rows,
    )
    print_table("Where our step's time goes", ["case", *PARTS], shares)


def model_rows(args: argparse.Namespace) -> Iterator[list[str]]:
    """Yield the chosen cases on models, each with what it is compared with."""
    steps = "--steps", args.steps
    dtype = "--dtype", args.dtype
    if "granite" in args.only:
        stock = None
        if args.stock:
            stock = step_cost(GRANITE, *dtype, "--stock", "--steps", args.stock_steps or args.steps)
        ours = step_cost(GRANITE, *dtype, *steps)
        yield [f"Granite in {args.dtype}, against stock TRL", *cells(ours, stock)]
    if "prefix" in args.only:
        case = args.model, *dtype, *steps, "--shared-tokens", 1500
        other = step_cost(*case, python=args.other_python) if args.other_python else None
        name = f"1,500 shared tokens in {args.dtype}, against --other-python"
        yield [name, *cells(step_cost(*case), other)]
    if "int8" in args.only:
        exact = step_cost(GRANITE, *steps)
        quantized = step_cost(GRANITE, *steps, "--int8")
        yield ["Granite with int8, against float32", *cells(quantized, exact)]
    if "large" in args.only:
        quantized = step_cost(LARGE_MODEL, *steps, "--int8")
        yield ["SmolLM2-1.7B with int8, in float32", *cells(quantized, None)]


def report_models(args: argparse.Namespace) -> None:
    """Print the cases on models."""
    rows = []
    for row in model_rows(args):
        note(", ".join(row))
        rows.append(row)
    columns = ["case", "s a step", "peak MB", "the other, s", "the other, MB", "speed-up"]
    print_table("Models and long prompts", columns, rows)


def report_decoding(args: argparse.Namespace) -> None:
    """Print the rates that llama-batched-bench calls S_PP and S_TG."""
    rates = isolated(benchmark_models.decoding_rates, args.model, args.dtype)
    print_table(
        f"Tokens a second for {benchmark_models.SEQUENCES} sequences, in {args.dtype}",
        ["prompts", "decoding"],
        [[f"{rate:,.0f}" for rate in rates]],
    )


def report_turns(model: str, episodes: int = 8) -> None:
    """Print how a turn's time grows with the length of its episode."""
    rows = []
    for turns in (10, 100):
        seconds = isolated(seconds_to_play, model, episodes, turns)
        rows.append([str(turns), f"{seconds:.1f}", f"{1000 * seconds / (episodes * turns):.0f}"])
    print_table(f"{episodes} episodes with their whole history", ["turns", "s", "ms a turn"], rows)


def report_scoring(replies: int = 200_000) -> None:
    """Print how fast the beer task scores replies, alone and as an env."""
    env = gymnasium.make("CzechBeer-v0")
    task = env.get_wrapper_attr("task")
    examples = task.examples("train")
    answers = [task.reply(answer) for answer in task.candidates]
    started = time.perf_counter()
    for n in range(replies):
        task.score(examples[n % len(examples)], answers[n % len(answers)])
    scored = time.perf_counter()
    for n in range(replies):
        env.reset(options={"index": n % len(examples)})
        env.step(answers[n % len(answers)])
    played = time.perf_counter()
    rows = [
        ["score", f"{replies / (scored - started):,.0f}"],
        ["reset and step", f"{replies / (played - scored):,.0f}"],
    ]
    print_table("Scoring short beer replies", ["", "a second"], rows)


def parse_arguments() -> argparse.Namespace:
    """Read the command line."""
    best_dtype = str(hardware.best_dtype(hardware.checked_device())).removeprefix("torch.")
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=TrainConfig.model_name_or_path)
    add("--dtype", default=best_dtype, choices=["float32", "bfloat16"])
    add("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    add("--spam-data", help="data_path of the spam task; by default the hub")
    add("--images-dir", help="a folder for each label; without it, photos are not timed")
    add("--steps", type=int, default=5, help="timed steps of each case")
    add("--stock-steps", type=int, help="fewer for stock TRL, whose steps are slow and alike")
    add("--warmup-steps", type=int, default=20, help="of the format warm-up")
    add("--micro-batch", type=int, default=4, choices=[1, 2, 4, 8, 16, 32])
    add("--keep", type=Path, help="a folder whose adapters and times of stock TRL serve again")
    add("--no-stock", dest="stock", action="store_false", help="skip the slow half")
    add("--other-python", help="the Python of another checkout, to compare `prefix` with")
    return parser.parse_args()


def main() -> None:
    """Run the chosen sections."""
    args = parse_arguments()
    chosen = set(args.only)
    note(hardware.describe_hardware(hardware.checked_device()))
    if chosen.intersection(TASK_SECTIONS):
        with tempfile.TemporaryDirectory() as scratch:
            kept = args.keep or Path(scratch)
            kept.mkdir(parents=True, exist_ok=True)
            report_tasks(args, kept)
    if chosen.intersection(MODEL_SECTIONS):
        report_models(args)
    if "decoding" in chosen:
        report_decoding(args)
    if "turns" in chosen:
        report_turns(args.model)
    if "scoring" in chosen:
        report_scoring()


if __name__ == "__main__":
    main()
