"""The recipe and the prefix tree against stock TRL and transformers, in fp32."""

import json
import statistics
from collections import Counter

import gymnasium
import pytest
import torch
from datasets import Dataset
from peft import PeftModel
from scipy import stats
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from guessgym import DataWarning
from guessgym_train import TrainConfig
from guessgym_train.engine.base import ReplySet, Sampling
from guessgym_train.engine.plain import PlainEngine
from guessgym_train.engine.tree.engine import TreeEngine
from guessgym_train.models.codec import ChatCodec
from guessgym_train.models.loading import add_adapter
from guessgym_train.models.policy import choose_engine
from recipe_parts import episode_trainer
from samples import messages_at, play
from tiny import DEVICE, FAMILIES, make_tiny_model, save_tiny_model, tiny_tokenizer

SCHEDULE = list(range(0, 48, 3))
PROMPTS = [(5, 6, 7, 8), (5, 6, 7), (5, 6, 9, 10, 11), tuple(range(20, 170)), (5, 6, 7, 8)]
SCENARIOS = {
    "plain": {},
    "accumulation": {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4},
    "kl": {"beta": 0.1, "temperature": 0.7},
    "iterations": {"num_iterations": 3},
    "entropy": {"entropy_coef": 0.1, "loss_type": "grpo"},
}


class UnevenReward(gymnasium.Wrapper):
    """Gives a random model advantages, except in every second group."""

    def reset(self, *, seed=None, options=None):
        self.index = options["index"]
        return super().reset(seed=seed, options=options)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(self.index % 2 * (sum(action.encode()) % 4)), *rest


class Gradients(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.steps.append(
            torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
        )


def save_random_adapter(folder, model_folder):
    model = add_adapter(AutoModelForCausalLM.from_pretrained(model_folder), 4, 8, None, 2, None)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)
    model.save_pretrained(folder)
    return str(folder)


def run(trainer):
    """Train on fixed replies, and return the gradients and losses."""
    replies = torch.Generator().manual_seed(0)

    def fixed_replies(prompt_ids, *_):
        lengths = torch.randint(0, 5, (len(prompt_ids),), generator=replies).tolist()
        return (
            [[*torch.randint(70, 73, (n,), generator=replies).tolist(), 1] for n in lengths],
            None,
            None,
        )

    trainer._generate_single_turn = fixed_replies
    trainer.add_callback(gradients := Gradients())
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return torch.stack(gradients.steps), torch.tensor(losses)


