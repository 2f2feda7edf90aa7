"""Comparing the tree's log-probabilities and gradients with those of transformers' own pass."""

import copy

import torch
from peft import LoraConfig, get_peft_model

from guessgym_train.engine.base import Sampling
from guessgym_train.engine.tree.engine import TreeEngine
from tiny import DEVICE, make_tiny_model

PROMPTS = [tuple(range(20, 100)) + ending for ending in [(5,), (5, 6), (7, 8, 9)]] * 4
ADAPTERS = {
    "none": None,
    "everywhere": {"target_modules": "all-linear"},
    "uneven": {"target_modules": ["q_proj", "v_proj", "up_proj"], "rank_pattern": {"v_proj": 2}},
    "with biases": {"target_modules": "all-linear", "bias": "all", "use_rslora": True},
    "DoRA": {"target_modules": "all-linear", "use_dora": True},
}


def adapted(family="llama", adapter="everywhere", dtype=torch.float32, **sizes):
    """Return a tiny model in training, with no weight left at a value that would hide a fault."""
    model = make_tiny_model(family, initializer_range=0.1, **sizes).to(dtype)
    if ADAPTERS[adapter]:
        model = get_peft_model(model, LoraConfig(r=4, **ADAPTERS[adapter]))
    return perturbed(model)


def perturbed(model):
    for name, weight in model.named_parameters():
        if "lora_B" in name or "norm" in name or "bias" in name:
            weight.data += 0.1 * torch.randn(weight.shape)
    return model.to(DEVICE).train()


def gradient(model, logprobs):
    loss = logprobs @ torch.linspace(-1, 2, len(logprobs), device=DEVICE)
    parts = torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])
    return torch.cat([part.flatten() for part in parts]).float()


def own_logits(model, prompt, reply):
    """Return the logits before each token of the reply, by transformers' own pass."""
    ids = torch.tensor([prompt + reply[:-1]], device=DEVICE)
    with torch.autocast(DEVICE, enabled=False):
        return model(input_ids=ids, use_cache=False).logits[0, -len(reply) :]


def errors(
    model, update_budget=1024, tree_budget=1024, prompts=PROMPTS, tokens=6, frozen_cache_mb=0
):
    """Sample and score on the tree, and return the errors of log-probabilities and gradient."""
    plain = copy.deepcopy(model).float()
    engine = TreeEngine(model, 1024, frozen_cache_mb=frozen_cache_mb)
    engine.reset(update_budget)
    pairs = list(zip(prompts, engine.sample(prompts, Sampling(tokens, (), 1)), strict=True))
    engine.token_budget = tree_budget
    ours = engine.score(pairs).logprobs
    theirs = torch.cat(
        [
            own_logits(plain, prompt, reply).log_softmax(dim=-1)[range(len(reply)), reply]
            for prompt, reply in pairs
        ]
    )
    with torch.autocast(DEVICE, enabled=False):
        actual = gradient(model, ours)
        expected = gradient(plain, theirs)
    return (ours - theirs).abs().max(), (actual - expected).norm() / expected.norm()
