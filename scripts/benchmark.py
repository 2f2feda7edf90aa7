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
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # stock TRL reports each run to the hub
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

import gymnasium
import torch
import trl
from transformers import PrinterCallback, TrainerCallback

from benchmark_cases import Workload, make_trainer, save_adapter, seconds_to_play
from benchmark_profile import PARTS, StepProfile
from guessgym.terminal import note, print_table
from guessgym_cli.process import tune_process
from guessgym_train import TrainConfig
from guessgym_train.models import hardware, loading

SECTIONS = (
    "beer",
    "defaults",
    "long",
    "longer",
    "untuned",
    "hints",
    "photos",
    "spam",
    "scaling",
    "turns",
    "scoring",
)


class StepTimer(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self._started)


def measure(work: Workload) -> dict[str, float]:
    if work.tuned:
        tune_process()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder  # so that photos are encoded anew
        trainer = make_trainer(work, folder)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(timer := StepTimer())
        if not work.stock:
            trainer.add_callback(profile := StepProfile(trainer))
        trainer.train()
    result = {"seconds": statistics.median(timer.seconds), "megabytes": hardware.peak_memory_mb()}
    if not work.stock:
        result["flops"] = statistics.median(profile.flops)
        result |= {part: profile.seconds[part] / profile.seconds.total() for part in PARTS}
    return result


def matrix_rate(dtype: str) -> float:
    """FLOPs a second of one large product, at best."""
    tune_process()
    device = hardware.checked_device()
    matrix = torch.randn(2048, 2048, dtype=getattr(torch, dtype), device=device)
    seconds = []
    for _ in range(10):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * len(matrix) ** 3 / min(seconds)


def scoring_rates(replies: int = 200_000) -> dict[str, float]:
    env: Any = gymnasium.make("CzechBeer-v0")
    task = env.unwrapped.task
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


def place(kept: Path, *identity: object) -> Path:
    return kept / hashlib.sha256(repr(identity).encode()).hexdigest()[:16]


def measure_stock(work: Workload, kept: Path) -> dict[str, float]:
    machine = hardware.describe_hardware(hardware.checked_device())
    file = place(kept, work, machine, trl.__version__, torch.__version__).with_suffix(".json")
    if not file.exists():
        file.write_text(json.dumps(isolated(measure, work)))
    return dict(json.loads(file.read_text()))


