"""What all tasks on text promise."""

import json
import math
import random
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st

from guessgym import InputError
from guessgym.task import fingerprints_of
from samples import VERIFIERS_IDS, play

MAXIMUM = {
    "WordCount-v0": 1.3,
    "NighttimeLights-v0": 1.2,
    "SpamDetection-v0": 1.0,
    "FutureXPast-v0": 1.2,
}
PIECES = ["<think>", "</think>", "<answer>", "</answer>", "<guess>", "</guess>", "<word_count>"]
PIECES += [
    "</word_count>",
    "Kozel",
    "spam",
    "A",
    ",",
    "[",
    "]",
    "'",
    "1e999",
    "[1" + "0" * 400 + "+1j]",
    "-",
    "9" * 5000,
    "\ud800",
    "٣",
]
replies = st.lists(st.sampled_from(PIECES) | st.text(max_size=6), max_size=12).map("".join)


@pytest.fixture(scope="module", params=VERIFIERS_IDS)
def make(request, task_arguments):
    return lambda **extra: gymnasium.make(request.param, **task_arguments[request.param], **extra)


@pytest.fixture(scope="module")
def env(make):
    return make(split="eval")


def test_check_env_passes_without_warnings(make):
    with warnings.catch_warnings(action="error"):
        check_env(make().unwrapped)


def test_same_arguments_give_same_episodes_and_touch_no_global_generator(make):
    before = random.getstate(), np.random.get_state()[1].tolist()
    first, second = make(), make()
    assert [first.reset(seed=n) for n in range(5)] == [second.reset(seed=n) for n in range(5)]
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
    assert make(seed=1).unwrapped.task.data_hash() != first.unwrapped.task.data_hash()


def test_gold_reply_earns_the_maximum(env):
    task = env.unwrapped.task
    for index, example in enumerate(task.examples("eval")):
        rollout = play(env, "eval", index, task.gold_reply(example))
        assert rollout.metrics[task.success_metric] == rollout.metrics[task.format_metric] == 1
        assert rollout.reward == pytest.approx(MAXIMUM.get(env.spec.id, task.max_reward(example)))


def test_reset_info_holds_the_prompt_and_no_answer(env):
    prompt, info = env.reset(options={"index": 1})
    assert set(info) == {"id", "index", "level", "messages"}
    assert info["messages"][-1]["content"] in prompt
    answer = env.step("")[4]["answer"]
    assert answer and answer not in (info["id"], info["level"])
    assert len(answer) < 3 or answer.casefold() not in info["id"].casefold()


def test_splits_do_not_overlap(env):
    train, held_out = (env.unwrapped.task.examples(split) for split in ("train", "eval"))
    assert train and held_out
    for key in ("id", "cluster", "text"):
        assert {getattr(e, key) for e in train}.isdisjoint(getattr(e, key) for e in held_out)
    known = {each for example in train for each in fingerprints_of(example)}
    assert all(known.isdisjoint(fingerprints_of(example)) for example in held_out)


def test_an_episode_is_one_step_with_a_string(make):
    env = make(render_mode="ansi")
    prompt, _ = env.reset(seed=0)
    with pytest.raises(TypeError):
        env.unwrapped.step(3)
    _, _, terminated, truncated, info = env.step("?")
    assert (terminated, truncated) == (True, False)
    assert set(json.loads(json.dumps(info))) == {"metrics", "answer", "guess", "level"}
    assert prompt in env.render() and "wrong" in env.render()
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step("?")
    with pytest.raises(IndexError):
        env.reset(options={"index": env.unwrapped.num_examples})


def test_unknown_argument_suggests_the_nearest(make):
    with pytest.raises(InputError, match="Did you mean 'seed'"):
        make(sead=1)


@given(reply=replies, wrap=st.booleans())
@pytest.mark.slow
def test_any_string_scores_within_range(env, reply, wrap):
    task = env.unwrapped.task
    rollout = play(env, "eval", 0, task.reply(reply) if wrap else reply)
    assert -0.1 <= rollout.reward <= task.max_reward(task.examples("eval")[0])
    assert set(rollout.metrics) - {"names_a_label"} == set(task.weights)
    assert all(math.isfinite(value) for value in rollout.metrics.values())


@given(seed=st.integers(), joiner=st.sampled_from([", ", " or ", " ", "\n", "/"]))
def test_listing_answers_never_beats_giving_one(env, seed, joiner):
    task, rng = env.unwrapped.task, random.Random(seed)
    example = rng.choice(task.examples("eval"))
    answers = list({example.answer, *task.blind_answers(example, rng)})
    answers = rng.sample(sorted(answers), rng.randint(2, len(answers)))
    listed = task.score(example, task.reply(joiner.join(answers))).reward
    tagged = task.score(example, "".join(map(task.reply, answers))).reward
    last_alone = task.score(example, task.reply(answers[-1])).reward
    assert listed <= last_alone and tagged == last_alone


@pytest.mark.parametrize(
    "piece", ["<think>", "<answer>", "<guess>", "</think>", "<", "1,", "[", "a\u0301\u0316"]
)
@pytest.mark.slow
def test_a_megabyte_of_unclosed_tags_is_wrong(env, piece):
    # In quadratic time this would never end.
    task, flood = env.unwrapped.task, piece * (2**20 // len(piece))
    for reply in (flood, task.reply(flood)):
        assert play(env, "eval", 0, reply).metrics[task.success_metric] < 0.01
