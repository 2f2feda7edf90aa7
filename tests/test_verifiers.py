"""The real `vf-eval` of both verifiers versions, against Gymnasium and the trainer."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from guessgym.env import GuessEnv
from guessgym.rollouts import messages_at, play
from guessgym_train import TrainConfig
from guessgym_train.preparation import make_codec, make_policy
from guessgym_train.trainer import GuessTrainer
from loopback import completion, prompt_of
from samples import BIN, VERIFIERS_IDS, read_jsonl

COUNT = 4


@pytest.fixture
def legacy_bin():
    if not (folder := os.environ.get("GUESSGYM_LEGACY_VENV")):
        pytest.skip("GUESSGYM_LEGACY_VENV is not set")
    return Path(folder).resolve() / "bin"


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


@pytest.mark.parametrize("name", VERIFIERS_IDS)
def test_gymnasium_both_adapters_and_the_trainer_agree(
    name, task_arguments, server, shell, legacy_bin, tmp_path, tiny_model
):
    task_id, arguments = VERIFIERS_IDS[name], task_arguments[name]
    env = GuessEnv(task_id, **arguments)
    serve(server, expected := scripted(env, "eval"))
    wanted = sorted((r.reward, sorted(r.metrics.items())) for r in expected.values())

    shell(
        *(
            BIN / "vf-eval",
            task_id,
            "-m",
            "m",
            "-n",
            str(COUNT),
            "-r",
            "1",
            "--no-push",
            "-o",
            "v1",
        ),
        *("--client.base-url", server.url, "--client.api-key-var", "TEST_KEY"),
        *taskset_flags(arguments, "--env.taskset"),
    )
    episodes = read_jsonl(next(tmp_path.glob("v1/**/traces.jsonl")))
    traces = [trace for episode in episodes for trace in episode["traces"]]
    assert all(episode["ok"] for episode in episodes)
    rewards = [
        sum(t["rewards"][n]["score"] * t["rewards"][n]["weight"] for n in env.task.weights)
        for t in traces
    ]
    assert (
        sorted((r, sorted(t["metrics"].items())) for r, t in zip(rewards, traces, strict=True))
        == wanted
    )

    shell(
        *(
            legacy_bin / "vf-eval",
            task_id,
            "-m",
            "m",
            "-n",
            str(COUNT),
            "-r",
            "1",
            "-a",
            json.dumps(arguments),
        ),
        *(
            "-b",
            server.url,
            "-k",
            "TEST_KEY",
            "-s",
            "-o",
            "legacy",
            "--disable-tui",
            "--disable-env-server",
        ),
    )
    results = read_jsonl(next(tmp_path.glob("legacy/**/results.jsonl")))
    assert (
        sorted(
            (r["reward"], sorted((n, r["metrics"][n]) for n in env.task.weights)) for r in results
        )
        == wanted
    )

    config = TrainConfig(
        model_name_or_path=tiny_model,
        output_dir=str(tmp_path / "run"),
        num_generations=2,
        prompts_per_step=COUNT,
        sample_candidates=False,
        report_to="none",
    )
    policy = make_policy(config, env, make_codec(config, env))
    on_train = [rollout for rollout in scripted(env, "train").values() for _ in range(2)]
    policy.generate = lambda prompts, sampling: [policy.codec.reply(r.reply) for r in on_train]
    trainer = GuessTrainer(policy, env, range(COUNT), config)
    trainer.model.train()
    trainer._generate_and_score_completions(
        [trainer.train_dataset[n // 2] for n in range(2 * COUNT)]
    )
    assert trainer.rollouts == on_train
    assert list(trainer._logs["rewards"]["env_reward"]) == pytest.approx(
        [r.reward for r in on_train]
    )


@pytest.mark.parametrize("name", VERIFIERS_IDS)
def test_vf_validate(name, task_arguments, shell, tmp_path):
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
