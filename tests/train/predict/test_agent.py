"""A local model that calls tools: its training, and using it."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import wraps

import pytest

import job_files
import wandb_files
from guessgym import InputError
from guessgym.calls import read_chat
from guessgym.play import replying
from guessgym.types import Reply
from guessgym_train import Agent, TrainConfig, train
from guessgym_train.models.policy import Policy
from guessgym_train.runs.folder import RunFolder
from pages import demo, expect, send
from samples import ROOT, write_jsonl
from tiny import save_tiny_model

pytestmark = [pytest.mark.filterwarnings("ignore::guessgym.DataWarning"), pytest.mark.slow]


def worked(question, *calls):
    said = [{"function": {"name": name, "arguments": given}} for name, given, _ in calls]
    results = [{"role": "tool", "content": result} for *_, result in calls]
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "tool_calls": said},
        *results,
    ]


@pytest.fixture(scope="module")
def agent_run(tmp_path_factory):
    """A tiny model that has learned to ask for a price. Its job's files lie beside the run."""
    folder = tmp_path_factory.mktemp("job")
    shutil.copy(ROOT / "tests/support/job_files.py", folder / "mine.py")
    words = ["old", "red", "gold", "tall", "neat", "worn", "dark", "pale", "wide", "bold"]
    rows = [{"question": f"{w} {i}", "answer": p} for w in words for i, p in (("a", 1), ("b", 2))]
    demos = [
        [
            *worked(
                row["question"], ("price", {"item": row["question"][-1]}, {"price": row["answer"]})
            ),
            {"role": "assistant", "content": str(row["answer"])},
        ]
        for row in rows
    ]
    config = TrainConfig(
        model_name_or_path=save_tiny_model(folder / "model", hidden_size=96, initializer_range=0.1),
        dataset=str(write_jsonl(folder / "rows.jsonl", rows)),
        demos=str(write_jsonl(folder / "demos.jsonl", [{"messages": chat} for chat in demos])),
        reward=f"{folder}/mine.py:correct",
        tools=f"{folder}/mine.py:price",
        output_dir=str(folder / "run"),
        log_rows=True,
        **{"demo_steps": 120, "learning_rate": 0.01, "max_steps": 2, "dtype": "float32"},
    )
    train(config)
    return folder / "run"


def test_demos_teach_calls_and_transcripts_show_them(agent_run):
    stages = RunFolder(agent_run).read("summary.json")["stages"]
    assert stages["base"]["success"] == 0 and list(stages)[-2:] == ["demos", "grpo"]
    assert [stages["grpo"][name] for name in ("success", "tool_calls", "format_reward")] == [
        1,
        1,
        1,
    ]
    assert "price(item=&#34;" in (agent_run / "report.html").read_text()
    [log] = agent_run.glob("wandb/offline-run-*/*.wandb")
    assert any("train/tool_errors" in point for point in wandb_files.history(log))
    tables = [file.read_text() for file in log.parent.rglob("*.table.json")]
    assert any("assistant: price(item=" in table and "tool: {" in table for table in tables)


def test_an_agent_that_runs_out_of_turns_says_what_its_tool_answered(agent_run, monkeypatch):
    @wraps(job_files.price)
    def price(item, count=1):
        raise ValueError("the shop is shut")

    again = Reply("", message=read_chat(worked("?", ("price", {"item": "a"}, "")), "")[1])
    monkeypatch.setattr(Policy, "player", lambda *_, **__: replying(lambda episode: again))
    agent = Agent.load(agent_run, tools=[price])
    with pytest.warns(UserWarning, match=r"Prompt 1 ran out .* the shop is shut"):
        agent.reply("old a")


def test_an_agent_replies_as_its_run_did_also_from_an_export(agent_run, tmp_path, cli):
    export = tmp_path / "export"
    played = RunFolder(agent_run).read_stages()["grpo"]
    assert cli("export", agent_run, export, "--with-prompt")[0] == 0
    for folder in (agent_run, export):
        agent = Agent.load(folder, tools=[job_files.price])
        assert agent.replies(r.text for r in played) == [r.reply for r in played]
    assert agent.reply([{"role": "user", "content": played[0].text}]) == played[0].reply
    with pytest.raises(InputError, match=r"tools=\[price\]"):
        Agent.load(export).reply(played[0].text)


