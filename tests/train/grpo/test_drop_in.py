"""`guessgym_train.GRPOTrainer` against stock TRL, in fp32."""

import inspect
import re
import subprocess
import sys

import pytest
import torch
import trl

import comparison
from comparison import assert_same_training, build, outcome
from guessgym_train import GRPOTrainer
from guessgym_train.engine.tree.projection import Projection
from samples import ROOT, torchrun
from tiny import FAMILIES, save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:.*experimental")
LOSS_TYPES = ["grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"]
SCENARIOS = {
    "chat prompts": {"chat": True},
    "one micro-batch": {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 1},
    "full weights with KL": {"lora": False, "beta": 0.1, "temperature": 0.7},
    "LoRA with KL": {"beta": 0.1},
    "two generations a step": {"steps_per_generation": 2},
    "a generation over steps": {"steps_per_generation": 6, "num_iterations": 2, "max_steps": 4},
    "entropy": {"entropy_coef": 0.1, "top_entropy_quantile": 0.6},
    "several rewards": {"several_rewards": True, "reward_weights": [1, 0.5, 0.5, 2]},
    "rollouts with env_mask": {"rollouts": True, "num_iterations": 2, "beta": 0.1},
    "truncated replies masked": {"mask_truncated_completions": True},
    "checkpointing": {"activation_checkpointing": True},
    "evaluation": {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 8},
    "several trees": {"budget": 30},
    **{name: {"loss_type": name, "num_iterations": 2} for name in LOSS_TYPES},
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.mark.slow
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_same_replies_give_the_same_logs_gradients_and_weights(scenario, llama, tmp_path):
    assert_same_training(llama, tmp_path, **SCENARIOS[scenario])


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_in_each_family_of_models(family, tmp_path):
    model = save_tiny_model(tmp_path / "model", family)
    # TRL's left padding shifts GPT-2's absolute positions, so it gets none.
    ragged = family != "gpt2"
    assert_same_training(model, tmp_path, ragged=ragged, disable_dropout=True, temperature=3.0)


@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one_and_stock_trl_reads_its_checkpoint(llama, tmp_path):
    settings = {"save_strategy": "steps", "save_steps": 2, "max_steps": 3}
    whole = outcome(build(GRPOTrainer, llama, tmp_path, **settings))
    for kind in (GRPOTrainer, trl.GRPOTrainer):
        trainer = build(kind, llama, tmp_path / "again", **settings)
        if kind is trl.GRPOTrainer:
            comparison.replay(trainer, whole["replies"][2:])
        resumed = outcome(trainer, resume=str(tmp_path / "checkpoint-2"))
        torch.testing.assert_close(resumed["weights"], whole["weights"], rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_two_processes(llama, tmp_path):
    torchrun(tmp_path, ROOT / "tests/support/comparison.py", llama, tmp_path)
    assert sorted(path.name for path in tmp_path.glob("same-*")) == ["same-0", "same-1"]


@pytest.mark.slow
def test_micro_batches_do_not_change_what_is_computed(llama, tmp_path):
    def computed(micro_batch):
        sizes = {"per_device_train_batch_size": micro_batch, "max_steps": 1}
        trainer = build(
            GRPOTrainer, llama, tmp_path, gradient_accumulation_steps=16 // micro_batch, **sizes
        )
        tokens = []
        embedding = trainer.model.get_input_embeddings()
        embedding.register_forward_pre_hook(lambda _, ids: tokens.append(ids[0].numel()))
        trainer.train()
        return tokens

    assert computed(4) == computed(16) and sum(computed(4)) < 16 * 70 / 2


def test_the_update_runs_no_layer_forward_again(llama, tmp_path, monkeypatch):
    forward, while_sampling = Projection.forward, []

    def watched(*arguments, **options):
        while_sampling.append(torch.is_inference_mode_enabled())
        return forward(*arguments, **options)

    trainer = build(GRPOTrainer, llama, tmp_path)
    monkeypatch.setattr(Projection, "forward", watched)
    trainer.train()
    assert while_sampling and all(while_sampling)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"neftune_noise_alpha": 1}, "NEFTune")],
    ids=str,
)
@pytest.mark.slow
def test_what_the_tree_cannot_serve_takes_trls_path(settings, reason, llama, tmp_path):
    with pytest.warns(UserWarning, match=reason) as caught:
        ours = build(GRPOTrainer, llama, tmp_path, **settings)
    assert reason in ours.tree_obstacle
    assert sum("Not sharing" in str(warning.message) for warning in caught) == 1
    weights = outcome(ours)["weights"]
    assert weights.equal(outcome(build(trl.GRPOTrainer, llama, tmp_path, **settings))["weights"])


def test_it_has_trls_arguments():
    assert inspect.signature(GRPOTrainer) == inspect.signature(trl.GRPOTrainer)


@pytest.mark.slow
def test_the_script_in_the_docs(llama, tmp_path):
    script = re.findall(r"```python\n(.*?)```", (ROOT / "docs/trl.md").read_text(), re.DOTALL)[0]
    script = script.replace("HuggingFaceTB/SmolLM2-135M-Instruct", llama)
    script += "print('obstacle:', trainer.tree_obstacle)"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert "obstacle: None" in output and list(tmp_path.glob("**/adapter_model.safetensors"))
