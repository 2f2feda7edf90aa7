"""What a script does to the drop-in trainer gives stock TRL's result, on the tree or off it."""

import copy
import os

import pytest
import torch
import trl
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    Gemma3Config,
    Gemma3ForConditionalGeneration,
    TrainerCallback,
)

from comparison import build, outcome, replay
from guessgym_train import GRPOTrainer
from tiny import make_tiny_model, save_tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:Not sharing", "ignore:.*experimental")
GREEDY = {"generation_kwargs": {"do_sample": False}, "max_steps": 1}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"))


def first_layer(trainer):
    return trainer.model.get_base_model().model.layers[0]


def copy_as_reference(trainer):
    trainer.ref_model = copy.deepcopy(trainer.model)


def distil(trainer):
    """Scores a teacher, and other ids, inside the loss."""
    teacher, own = copy.deepcopy(trainer.model).requires_grad_(False), trainer._compute_loss
    teacher.get_base_model().model.norm.weight.data *= 2

    def loss(model, inputs):
        ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"].flip(0)], dim=1)
        mask = torch.cat([inputs["prompt_mask"], torch.ones_like(inputs["completion_mask"])], dim=1)
        width, score = inputs["completion_ids"].shape[1], trainer._get_per_token_logps_and_entropies
        gap = score(model, ids, mask, width)[0] - score(teacher, ids, mask, width)[0]
        return own(model, inputs) + gap.square().mean() / 10

    trainer._compute_loss = loss


def add_hook(trainer):
    first_layer(trainer).mlp.register_forward_hook(lambda *given: given[-1].cumsum(1) / 9)


def replace_forward(trainer):
    mlp = first_layer(trainer).mlp
    mlp.forward = lambda hidden: mlp.down_proj(mlp.up_proj(hidden))


def edit_weights_on(event):
    def edit(trainer):
        def change(*_, **__):
            first_layer(trainer).mlp.up_proj.base_layer.weight.data[5:9] *= -1.5

        trainer.add_callback(type("Editing", (TrainerCallback,), {event: change})())

    return edit


def compare(model, folder, meddle=None, **settings):
    """Returns our trainer's obstacle."""
    ours, stock = (
        build(kind, model, folder, **settings) for kind in (GRPOTrainer, trl.GRPOTrainer)
    )
    for trainer in (ours, stock) if meddle else ():
        meddle(trainer)
    torch.manual_seed(0)
    actual = outcome(ours)
    replay(stock, actual["replies"])
    torch.manual_seed(0)
    expected = outcome(stock)
    assert expected["gradients"].abs().max() > 1e-3
    for part in ("gradients", "weights", "logs"):
        torch.testing.assert_close(actual[part], expected[part], rtol=1e-3, atol=5e-5)
    return ours.tree_obstacle


@pytest.mark.parametrize(
    ("meddle", "settings", "reason"),
    [
        (copy_as_reference, {"beta": 0.1}, None),
        (distil, {}, None),
        (edit_weights_on("on_step_end"), {}, None),
        (edit_weights_on("on_substep_end"), {}, None),
        (None, {"top_p": None}, None),
        (add_hook, {}, "mlp has a hook"),
        (replace_forward, {}, "mlp has been replaced"),
    ],
    ids=["reference", "teacher", "step", "substep", "top_p", "hook", "forward"],
)
@pytest.mark.slow
def test_the_update_is_trls(meddle, settings, reason, llama, tmp_path):
    obstacle = compare(llama, tmp_path, meddle, **settings)
    assert reason in obstacle if reason else obstacle is None