def plan(args: argparse.Namespace, kept: Path) -> dict[str, tuple[Workload, bool]]:
    """Workloads by name, each with whether stock TRL is timed on it too."""
    plain, only = Workload(args.model, args.steps, args.micro_batch, args.dtype), set(args.only)

    def warmed(work: Workload, steps: int = args.warmup_steps, **task: Any) -> Workload:
        if task:
            work = replace(work, env_id=task.pop("env_id"), env_args=json.dumps(task))
        folder = place(kept, work.model, work.env_id, work.env_args, steps)
        if not (folder / "adapter_config.json").exists():
            isolated(save_adapter, work, str(folder), steps)
        return replace(work, adapter=str(folder))

    compared, alone = dict[str, Workload](), dict[str, Workload]()
    if only & {"beer", "defaults", "untuned", "scaling"}:
        beer = warmed(plain)
    if only & {"beer", "long", "longer", "untuned", "scaling"}:
        base = warmed(plain, 0)
        long = replace(base, reply_tokens=128, never_stops=True)
    if "beer" in only:
        compared |= {"beer, warmed up": beer, "beer, base": base}
    if "defaults" in only:
        compared["beer, warmed up, TRL's defaults"] = replace(beer, trl_defaults=True)
    if "long" in only:
        compared["beer, 128 tokens"] = long
    if "longer" in only:
        compared["beer, 512 tokens"] = replace(long, reply_tokens=512, steps=min(args.steps, 2))
    if "untuned" in only:
        compared["beer, warmed up, untuned process"] = replace(beer, tuned=False)
        compared["beer, 128 tokens, untuned process"] = replace(long, tuned=False)
    if "hints" in only:
        compared["hints, four turns"] = warmed(plain, env_id="CzechBeerHints-v0")
    if "photos" in only and args.images_dir:
        seeing = replace(plain, model=loading.SEEING_MODEL)
        compared["photos"] = warmed(seeing, env_id="ClassifyImages-v0", images_dir=args.images_dir)
    if "spam" in only:
        data = {"data_path": args.spam_data, "max_examples": 200}
        compared["spam, warmed up"] = warmed(plain, env_id="SpamDetection-v0", **data)
    if "scaling" in only:
        alone |= {f"beer, group of {size}": replace(beer, group=size) for size in (8, 32, 128)}
        for words in (25, 100, 400):
            arguments = json.dumps({"min_words": words, "max_words": words})
            counting = replace(base, env_id="WordCount-v0", env_args=arguments)
            alone[f"word count, base, {words} words"] = counting
    return {n: (work, args.stock and n in compared) for n, work in (compared | alone).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, device = parser.add_argument, hardware.checked_device()
    best = str(hardware.best_dtype(device)).removeprefix("torch.")
    add("--model", default=TrainConfig.model_name_or_path)
    add("--dtype", default=best, choices=["float32", "bfloat16"])
    add("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    add("--spam-data", help="data_path of the spam task; by default the hub")
    add("--images-dir", help="a folder for each label; without it, photos are not timed")
    add("--steps", type=int, default=5, help="timed steps of each case")
    add("--stock-steps", type=int, help="fewer for stock TRL, whose steps are slow and alike")
    add("--warmup-steps", type=int, default=20, help="of the format warm-up")
    add("--micro-batch", type=int, default=4, choices=[1, 2, 4, 8, 16, 32])
    add("--keep", type=Path, help="a folder whose adapters and times of stock TRL serve again")
    add("--no-stock", dest="stock", action="store_false", help="skip the slow half")
    args = parser.parse_args()
    rate, rows, shares = isolated(matrix_rate, args.dtype), [], []
    with tempfile.TemporaryDirectory() as scratch:
        (kept := args.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for name, (work, compared) in plan(args, kept).items():
            ours = isolated(measure, work)
            floor = f"{ours['flops'] / rate:.2f}"
            shares.append([name, *(f"{ours[part]:.0%}" for part in PARTS)])
            row = [name, f"{ours['seconds']:.2f}", floor, f"{ours['megabytes']:.0f}"]
            if compared:
                steps = args.stock_steps or work.steps
                stock = measure_stock(replace(work, stock=True, steps=steps), kept)
                row += [f"{stock['seconds']:.2f}", f"{stock['megabytes']:.0f}"]
                row.append(f"{stock['seconds'] / ours['seconds']:.1f}×")
            note(", ".join(row))
            rows.append(row)
    print_table(
        f"{hardware.describe_hardware(device)}, {args.dtype}, "
        f"{rate / 1e9:.0f} GFLOP/s. The floor is a step's necessary products at that rate.",
        ["case", "s a step", "floor", "peak MB", "stock TRL, s", "stock TRL, MB", "speed-up"],
        rows,
    )
    print_table("Where our step's time goes", ["case", *PARTS], shares)
    if "turns" in args.only:
        times = {turns: isolated(seconds_to_play, args.model, 8, turns) for turns in (10, 100)}
        rows = [[str(n), f"{s:.1f}", f"{1000 * s / (8 * n):.0f}"] for n, s in times.items()]
        print_table("Eight episodes with their whole history", ["turns", "s", "ms a turn"], rows)
    if "scoring" in args.only:
        rates = [[name, f"{value:,.0f}"] for name, value in scoring_rates().items()]
        print_table("Scoring short beer replies", ["", "a second"], rates)


if __name__ == "__main__":
    main()
