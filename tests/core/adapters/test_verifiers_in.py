"""Other people's verifiers environments, under the real package in both versions."""

import json
import os
import subprocess
import sysconfig

import pytest

from guessgym_train.runs.folder import RunFolder
from loopback import completion
from samples import BIN, ROOT, read_jsonl

pytestmark = pytest.mark.slow

FOREIGN = ROOT / "tests/support/foreign"
PYTHONPATH = f"{FOREIGN}:{os.environ['PYTHONPATH']}"


@pytest.fixture(params=["new_style", "old_style"])
def guessgym(request, tmp_path, monkeypatch, cli):
    """Runs a command on the env. verifiers 0.3 borrows torch from this installation."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.syspath_prepend(FOREIGN)
    old = request.param == "old_style"
    folder = request.getfixturevalue("legacy_bin") if old else BIN
    monkeypatch.chdir(tmp_path)
    start = f"import sys; sys.path.append({sysconfig.get_path('purelib')!r}); "
    start += "from guessgym_cli import main; sys.exit(main())"

    def run(command, kind, *flags, **more):
        arguments = ["--env"] * (command == "train") + [f"verifiers/{request.param}"]
        arguments += ["--env_args", json.dumps({"kind": kind, **more}), *map(str, flags)]
        if not old and kind != "raising":  # in this process, which saves importing it all again
            return subprocess.CompletedProcess(arguments, *cli(command, *arguments))
        environment = {**os.environ, "PYTHONPATH": PYTHONPATH}
        options = {"capture_output": True, "text": True, "timeout": 200, "cwd": tmp_path}
        line = [folder / "python", "-c", start, command, *arguments]
        return subprocess.run(line, env=environment, **options)

    return run


@pytest.mark.parametrize(("kind", "turns"), [("single", 1), ("long", 20)])
def test_it_is_played_and_scored_by_its_own_rubric(guessgym, kind, turns, server, tmp_path):
    def every_second_number(request):
        number = int(request["messages"][1]["content"].split()[-1])
        return "no" if number % 2 else str(number)

    server.respond = every_second_number
    result = guessgym("eval", kind, "-m", "m", "-b", server.url, "-o", "saved")
    assert result.returncode == 0, result.stderr
    rollouts = read_jsonl(tmp_path / "saved/rollouts.jsonl")
    assert {r["reward"] for r in rollouts} == {0, 1} and len(server.requests) == 4 * turns
    for rollout in rollouts:
        assert (
            rollout["reward"] == rollout["metrics"]["said_it"] == (int(rollout["answer"]) % 2 == 0)
        )
        roles = [turn["role"] for turn in rollout["transcript"]]
        assert roles == ["system", *["user", "assistant"] * turns]


def test_episodes_that_are_given_up_leave_nothing_waiting(tmp_path):
    environment = {**os.environ, "PYTHONPATH": PYTHONPATH, "HOME": str(tmp_path)}
    line = [BIN / "guessgym", "audit", "verifiers/new_style"]
    result = subprocess.run(line, env=environment, capture_output=True, text=True, timeout=200)
    assert result.stdout and "Task" not in result.stderr


def test_it_trains(guessgym, tiny_model, tmp_path):
    flags = ["--max_steps", 2, "--prompts_per_step", 2, "--max_completion_length", 3]
    flags += ["--model_name_or_path", tiny_model, "--report_to", "none", "--output_dir", "run"]
    result = guessgym("train", "multi", *flags)
    assert result.returncode == 0, result.stderr
    history = RunFolder(tmp_path / "run").read("history.json")["history"]
    assert [point["train/turns"] for point in history if "train/turns" in point] == [2, 2]


@pytest.mark.parametrize(
    ("kind", "message"), [("boxed", "cannot run here: it needs"), ("raising", "the reward broke")]
)
def test_what_cannot_be_scored_stops_with_the_reason(guessgym, kind, message, server):
    result = guessgym("eval", kind, "-m", "m", "-b", server.url)
    assert result.returncode != 0 and message in result.stderr and not result.stdout


@pytest.mark.parametrize("guessgym", ["new_style"], indirect=True)
def test_several_attempts_are_refused(guessgym, server):
    result = guessgym("eval", "attempts", "-m", "m", "-b", server.url, "-n", 1)
    assert result.returncode == 2 and "several attempts" in result.stderr


def test_a_refused_argument_is_named_without_its_value(cli, monkeypatch):
    monkeypatch.syspath_prepend(FOREIGN)
    status, _, errors = cli("audit", "verifiers/new_style", "-a", {"api_key": "hunter2"})
    assert status == 2 and "api_key" in errors and "hunter2" not in errors


def test_a_judge_is_called_only_at_an_address_that_the_user_names(guessgym, server, monkeypatch):
    monkeypatch.setenv("JUDGE_URL", server.url)
    flags = ["-m", "m", "-b", server.url, "-n", 1]
    refused = guessgym("eval", "judge", *flags)
    assert refused.returncode == 2 and "needs a judge model" in refused.stderr
    assert "judge" not in [request["model"] for request in server.requests]
    assert guessgym("eval", "judge", *flags, judge_url=server.url).returncode == 0
    assert "judge" in [request["model"] for request in server.requests]


@pytest.mark.parametrize("guessgym", ["new_style"], indirect=True)
@pytest.mark.parametrize("kind", ["metric", "finalize"])
def test_a_reply_is_not_run_on_the_host(guessgym, kind, server, tmp_path):
    server.respond = lambda request: "touch ~/ran"
    result = guessgym("eval", kind, "-m", "m", "-b", server.url, "-n", 1)
    assert result.returncode == 2 and "needs a sandbox" in result.stderr
    assert not (tmp_path / "ran").exists()


def test_its_tools_are_called_and_a_teachers_calls_are_trained_on(
    guessgym, server, tiny_model, tmp_path
):
    def teach(request):
        last, [tool] = request["messages"][-1], request["tools"]
        if last["role"] == "tool":
            return last["content"]
        function = {
            "name": tool["function"]["name"],
            "arguments": {"number": int(last["content"][4:])},
        }
        return completion(None, tool_calls=[{"function": function}])

    server.respond = teach
    result = guessgym(
        "eval", "tools", "-m", "m", "-b", server.url, "--split", "train", "-o", "saved"
    )
    assert result.returncode == 0, result.stderr
    assert [r["reward"] for r in read_jsonl(tmp_path / "saved/rollouts.jsonl")] == [1] * 16
    flags = ["--demos", "saved", "--demo_steps", 60, "--learning_rate", 0.01, "--max_steps", 1]
    flags += ["--model_name_or_path", tiny_model, "--report_to", "none", "--output_dir", "run"]
    result = guessgym("train", "tools", *flags, "--max_turns", 2, "--prompts_per_step", 2)
    assert result.returncode == 0, result.stderr
    played = RunFolder(tmp_path / "run").read_stages()["grpo"]
    assert any(
        turn["role"] == "tool" and turn["content"].isdigit()
        for r in played
        for turn in r.transcript
    )
