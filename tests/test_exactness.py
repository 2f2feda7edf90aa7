"""The prefix tree against stock TRL and transformers, in fp32."""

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
from guessgym.rollouts import messages_at, play
from guessgym_train import TrainConfig
from guessgym_train.loading import add_adapter
from guessgym_train.policy import ChatCodec, Policy, try_tree
from guessgym_train.preparation import make_codec, make_policy
from guessgym_train.trainer import GuessTrainer
from guessgym_train.tree.sampler import Sampling
from tiny import FAMILIES, make_tiny_model, save_tiny_model, tiny_tokenizer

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
    """Train on fixed replies, and return gradients, losses and log-probabilities."""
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
    ids = torch.tensor([[3, 5, 6, 7, 8, 1], [4, 5, 6, 7, 1, 0], [3, 5, 6, 7, 9, 1]])
    with torch.no_grad():
        scores = trainer._get_per_token_logps_and_entropies(
            trainer.model, ids, (ids > 0).long(), 2, compute_entropy=True
        )
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return torch.stack(gradients.steps), torch.tensor(losses), *scores[:2]


@pytest.mark.parametrize(
    ("family", "scenario", "ours"),
    [
        *((family, scenario, {}) for family in FAMILIES for scenario in list(SCENARIOS)[:4]),
        ("llama", "entropy", {}),
        ("llama", "plain", {"share_prefixes": False}),
        ("llama", "plain", {"skip_zero_advantage": False, "prefix_cache_mb": 0}),
        ("llama", "kl", {"tree_token_budget": 150, "prefix_cache_mb": 0.1}),
        ("llama", "plain", {"activation_checkpointing": True}),
    ],
    ids=str,
)
def test_gradients_losses_and_logprobs_equal_stock_trl(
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
        GRPOConfig(**shared, use_cpu=True, bf16=False, activation_checkpointing=False),
        Dataset.from_list([{"prompt": messages_at(env, "train", i), "index": i} for i in schedule]),
        processing_class=tiny_tokenizer(),
    )
    expected = run(stock)
    config = TrainConfig(
        **shared,
        **ours,
        init_adapter=adapter,
        dtype="float32",
        use_muon=False,
        negative_advantages=True,
        sample_candidates=False,
    )
    policy = make_policy(config, env, make_codec(config, env))
    assert policy.on_tree == config.share_prefixes
    assert expected[0].abs().amax(dim=1).min() > 1e-3
    for actual, wanted in zip(
        run(GuessTrainer(policy, env, schedule, config)), expected, strict=True
    ):
        torch.testing.assert_close(actual, wanted, rtol=1e-3, atol=2e-5)


def policies(family, likely=(), budget=2048, **overrides):
    codec, model = ChatCodec(tiny_tokenizer()), make_tiny_model(family, **overrides)
    assert try_tree(model)
    return Policy(model, codec, True, likely, budget), Policy(
        make_tiny_model(family, **overrides), codec, False
    )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("budget", [6, 2048])
def test_greedy_text_equals_generate_whatever_is_drafted(family, budget):
    expected = policies(family)[1].generate(PROMPTS, Sampling(10))
    for likely in ([], [expected[0]], [(*expected[1][:2], 9, 9, 1)], [(8, 3, 1)], expected):
        assert policies(family, likely, budget)[0].generate(PROMPTS, Sampling(10)) == expected


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0.3}, {"temperature": 1.5, "top_k": 4}, {"temperature": 0.5, "top_p": 0.6}],
    ids=str,
)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_samples_follow_the_distribution_of_generate(family, settings):
    count, prompt = 3000, PROMPTS[0]
    plain = policies(family)[1]
    tree = policies(family, plain.generate([prompt], Sampling(2)))[0]
    torch.manual_seed(0)
    ours = Counter(tree.generate([prompt] * count, Sampling(2, **settings)))
    output = plain.model.generate(
        torch.tensor([prompt] * count), do_sample=True, max_new_tokens=2, **{"top_k": 0, **settings}
    )
    theirs = Counter(tuple(row[:1] if row[0] == 1 else row) for row in output[:, -2:].tolist())
    common = [reply for reply, seen in (ours + theirs).items() if seen >= 20]
    table = [[counts[reply] for reply in common] for counts in (ours, theirs)]
    if sum(map(sum, table)) < 2 * count:
        table = [[*row, count - sum(row)] for row in table]
    assert len(common) > 3 and stats.chi2_contingency(table).pvalue > 0.001


def test_restricted_sampling_renormalises_at_each_fork():
    candidates = [(30, 31, 40, 1), (30, 31, 41, 42, 1), (30, 32, 1)]
    tree, plain = policies("llama", candidates, initializer_range=0.1)

    def share(prefix, chosen, other):
        return (
            plain.model(torch.tensor([PROMPTS[0] + prefix]))
            .logits[0, -1, [chosen, other]]
            .softmax(0)[0]
            .item()
        )

    first, second = share((30,), 31, 32), share((30, 31), 40, 41)
    torch.manual_seed(0)
    seen = Counter(tree.generate([PROMPTS[0]] * 5000, Sampling(8, 1.0, restricted=True)))
    assert [seen[c] / 5000 for c in candidates] == pytest.approx(
        [first * second, first * (1 - second), 1 - first], abs=0.025
    )


@pytest.mark.parametrize(
    ("family", "overrides", "reason"),
    [
        ("mistral", {"sliding_window": 4}, "sliding window"),
        ("gemma3_text", {"sliding_window": 4}, "sliding window"),
        ("lfm2", {"layer_types": ["conv", "full_attention", "conv"]}, "recurrent"),
        ("bloom", {}, "attention"),
    ],
)
def test_other_architectures_fall_back_and_say_so_once(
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
        assert "reward" in train(config)["stages"]["grpo"]
    [said] = [str(w.message) for w in caught if "Not sharing prefixes" in str(w.message)]
    assert reason in said
