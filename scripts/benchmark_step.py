"""Time steps of the drop-in trainer on any model, and print the result as a line of JSON.

A step has 4 beer prompts with 8 replies each. Unless weights are quantized, this uses only what
releases have too, so another checkout's `python -P` can run it for a comparison.
"""

import argparse
import json
import os
import random
import statistics
import tempfile
import time

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # Stock TRL reports each run to the hub.
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

import gymnasium
import torch
import trl
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback

import guessgym  # noqa: F401  It registers the envs.
from guessgym_cli.process import tune_process
from guessgym_train import GRPOTrainer
from guessgym_train.models import hardware

PROMPTS = 4
GROUP = 8
MICRO_BATCH = 4
RANK = 16
_WORDS = ["the", "of", "and", "to", "in", "is", "that", "for", "it", "as"]  # each is one token


class StepTimer(TrainerCallback):
    """Notes how long each step takes."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *args: object, **kwargs: object) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self._started)


def beer_prompts(count: int, shared_tokens: int) -> Dataset:
    """Return beer prompts, each after the same system message of `shared_tokens` tokens."""
    env = gymnasium.make("CzechBeer-v0")
    opening = []
    if shared_tokens:
        filler = " ".join(random.Random(0).choices(_WORDS, k=shared_tokens))
        opening.append({"role": "system", "content": filler})
    rows = []
    for number in range(count):
        _, info = env.reset(seed=number)
        rows.append({"prompt": opening + info["messages"]})
    return Dataset.from_list(rows)


def load_model(name: str, dtype: torch.dtype, is_quantized: bool) -> PeftModel:
    """Load a model with a new adapter on every layer."""
    base = AutoModelForCausalLM.from_pretrained(name, dtype="auto" if is_quantized else dtype)
    torch.manual_seed(0)
    adapter = LoraConfig(task_type="CAUSAL_LM", r=RANK, target_modules="all-linear")
    model = get_peft_model(base, adapter)
    if is_quantized:
        from guessgym_train.engine.tree.quantization import quantize  # Not every release has it.

        quantize(model, dtype)
    return model


def reply_length(completion_ids: list[list[int]], **_: object) -> list[float]:
    """Give a reward that costs no time."""
    return [float(len(reply)) for reply in completion_ids]


def time_steps(args: argparse.Namespace, folder: str) -> list[float]:
    """Train, and return the seconds of each step."""
    dtype = getattr(torch, args.dtype)
    config = trl.GRPOConfig(
        output_dir=folder,
        max_steps=args.steps,
        num_generations=GROUP,
        max_completion_length=12,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=PROMPTS * GROUP // MICRO_BATCH,
        learning_rate=1e-6,  # so that the policy, and with it the work, stays the same
        router_aux_loss_coef=0.0,  # Dense Granite's config has one, on which stock TRL fails.
        activation_checkpointing=False,
        bf16=dtype == torch.bfloat16,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=hardware.checked_device().type == "cpu",
    )
    trainer_class = trl.GRPOTrainer if args.stock else GRPOTrainer
    trainer = trainer_class(
        load_model(args.model, dtype, args.int8),
        reply_length,
        config,
        beer_prompts(PROMPTS * args.steps, args.shared_tokens),
        processing_class=AutoTokenizer.from_pretrained(args.model, padding_side="left"),
    )
    timer = StepTimer()
    trainer.add_callback(timer)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return timer.seconds


def main() -> None:
    """Run the case that the command line describes."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--shared-tokens", type=int, default=0, help="before every prompt")
    parser.add_argument("--int8", action="store_true", help="quantize the frozen weights")
    parser.add_argument("--stock", action="store_true", help="time trl.GRPOTrainer instead")
    args = parser.parse_args()
    tune_process()
    with tempfile.TemporaryDirectory() as folder:
        seconds = statistics.median(time_steps(args, folder))
    print(json.dumps({"seconds": seconds, "megabytes": hardware.peak_memory_mb()}))


if __name__ == "__main__":
    main()