@pytest.mark.parametrize(
    ("family", "scenario", "ours"),
    [
        *(("llama", scenario, {}) for scenario in SCENARIOS),
        *((family, "plain", {}) for family in ("gpt2", "gemma3_text", "gemma4_text")),
        ("llama", "plain", {"share_prefixes": False}),
        ("llama", "plain", {"skip_zero_advantage": False, "prefix_cache_mb": 0}),
        ("llama", "kl", {"tree_token_budget": 150, "prefix_cache_mb": 0.1}),
        ("llama", "plain", {"activation_checkpointing": True}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_the_recipes_gradients_and_losses_equal_stock_trl(
    tmp_path, task_arguments, family, scenario, ours
):
    model_folder = save_tiny_model(tmp_path / "model", family)
    adapter = save_random_adapter(tmp_path / "adapter", model_folder)
    env = UnevenReward(gymnasium.make("CzechBeer-v0", **task_arguments["CzechBeer-v0"]))
    schedule = SCHEDULE
    if family == "gpt2":  # TRL's left padding shifts absolute positions, so it gets none here
        lengths = [
            len(ChatCodec(tiny_tokenizer()).prompt(messages_at(env, "train", i))) for i in range(72)
        ]
        schedule = [i for i, length in enumerate(lengths) if length == statistics.mode(lengths)][
            :12
        ]
    shared = {
        "output_dir": str(tmp_path / "out"),
        "max_steps": 3,
        "num_generations": 4,
        "per_device_train_batch_size": 16,
        "max_completion_length": 6,
        "optim": "sgd",
        "learning_rate": 0.05,
        "warmup_steps": 0,
        "logging_steps": 1,
        "scale_rewards": "group",
        "save_strategy": "no",
        "report_to": "none",
        "disable_dropout": True,
        "disable_tqdm": True,
        "shuffle_dataset": False,
        "use_cpu": DEVICE == "cpu",
        **SCENARIOS[scenario],
    }

    def reward(completions, index, **_):
        return [
            play(env, "train", i, c[0]["content"]).reward
            for i, c in zip(index, completions, strict=True)
        ]

    stock = GRPOTrainer(
        PeftModel.from_pretrained(
            AutoModelForCausalLM.from_pretrained(model_folder), adapter, is_trainable=True
        ),
        reward,
        GRPOConfig(**shared, bf16=False, activation_checkpointing=False),
        Dataset.from_list([{"prompt": messages_at(env, "train", i), "index": i} for i in schedule]),
        processing_class=tiny_tokenizer(),
    )
    expected = run(stock)
    config = TrainConfig(
        **shared,
        **ours,
        model_name_or_path=model_folder,
        init_adapter=adapter,
        dtype="float32",
        use_muon=False,
        negative_advantages=True,
        sample_candidates=False,
    )
    trainer = episode_trainer(config, env, schedule)
    assert isinstance(trainer.policy.engine, TreeEngine) == config.share_prefixes
    steps_with_a_gradient = (expected[0].abs().amax(dim=1) > 1e-3).sum()
    assert steps_with_a_gradient >= 2  # In a step, all groups may have equal rewards by chance.
    for actual, wanted in zip(run(trainer), expected, strict=True):
        torch.testing.assert_close(actual, wanted, rtol=1e-3, atol=2e-5)


def engines(family, likely=(), budget=2048, **overrides):
    tree = choose_engine(make_tiny_model(family, **overrides).to(DEVICE), likely, budget)
    assert isinstance(tree, TreeEngine)
    return tree, PlainEngine(make_tiny_model(family, **overrides).to(DEVICE), 2048)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("budget", [6, 2048])
@pytest.mark.slow
def test_greedy_text_equals_generate_whatever_is_drafted(family, budget):
    expected = engines(family)[1].sample(PROMPTS, Sampling(10, [1]))
    for likely in ([], [expected[0]], [(*expected[1][:2], 9, 9, 1)], [(8, 3, 1)], expected):
        assert engines(family, likely, budget)[0].sample(PROMPTS, Sampling(10, [1])) == expected


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0.3}, {"temperature": 1.5, "top_k": 4}, {"temperature": 0.5, "top_p": 0.6}],
    ids=str,
)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_samples_follow_the_distribution_of_generate(family, settings):
    count, prompt = 3000, PROMPTS[0]
    plain = engines(family)[1]
    tree = engines(family, plain.sample([prompt], Sampling(2, [1])))[0]
    torch.manual_seed(0)
    ours = Counter(tree.sample([prompt] * count, Sampling(2, [1], **settings)))
    output = plain.model.generate(
        torch.tensor([prompt] * count, device=DEVICE),
        do_sample=True,
        max_new_tokens=2,
        **{"top_k": 0, **settings},
    )
    theirs = Counter(tuple(row[:1] if row[0] == 1 else row) for row in output[:, -2:].tolist())
    common = [reply for reply, seen in (ours + theirs).items() if seen >= 20]
    table = [[counts[reply] for reply in common] for counts in (ours, theirs)]
    if sum(map(sum, table)) < 2 * count:
        table = [[*row, count - sum(row)] for row in table]
    assert len(common) > 3 and stats.chi2_contingency(table).pvalue > 0.001


def test_restricted_sampling_renormalises_at_each_fork():
    candidates = [(30, 31, 40, 1), (30, 31, 41, 42, 1), (30, 32, 1)]
    tree, plain = engines("llama", candidates, initializer_range=0.1)

    def share(prefix, chosen, other):
        return (
            plain.model(torch.tensor([PROMPTS[0] + prefix], device=DEVICE))
            .logits[0, -1, [chosen, other]]
            .softmax(0)[0]
            .item()
        )

    first, second = share((30,), 31, 32), share((30, 31), 40, 41)
    torch.manual_seed(0)
    seen = Counter(
        tree.sample([PROMPTS[0]] * 5000, Sampling(8, [1], 1.0), [ReplySet(candidates)] * 5000)
    )
    assert [seen[c] / 5000 for c in candidates] == pytest.approx(
        [first * second, first * (1 - second), 1 - first], abs=0.025
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "overrides", "reason"),
    [
        (
            "qwen3_5_text",
            {"layer_types": ["linear_attention"] * 2 + ["full_attention"]},
            "recurrent",
        ),
        ("bloom", {}, "attention"),
    ],
)
def test_other_architectures_keep_the_recipe_off_the_tree_and_say_so_once(
    tmp_path, task_arguments, family, overrides, reason
):
    from guessgym_train import train

    config = TrainConfig(
        model_name_or_path=save_tiny_model(tmp_path / "model", family, **overrides),
        env_args=json.dumps(task_arguments["CzechBeer-v0"]),
        output_dir=str(tmp_path / "run"),
        max_steps=1,
        format_warmup_steps=1,
        prompts_per_step=1,
        max_eval_examples=2,
        report_to="none",
    )
    with pytest.warns(DataWarning) as caught:
        train(config)
    history = json.loads((tmp_path / "run/history.json").read_text())["history"]
    # An untrained model names a label only if it samples among the candidates.
    assert [p["train/names_a_label"] for p in history if "train/reward" in p] == [1]
    [said] = [str(w.message) for w in caught if "Not sharing prefixes" in str(w.message)]
    assert reason in said
