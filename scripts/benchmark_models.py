"""The cases of scripts/benchmark.py on other models, long prompts, 8-bit weights and decoding."""

import json
import random
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM

from guessgym_cli.process import tune_process
from guessgym_train.engine.base import Sampling
from guessgym_train.engine.tree.engine import TreeEngine
from guessgym_train.models import hardware

GRANITE = "ibm-granite/granite-4.0-350m"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
# These are llama-batched-bench's `-npl 32 -npp 128 -ntg 128`.
SEQUENCES = 32
PROMPT_TOKENS = 128
DECODED_TOKENS = 128


class Cost(NamedTuple):
    """The median time of a step, and the peak memory of its process."""

    seconds: float
    megabytes: float


def step_cost(model: str, *flags: object, python: str = sys.executable) -> Cost:
    """Run scripts/benchmark_step.py in a process of its own."""
    script = Path(__file__).with_name("benchmark_step.py")
    # -P keeps this folder's packages from hiding those of another checkout.
    command = [python, "-P", str(script), model, *map(str, flags)]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return Cost(**json.loads(output.splitlines()[-1]))


def decoding_rates(model_name: str, dtype: str) -> tuple[float, float]:
    """Return the tokens a second of reading unrelated prompts, and of sampling replies to them."""
    tune_process()
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=getattr(torch, dtype))
    model = model.requires_grad_(False).to(hardware.checked_device())
    engine = TreeEngine(model, token_budget=SEQUENCES * PROMPT_TOKENS)
    rng = random.Random(0)
    vocabulary = range(model.config.vocab_size)
    prompts = [tuple(rng.choices(vocabulary, k=PROMPT_TOKENS)) for _ in range(SEQUENCES)]
    engine.sample([(0,)], Sampling(1))  # This packs the weights.

    started = time.perf_counter()
    engine.sample(prompts, Sampling(1))
    read = time.perf_counter()
    # The prompts are now cached. They give the first token, and each further one takes a pass.
    engine.sample(prompts, Sampling(DECODED_TOKENS + 1, temperature=1.0))
    decoded = time.perf_counter()
    reading_rate = SEQUENCES * PROMPT_TOKENS / (read - started)
    decoding_rate = SEQUENCES * DECODED_TOKENS / (decoded - read)
    return reading_rate, decoding_rate
