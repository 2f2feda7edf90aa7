"""Each fused family against transformers, in every way that the tree can run its layers."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from against_transformers import adapted, errors, perturbed
from guessgym_train.engine.safety import tree_obstacle
from guessgym_train.engine.tree.forward import TreeModel
from guessgym_train.engine.tree.frozen import FrozenLayerCache
from tiny import make_tiny_model

# Some are shorter than a convolution, and the others longer than a sliding window.
PROMPTS = [(5,), (5, 6), tuple(range(20, 40)), (*range(20, 38), 7)] * 2
each_family = pytest.mark.parametrize(
    "family", ["granite", "granitemoehybrid", "gemma3_text", "lfm2"]
)


def error(model, **options):
    assert tree_obstacle(model) is None
    return max(errors(model, prompts=PROMPTS, tokens=4, **options))


def fused_layers(model):
    return len(TreeModel(model).fused)


@each_family
@pytest.mark.parametrize("adapter", ["none", "everywhere"])
@pytest.mark.parametrize("budget", [0, 12, 1024], ids=["no recording", "narrow", "wide"])
def test_the_fused_layer_is_exact_whatever_sampling_has_recorded(family, adapter, budget):
    model = adapted(family, adapter, torch.bfloat16).float()
    assert fused_layers(model) == 3
    assert error(model, update_budget=budget) < 1e-4


@each_family
def test_it_is_exact_without_the_compiled_kernels(family, plain_kernels):
    assert error(adapted(family, "none")) < 1e-4


@each_family
@pytest.mark.parametrize(("adapter", "fused"), [("everywhere", 3), ("DoRA", 0)])
@pytest.mark.parametrize("budget", [0, 1024], ids=["no recording", "recording"])
@pytest.mark.slow
def test_checkpointed_layers_are_exact_fused_or_not(family, adapter, fused, budget):
    model = adapted(family, adapter)
    model.activation_checkpointing_enable()
    assert fused_layers(model) == fused
    assert error(model, update_budget=budget) < 1e-4


@each_family
def test_the_cache_of_frozen_layers_is_exact(family):
    top_layer = LoraConfig(r=4, target_modules=r".*\.2\..*(proj|linear|w\d)")
    model = perturbed(get_peft_model(make_tiny_model(family, initializer_range=0.1), top_layer))
    assert FrozenLayerCache(model, 1).depth == 2
    assert error(model, frozen_cache_mb=1) < 1e-4


@each_family
@pytest.mark.parametrize("weights", [torch.bfloat16, torch.float32], ids=str)
def test_bf16_stays_within_its_rounding(family, weights):
    model = adapted(family, dtype=weights)
    with torch.autocast(model.device.type, torch.bfloat16):
        assert error(model) < 0.05


@pytest.mark.parametrize(
    ("family", "settings", "fused"),
    [
        ("llama", {"sliding_window": 5}, 3),  # transformers ignores it
        ("qwen3", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}, 3),
        ("granite", {"attention_bias": True, "mlp_bias": True}, 3),
        ("granitemoehybrid", {"position_embedding_type": "nope"}, 0),
        ("granitemoehybrid", {"num_local_experts": 4, "num_experts_per_tok": 2}, 0),
        ("gemma3_text", {"hidden_activation": "silu"}, 0),
        ("lfm2", {"conv_bias": True, "conv_L_cache": 4}, 3),
    ],
    ids=str,
)
def test_unusual_configs_are_exact(family, settings, fused):
    model = adapted(family, "none", **settings)
    assert fused_layers(model) == fused
    assert error(model) < 1e-4


def test_a_norm_that_peft_has_wrapped_runs_in_its_own_layer():
    adapter = LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=["1.self_attn.q_norm"])
    model = perturbed(get_peft_model(make_tiny_model("qwen3", initializer_range=0.1), adapter))
    assert fused_layers(model) == 2
    assert error(model) < 1e-4


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("granitemoehybrid", {"layer_types": ["linear_attention"] * 3}, "recurrent"),
        ("qwen2_moe", {"use_sliding_window": True, "sliding_window": 5}, "sliding window"),
    ],
)
def test_a_config_that_the_tree_cannot_follow_stays_off_it(family, settings, reason):
    assert reason in tree_obstacle(make_tiny_model(family, **settings))


def test_an_adapter_on_a_convolution_stays_off_the_tree():
    adapter = LoraConfig(r=32, target_modules=["conv.conv"])
    assert "may mix tokens" in tree_obstacle(get_peft_model(make_tiny_model("lfm2"), adapter))
