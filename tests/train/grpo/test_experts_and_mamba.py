"""Mixtures of experts and Mamba hybrids train with no flags, in a run and as a drop-in."""

import warnings

import pytest
import torch
import trl
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from comparison import build, outcome, replay
from guessgym_train import GRPOTrainer, train
from guessgym_train.engine.base import Scoring
from guessgym_train.engine.plain import PlainEngine
from tiny import make_tiny_model, save_tiny_model, tiny_tokenizer

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Not sharing", "ignore:.*experimental"),
]
_MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 4, "mamba_chunk_size": 16}
MODELS = {
    "Granite dense": ("granitemoehybrid", {}),
    "Mixtral": ("mixtral", {}),
    "Qwen MoE": ("qwen3_moe", {}),
    "Granite with Mamba and experts": (
        "granitemoehybrid",
        {
            **_MAMBA,
            "layer_types": ["linear_attention", "full_attention", "linear_attention"],
            "position_embedding_type": "nope",
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
        },
    ),
    "Falcon-H1": ("falcon_h1", {**_MAMBA, "mamba_d_ssm": 64, "mamba_d_head": 8}),
}


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("Granite dense", {}, None),
        ("Mixtral", {}, None),
        ("Qwen MoE", {"router_aux_loss_coef": 0.1}, "balancing loss"),
        ("Granite with Mamba and experts", {}, "recurrent"),
        ("Falcon-H1", {}, "recurrent"),
    ],
    ids=str,
)
def test_a_run_trains_its_adapter(name, settings, reason, quick, tmp_path):
    family, sizes = MODELS[name]
    model = save_tiny_model(tmp_path / "model", family, **sizes)
    config = quick(model_name_or_path=model, max_steps=1, format_warmup_steps=1, **settings)
    with warnings.catch_warnings(record=True, action="always") as caught:
        train(config)

    said = [str(each.message) for each in caught if "Not sharing prefixes" in str(each.message)]
    assert [reason in message for message in said] == ([True] if reason else [])
    adapter = load_file(tmp_path / "run/adapter_model.safetensors")
    updates = torch.cat([weight.flatten() for key, weight in adapter.items() if "lora_B" in key])
    assert updates.isfinite().all() and updates.any()


def test_the_plain_engine_gives_the_models_own_balancing_loss():
    model = make_tiny_model("mixtral")
    scores = PlainEngine(model, 99).score([((5, 6), (7, 8))], Scoring(balancing_loss=True))
    expected = model(torch.tensor([[5, 6, 7]]), output_router_logits=True).aux_loss
    torch.testing.assert_close(scores.balancing_loss, expected)


@pytest.mark.parametrize("name", ["Mixtral", "Granite with Mamba and experts"])
def test_the_drop_in_trainer_gives_trls_result(name, tmp_path):
    def trainer(kind):
        family, sizes = MODELS[name]
        adapter = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        model = get_peft_model(make_tiny_model(family, **sizes), adapter)
        return build(kind, model, tmp_path, lora=False, tokenizer=tiny_tokenizer(), max_steps=1)

    ours = trainer(GRPOTrainer)
    actual = outcome(ours)
    stock = trainer(trl.GRPOTrainer)
    replay(stock, actual["replies"])
    expected = outcome(stock)
    assert "balancing loss" in ours.tree_obstacle
    assert expected["gradients"].abs().max() > 1e-3
    for part in ("gradients", "logs"):
        torch.testing.assert_close(actual[part], expected[part], rtol=1e-3, atol=2e-5)
