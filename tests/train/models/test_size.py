"""A model's size and its memory in training, from its config alone."""

import pytest
import torch
from transformers import LlamaConfig

from guessgym_train.models.size import estimated_memory_mb, parameter_count
from tiny import make_tiny_model

SMOLLM2 = {"vocab_size": 49152, "tie_word_embeddings": True}
SMALL = LlamaConfig(
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    **SMOLLM2,
)
LARGE = LlamaConfig(hidden_size=2048, intermediate_size=8192, num_hidden_layers=24, **SMOLLM2)
DEFAULT_RUN = {"quantized": False, "lora_layers": 10, "tree_token_budget": 2048}


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2_moe"])
def test_the_count_is_that_of_the_loaded_model(family):
    model = make_tiny_model(family)
    assert parameter_count(model.config) == model.num_parameters()


@pytest.mark.parametrize(
    ("config", "dtype", "cache_mb", "measured_mb"),
    [
        (SMALL, torch.bfloat16, 0, 1700),
        (SMALL, torch.bfloat16, 600, 2100),
        (SMALL, torch.float32, 600, 2500),
        (LARGE, torch.float32, 600, 10400),
    ],
)
def test_the_estimate_is_near_measured_peaks(config, dtype, cache_mb, measured_mb):
    estimate = estimated_memory_mb(config, dtype, prefix_cache_mb=cache_mb, **DEFAULT_RUN)
    assert estimate == pytest.approx(measured_mb, rel=0.1)


@pytest.mark.parametrize(
    "saving", [{"quantized": True}, {"lora_layers": 4}, {"tree_token_budget": 512}], ids=str
)
def test_each_remedy_lowers_the_estimate(saving):
    usual = estimated_memory_mb(LARGE, torch.float32, prefix_cache_mb=0, **DEFAULT_RUN)
    less = estimated_memory_mb(LARGE, torch.float32, prefix_cache_mb=0, **DEFAULT_RUN | saving)
    assert less < usual - 1000
