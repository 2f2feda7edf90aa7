"""The likelihood objective's estimator against exact enumeration."""

import gymnasium
import pytest
import torch

from recipe_parts import episode_trainer, gradient, next_batch
from samples import messages_at, play

pytestmark = pytest.mark.filterwarnings("ignore::guessgym.DataWarning")


def logprob(trainer, messages, reply):
    """Over the whole vocabulary, by the model's ordinary forward pass."""
    prompt, tokens = trainer.policy.codec.prompt(messages), trainer.policy.codec.reply(reply)
    logits = trainer.model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(tokens)), tokens].sum()


def estimate(trainer):
    """The step's gradient, without TRL's division by the batch's tokens."""
    batch = next_batch(trainer)
    scale = batch["num_items_in_batch"] / trainer.num_generations
    return -gradient(trainer, trainer.compute_loss(trainer.model, batch)) * scale


def assert_alike(estimated, exact, tolerance):
    assert exact.norm() > 0 and (estimated - exact).norm() <= tolerance * exact.norm()


@pytest.fixture
def config(quick, trained_run):
    start = {"init_adapter": str(trained_run), "dtype": "float32", "prefix_cache_mb": 0}
    return lambda **settings: quick(**start, **settings)


@pytest.mark.parametrize("trained", [False, True], ids=["untrained", "every prompt solved"])
def test_with_exploration_it_is_the_gradient_of_the_rewarded_log_likelihood(
    trained, quick, config, task_arguments
):
    env = gymnasium.make("CzechBeer-v0", **task_arguments["CzechBeer-v0"])
    task, settings = env.unwrapped.task, config() if trained else quick(dtype="float32")
    trainer = episode_trainer(settings, env, [0, 1, 2])
    exact = sum(
        rollout.reward * logprob(trainer, messages_at(env, "train", index), rollout.reply)
        for index in range(3)
        for rollout in (play(env, "train", index, task.reply(c)) for c in task.candidates)
        if rollout.metrics["brand_exact_match"]
    )
    assert_alike(estimate(trainer), gradient(trainer, exact), 2e-3)


@pytest.mark.slow
def test_without_it_a_prompt_counts_as_often_as_its_answer_is_sampled(quick, task_arguments):
    env = gymnasium.make("CzechBeer-v0", **task_arguments["CzechBeer-v0"])
    task, draws = env.unwrapped.task, 600
    settings = {"explore_failed_groups": False, "num_generations": 2, "prompts_per_step": draws}
    trainer = episode_trainer(quick(dtype="float32", **settings), env, [0])
    messages, gold = messages_at(env, "train", 0), task.gold_reply(task.examples("train")[0])
    with torch.no_grad():  # the candidates fork at one token
        replies = [trainer.policy.codec.reply(task.reply(answer)) for answer in task.candidates]
        fork = next(n for n, tokens in enumerate(zip(*replies, strict=False)) if len({*tokens}) > 1)
        opening = trainer.policy.codec.prompt(messages) + replies[0][:fork]
        logits = trainer.model(torch.tensor([opening])).logits[0, -1]
        shares = logits[[reply[fork] for reply in replies]].softmax(0)
        chance = shares[replies.index(trainer.policy.codec.reply(gold))]
    found, reward = 1 - (1 - chance) ** 2, play(env, "train", 0, gold).reward
    exact = gradient(trainer, found * reward * logprob(trainer, messages, gold))
    torch.manual_seed(0)
    assert_alike(estimate(trainer) / draws, exact, 3 * ((1 - found) / found / draws) ** 0.5)


@pytest.mark.parametrize(("annealing", "power"), [(0, 1), (0.5, 0)])
def test_with_several_right_episodes_they_share_the_weight(
    annealing, power, config, task_arguments
):
    env = gymnasium.make("CzechBeerHints-v0", **task_arguments["CzechBeerHints-v0"])
    task, ask = env.unwrapped.task, "<ask>more</ask>"
    trainer = episode_trainer(config(prompts_per_step=1, annealing=annealing), env, [0])
    gold, logprobs, rewards = task.gold_reply(task.examples("train")[0]), [], []
    for hints in range(4):
        _, info = env.reset(options={"index": 0})
        logprobs.append(0)
        for reply in [ask] * hints + [gold]:
            logprobs[-1] += logprob(trainer, info["messages"], reply)
            _, reward, _, _, info = env.step(reply)
        rewards.append(reward)
    logprobs = torch.stack(logprobs)
    exact = (torch.tensor(rewards) * (power * logprobs.detach()).softmax(0) * logprobs).sum()
    assert_alike(estimate(trainer), gradient(trainer, exact), 0.03)