@pytest.mark.parametrize(
    ("family", "overrides", "reason"),
    [
        ("diffllama", {}, "diffllama"),
        ("doge", {"router_aux_loss_coef": 0.0}, "doge"),
        ("gpt2", {}, "absolute positions"),
        (
            "phi3",
            {
                "original_max_position_embeddings": 16,
                "rope_parameters": {
                    "rope_type": "longrope",
                    "rope_theta": 1e4,
                    "short_factor": [1.0] * 4,
                    "long_factor": [4.0] * 4,
                },
            },
            "longrope",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.slow
def test_a_design_that_is_not_known_to_be_safe(family, overrides, reason, tmp_path):
    model = save_tiny_model(tmp_path / "model", family, **overrides)
    assert reason in compare(model, tmp_path, disable_dropout=True, temperature=3.0)


def test_activated_lora_takes_trls_path(llama, tmp_path):
    settings = LoraConfig(
        target_modules=["q_proj"], task_type="CAUSAL_LM", alora_invocation_tokens=[9]
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(llama), settings)
    assert "activated LoRA" in build(GRPOTrainer, model, tmp_path, lora=False).tree_obstacle


def wrap_generate(trainer):
    own = trainer.model.generate
    trainer.model.generate = lambda **given: own(**given)[:, :-1]


def stop_early(trainer):
    trainer.generation_config.eos_token_id = list(range(0, 420, 2))


@pytest.mark.parametrize(
    ("meddle", "reason"),
    [
        (lambda trainer: trainer.generation_config.update(max_new_tokens=2), None),
        (stop_early, None),
        (lambda trainer: trainer.eos_token_ids.extend(range(0, 420, 2)), None),
        (wrap_generate, "generate has been replaced"),
        (lambda trainer: trainer.generation_config.update(repetition_penalty=9.0), "repetition"),
        (lambda trainer: setattr(trainer.model.generation_config, "typical_p", 0.5), "typical_p"),
    ],
    ids=["length", "stop tokens", "the trainer's stop tokens", "wrapped", "penalty", "the model's"],
)
def test_replies_follow_later_changes(meddle, reason, llama, tmp_path):
    prompts, replies = [[5, 6, 7], [8, 9], [70, 71, 72, 73]], []
    for kind in (trl.GRPOTrainer, GRPOTrainer):
        meddle(trainer := build(kind, llama, tmp_path, **GREEDY))
        replies.append(trainer._generate_single_turn(prompts, None, {}, 1)[0])
    assert replies[0] == replies[1]
    assert reason in trainer.tree_obstacle if reason else trainer.tree_obstacle is None


def test_no_top_k_means_what_it_does_to_generate(llama, tmp_path):
    trainer = build(
        GRPOTrainer, llama, tmp_path, top_k=None, temperature=50.0, max_completion_length=1
    )
    ours, stock = (
        {reply[0] for reply in kind._generate_single_turn(trainer, [[5, 6]] * 2000, None, {}, 1)[0]}
        for kind in (GRPOTrainer, trl.GRPOTrainer)
    )
    assert len(ours ^ stock) < 0.05 * len(stock) and trainer.tree_obstacle is None


def test_a_temperature_of_0_raises_as_in_trl(llama, tmp_path):
    with pytest.raises(ValueError, match="temperature"):
        build(GRPOTrainer, llama, tmp_path, temperature=0.0).train()


@pytest.mark.parametrize(
    "settings",
    [
        {"lora": False, "beta": 0.1, "bf16": True},
        {"beta": 0.1, "bf16": True},
        {"lora_dropout": 0.2},
    ],
    ids=str,
)
def test_what_is_common_stays_on_the_tree(settings, llama, tmp_path):
    trainer = build(GRPOTrainer, llama, tmp_path, **settings)
    result = outcome(trainer)
    assert trainer.tree_obstacle is None and result["gradients"].abs().max() > 1e-3
    assert result["logs"][0].get("kl", 0) < 1e-3


def test_the_update_stays_on_the_tree_with_an_outside_sampler(llama, tmp_path):
    def sample_elsewhere(trainer):
        def rollout(prompts, _):
            replies = [[70 + row % 5, 80, 1] for row in range(len(prompts))]
            ids = tiny_tokenizer()(prompts)["input_ids"]
            return {"prompt_ids": ids, "completion_ids": replies, "logprobs": None}

        trainer.rollout_func = rollout

    assert compare(llama, tmp_path, sample_elsewhere) is None


@pytest.mark.slow
def test_text_for_a_model_that_can_also_see_stays_on_the_tree(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "patch_size": 8}
    config = Gemma3Config(
        text_config=make_tiny_model("gemma3_text").config.to_dict(),
        vision_config={**vision, "image_size": 32, "num_attention_heads": 2},
        mm_tokens_per_image=4,
    )
    Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    settings = {"lora": False, "tokenizer": tiny_tokenizer(), "temperature": 3.0}
    assert compare(str(tmp_path / "model"), tmp_path, **settings) is None


@pytest.mark.slow
def test_training_leaves_nothing_of_ours_on_the_model_or_the_process(llama, tmp_path):
    def attributes(kind):
        (trainer := build(kind, llama, tmp_path)).train()
        return {(name, key) for name, part in trainer.model.named_modules() for key in vars(part)}

    expected, environment = attributes(trl.GRPOTrainer), dict(os.environ)
    assert attributes(GRPOTrainer) <= expected and dict(os.environ) == environment
