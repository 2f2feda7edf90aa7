"""The real `vf-eval` of both verifiers versions, against Gymnasium and the trainer."""

import json
import os
import subprocess
import tomllib

import pytest

from guessgym.env import GuessEnv
from loopback import completion, prompt_of
from recipe_parts import episode_trainer, next_batch
from samples import (
    BIN,
    ROOT,
    VERIFIERS_IDS,
    beer_rows,
    messages_at,
    play,
    read_jsonl,
    write_jsonl,
    write_photos,
)

pytestmark = pytest.mark.slow

COUNT = 4


@pytest.fixture
def shell(tmp_path):
    def run(*command):
        environment = {**os.environ, "HOME": str(tmp_path), "TEST_KEY": "unused"}
        result = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout + result.stderr

    return run


def scripted(env, split):
    """Prompts with replies that are right, wrong, unreadable, and right after reasoning."""
    task, examples = env.task, env.task.examples(split)
    replies = [
        task.gold_reply(examples[0]),
        task.reply("3"),
        "no tag",
        f"<think>hm</think><{task.answer_tag}>{examples[3].answer}</{task.answer_tag}>",
    ]
    return {
        messages_at(env, split, i)[-1]["content"]: play(env, split, i, r)
        for i, r in enumerate(replies)
    }


def serve(server, expected):
    def respond(request):
        reply = expected[prompt_of(request)].reply
        if reply.startswith("<think>hm"):
            return completion(reply.partition("</think>")[2], reasoning_content="hm")
        return reply

    server.respond = respond


def taskset_flags(arguments, prefix):
    return [
        part
        for name, v in arguments.items()
        for part in (f"{prefix}.{name}", v if isinstance(v, str) else json.dumps(v))
    ]


@pytest.fixture
def vf_eval(shell, server, tmp_path):
    """Each rollout's reward and metrics."""

    def run(task_id, arguments, count=COUNT):
        flags = ["-m", "m", "-n", str(count), "-r", "1", "--no-push", "-o", "v1"]
        flags += ["--client.base-url", server.url, "--client.api-key-var", "TEST_KEY"]
        shell(BIN / "vf-eval", task_id, *flags, *taskset_flags(arguments, "--env.taskset"))
        episodes = read_jsonl(next(tmp_path.glob("v1/**/traces.jsonl")))
        assert all(episode["ok"] for episode in episodes)
        return [
            (sum(r["score"] * r["weight"] for r in t["rewards"].values() if r), t["metrics"])
            for episode in episodes
            for t in episode["traces"]
        ]

    return run


@pytest.fixture
def legacy_vf_eval(shell, server, legacy_bin, tmp_path):
    def run(task_id, arguments, count=COUNT):
        flags = ["-m", "m", "-n", str(count), "-r", "1", "-a", json.dumps(arguments), "-s"]
        flags += ["-b", server.url, "-k", "TEST_KEY", "--disable-tui", "--disable-env-server"]
        shell(legacy_bin / "vf-eval", task_id, *flags, "-o", "legacy")
        results = read_jsonl(next(tmp_path.glob("legacy/**/results.jsonl")))
        return [(result["reward"], result["metrics"]) for result in results]

    return run