def test_a_message_has_its_calls_and_needs_no_functions(agent_run):
    agent = Agent.load(agent_run)
    chat = [{"role": "user", "content": "old b"}]
    message = agent.message(chat)
    [call] = message["tool_calls"]
    assert call["function"]["name"] == "price"
    assert json.loads(call["function"]["arguments"]) == {"item": "b"}

    chat += [message, {"role": "tool", "tool_call_id": call["id"], "content": '{"price": 2}'}]
    assert agent.message(chat) == {"role": "assistant", "content": "2"}
    assert "tool_calls" not in agent.message(chat[:1], tools=[])

    whole = Agent.load(agent_run, tools=[job_files.price]).transcript("old b")
    assert [each["content"] for each in whole] == ["old b", "", '{"price": 2}', "2"]


def test_threads_share_an_agent_while_one_waits_for_its_tool(agent_run):
    is_waiting = threading.Event()
    may_go_on = threading.Event()

    @wraps(job_files.price)
    def price(item, count=1):
        if item == "a":
            is_waiting.set()
            may_go_on.wait()
        return job_files.price(item, count)

    agent = Agent.load(agent_run, tools=[price])
    with ThreadPoolExecutor(4) as threads:
        try:
            slow = threads.submit(agent.reply, "old a")
            assert is_waiting.wait(60)
            assert list(threads.map(agent.reply, ["old b"] * 12, timeout=60)) == ["2"] * 12
            assert not slow.done()
        finally:
            may_go_on.set()
    assert slow.result() == "1"


def test_a_person_asks_the_agent_in_the_browser(agent_run, browser):
    with demo(agent_run, browser) as page:
        send(page, "Your message", "old b")
        expect(page.locator(".bubble .said")).to_have_text(["old b", 'price(item="b")', "2"])


def test_a_run_on_a_job_is_evaluated_and_resumed_from_anywhere(
    tiny_model, tmp_path, cli, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "tests/support/job_files.py", "mine.py")
    write_jsonl(tmp_path / "rows.jsonl", [{"prompt": f"Say {n}", "answer": n} for n in range(20)])
    other = write_jsonl(tmp_path / "other.jsonl", [{"prompt": "new", "answer": 1}])
    flags = [
        "--dataset",
        "rows.jsonl",
        "--reward",
        "mine.py:correct,uneven",
        "--reward_weights",
        0,
        1,
    ]
    flags += ["--model_name_or_path", tiny_model, "--max_steps", 2, "--max_completion_length", 4]
    assert cli("train", *flags, "--report_to", "none", "--output_dir", "run")[0] == 0
    monkeypatch.chdir(ROOT)
    (tmp_path / "mine.py").write_text((tmp_path / "mine.py").read_text() + "# edited")
    status, _, said = cli("train", "--resume_from_checkpoint", tmp_path / "run", "--max_steps", 3)
    assert status == 0 and "mine.py has changed" in said
    flags = [
        "-m",
        tmp_path / "run",
        "--reward",
        "job_files:correct",
        "--reward-weights",
        1,
        "--json",
    ]
    assert json.loads(cli("eval", *flags)[1])["examples"] == 4
    assert json.loads(cli("eval", *flags, "--eval_dataset", other)[1])["examples"] == 1


def test_unscored_episodes_are_left_out_of_training(quick, tmp_path):
    rows = write_jsonl(
        tmp_path / "a.jsonl", [{"prompt": f"Say {n}", "answer": n} for n in range(20)]
    )
    job = {"dataset": str(rows), "reward": "job_files:uneven", "env_args": None}
    train(quick(**job, max_completion_length=3, prompts_per_step=16, max_eval_examples=-1))
    [point, _] = [
        p
        for p in RunFolder(tmp_path / "run").read("history.json")["history"]
        if "train/reward" in p
    ]
    assert 0 < point["train/unscored"] < 0.5 and 0.7 < point["train/reward"] < 1.3


def test_a_teacher_writes_demos_for_a_task(quick, trained_run, tmp_path, cli):
    assert cli("eval", "-m", trained_run, "--split", "train", "-o", tmp_path / "teacher")[0] == 0
    settings = {"demo_steps": 80, "max_steps": 0, "format_warmup_steps": 0, "max_eval_examples": -1}
    stages = train(quick(demos=str(tmp_path / "teacher"), **settings))["stages"]
    assert stages["demos"]["brand_exact_match"] > 0.7