@pytest.fixture(params=["vf_eval", "legacy_vf_eval"])
def either_vf_eval(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize(
    ("name", "either_vf_eval"),
    [
        *[(name, "vf_eval") for name in VERIFIERS_IDS if "Hints" not in name],
        ("CzechBeer-v0", "legacy_vf_eval"),
    ],
    indirect=["either_vf_eval"],
)
def test_vf_eval_agrees_with_gymnasium(name, either_vf_eval, task_arguments, server):
    env = GuessEnv(VERIFIERS_IDS[name], **task_arguments[name])
    serve(server, expected := scripted(env, "eval"))

    def ordered(results):
        return sorted((r, [metrics[n] for n in env.task.weights]) for r, metrics in results)

    scored = either_vf_eval(VERIFIERS_IDS[name], task_arguments[name])
    assert ordered(scored) == ordered((r.reward, r.metrics) for r in expected.values())


def test_vf_eval_plays_the_hint_game_turn_by_turn(either_vf_eval, task_arguments, server):
    arguments = task_arguments["CzechBeerHints-v0"]
    env = GuessEnv("czech-beer-hints", **arguments)
    replies = [
        "<ask>more</ask>",
        "<ask>more</ask>",
        env.task.gold_reply(env.task.examples("eval")[0]),
    ]
    server.respond = lambda request: replies[len(request["messages"]) // 2]
    [(reward, metrics)] = either_vf_eval("czech-beer-hints", arguments, 1)
    assert (reward, metrics["hints"]) == (1.25, 2)
    said = [message["content"] for message in server.requests[-1]["messages"]]
    assert said == [turn["content"] for turn in play(env, "eval", 0, *replies).transcript[:5]]


@pytest.mark.parametrize(("given", "size"), [({}, 30), ({"eval_size": 40}, 40)])
def test_vf_eval_tells_a_given_eval_size_from_the_default(given, size, vf_eval, tmp_path):
    arguments = {"dataset_path": write_jsonl(tmp_path / "a.jsonl", beer_rows(20)), **given}
    assert len(vf_eval("czech-beer-hints", arguments, 50)) == size


def test_vf_eval_shows_the_photo(either_vf_eval, server, tmp_path):
    arguments = {"images_dir": write_photos(tmp_path / "photos")}
    env = GuessEnv("guessgym-classify-images", **arguments)
    server.respond = lambda request: env.task.gold_reply(env.task.examples("eval")[0])
    assert either_vf_eval("guessgym-classify-images", arguments, 1)[0][1]["exact_match"] == 1
    sent, shown = (
        m[0]["content"][1] for m in (server.requests[0]["messages"], messages_at(env, "eval", 0))
    )
    assert sent["image_url"]["url"] == shown["image_url"]["url"]


@pytest.mark.parametrize("name", VERIFIERS_IDS)
def test_the_trainer_agrees_with_gymnasium(name, task_arguments, quick):
    env = GuessEnv(VERIFIERS_IDS[name], **task_arguments[name])
    config = quick(num_generations=2, prompts_per_step=COUNT, sample_candidates=False)
    trainer = episode_trainer(config, env, range(COUNT))
    expected = [rollout for rollout in scripted(env, "train").values() for _ in range(2)]
    trainer.sample = lambda *_: [trainer.policy.codec.reply(r.reply) for r in expected]
    next_batch(trainer)
    assert trainer.rollouts == expected
    logged = list(trainer._logs["rewards"]["env_reward"])
    assert logged == pytest.approx([rollout.reward for rollout in expected])


@pytest.mark.parametrize("split", ["train", "eval"])
def test_each_prime_rl_entry_yields_its_own_split(split):
    from verifiers.v1.utils import loaders

    entry = tomllib.loads((ROOT / "configs/prime_rl.toml").read_text())
    [source] = entry["orchestrator"][split]["source"]
    tasks = loaders.load_environment(loaders.resolve_env_config(source["env"])).taskset
    examples = GuessEnv("czech-beer-brand-name").task.examples(split)
    assert [task.data.id for task in tasks] == [example.id for example in examples]


def test_vf_validate(task_arguments, shell, tmp_path):
    name = "CzechBeer-v0"
    flags = taskset_flags(task_arguments[name], "--taskset")
    shell(
        BIN / "vf-validate",
        VERIFIERS_IDS[name],
        "--runtime.type",
        "subprocess",
        "-n",
        "3",
        "-o",
        "out",
        *flags,
    )
    results = read_jsonl(next(tmp_path.glob("out/**/results.jsonl")))
    assert [result["valid"] for result in results] == [True] * 3


def test_the_documented_legacy_command_runs_without_torch(server, shell, legacy_bin):
    server.respond = lambda r: (
        f"<word_count>{len(prompt_of(r).splitlines()[-1].split())}</word_count>"
    )
    flags = [
        "-m",
        "M",
        "-n",
        "20",
        "-r",
        "3",
        "-t",
        "1024",
        "-T",
        "0.7",
        "-a",
        '{"num_examples": 200, "seed": 123}',
    ]
    assert "1.300" in shell(
        legacy_bin / "vf-eval", "word_count", *flags, "-b", server.url, "-k", "TEST_KEY"
    )
    assert len(server.requests) == 60
    assert (
        shell(
            legacy_bin / "python", "-c", "import importlib.util as u; print(u.find_spec('torch'))"
        )
        == "None\n"
    )
