"""`--tools` as a class, a file of schemas, or an MCP server."""

import json
import os
import shlex
import sys
import warnings

import pytest

from guessgym.demos import read_demos
from guessgym.errors import InputError
from guessgym.jobs.game import open_job
from guessgym.types import Case
from job_play import call, calling, job_with_answer, played, rewards_of
from samples import ROOT

BASKET = ROOT / "envs/examples/basket"
PRICE = {
    "name": "price",
    "parameters": {"type": "object", "properties": {"item": {"enum": ["tea"]}}},
}
COUNTER = '''
class Counter:
    {kind} reset(self, prompt, answer):
        self.count = 0
        self.database = None
    def up(self):
        """Count."""
        self.count += 1
        return self.count
    {kind} get_reward(self):
        return self.count / 10

def reached(environments, answer):
    return [float(each.count == wanted) for each, wanted in zip(environments, answer)]
'''


@pytest.fixture
def basket():
    return open_job(str(BASKET / "requests.jsonl"), tools=f"{BASKET}/basket.py:Basket")


def test_the_basket_pays_for_its_state_and_each_episode_has_its_own(basket):
    example = basket.example("train", 0)
    start, wanted = (list(example.data.columns[name]) for name in ("start", "wanted"))
    calls = [call("remove", item=item) for item in start if item not in wanted]
    calls += [call("add", item=item) for item in wanted if item not in start]
    in_turns = [*map(calling, calls), "Done."]
    scripts = [in_turns, in_turns[1:], [calling(*calls), "Done."], "Done."]
    assert rewards_of(basket, *scripts) == [1, 0, 1, 0]
    [rollout] = played(basket, in_turns)
    assert rollout.transcript[0]["content"] == f"{example.text}\nBasket: {', '.join(start)}"
    assert rollout.metrics["Basket"] == rollout.metrics["success"] == 1
    assert [tool["function"]["name"] for tool in basket.tools] == ["add", "remove"]
    assert example.data.columns["start"] == start


def test_the_baskets_demos_are_all_taught(basket):
    with warnings.catch_warnings(action="error"):
        assert len(read_demos(str(BASKET / "demos.jsonl"), basket)) == 27


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_rewards_get_the_instances_and_get_reward_is_added(kind, tmp_path):
    file = tmp_path / "counter.py"
    file.write_text(COUNTER.format(kind=kind))
    game = job_with_answer(
        tmp_path, 2, f"{file}:reached", tools=f"{file}:Counter", reward_weights=[3]
    )
    twice = calling(call("up"), call("up"))
    assert rewards_of(game, [twice, "ok"], [calling(call("up")), "ok"]) == [3.2, 0.1]
    said = {"role": "assistant", "content": "ok"}
    assert game.succeeds(Case("train", 0), [twice.message, said])
    assert not game.succeeds(Case("train", 0), [said])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("reset", "restart", "needs a method reset"),
        ("prompt, answer", "answers", "Did you mean 'answer'"),
        ("self.database = None", "return 3", "must return text or None"),
        ("self.database = None", "raise SystemExit(0)", "reset called sys.exit"),
        ("def up", "def _up", "no public method"),
        ("Counter:", "Counter:\n    def __init__(self, size): ...", "with no arguments"),
    ],
)
def test_a_class_that_cannot_serve_is_refused(old, new, cause, tmp_path):
    (tmp_path / "counter.py").write_text(COUNTER.format(kind="def").replace(old, new))
    with pytest.raises(InputError, match=cause):
        job_with_answer(tmp_path, 2, None, tools=f"{tmp_path}/counter.py:Counter")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "written", [[{"type": "function", "function": PRICE}], [PRICE], {"tools": [PRICE]}]
)
def test_schemas_check_calls_and_end_the_episode_at_its_first_reply(written, encoding, tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps(written), encoding)
    game = job_with_answer(tmp_path, "hi", "exact", tools=str(tmp_path / "tools.json"))
    fits, unfit = played(game, *(calling(call("price", item=item)) for item in ("tea", "jam")))
    assert (fits.metrics["turns"], fits.truncated, fits.guess) == (1, False, 'price(item="tea")')
    assert (fits.metrics["format_reward"], unfit.metrics["format_reward"]) == (1, 0)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[{", "not valid JSON"),
        ("[]", "expected a list of tools"),
        ('["price"]', 'tool 1: A tool must be an object with a "name"'),
        ('[{"name": "a", "input_schema": {}}]', "has 'input_schema', but no"),
        ('[{"name": "a", "parameters": {"type": "dict"}}]', "no JSON Schema: at \\$.type"),
        ('[{"name": "a"}, {"name": "a"}]', "the same name"),
    ],
)
def test_a_bad_file_of_schemas_is_refused(text, cause, tmp_path):
    (tmp_path / "tools.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        job_with_answer(tmp_path, "hi", "exact", tools=str(tmp_path / "tools.json"))


def test_a_reference_to_another_file_is_refused_and_not_followed(tmp_path):
    (tmp_path / "other.json").write_text("{}")
    schema = {"name": "a", "parameters": {"$ref": (tmp_path / "other.json").as_uri()}}
    (tmp_path / "tools.json").write_text(json.dumps([schema]))
    game = job_with_answer(tmp_path, "hi", "exact", tools=str(tmp_path / "tools.json"))
    with pytest.raises(InputError, match="which is not in it"):
        played(game, calling(call("a")))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::guessgym.DataWarning")
def test_a_real_mcp_server_is_started_called_and_stopped(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT / "tests/support")
    command = f"mcp:{shlex.quote(sys.executable)} notes_server.py"
    game = job_with_answer(tmp_path, "hi", "exact", tools=command, tool_timeout=2)
    monkeypatch.chdir(tmp_path)
    assert str(ROOT / "tests/support/notes_server.py") in game.origin.arguments["tools"]
    assert game.tools[0]["function"]["description"] == "Keep a note, and list them all."

    calls = [call("note", text="a"), call("note", text=1), call("refuse"), call("stall")]
    [rollout] = played(game, [calling(*calls, call("note", text="b"), call("process")), "hi"])
    first, unfit, refused, late, second, process = (
        message["content"] for message in rollout.transcript if message["role"] == "tool"
    )
    assert (first, second, rollout.reward, rollout.metrics["tool_errors"]) == ("a", "a, b", 1, 3)
    assert "not of type 'string'" in unfit and "refuse" in refused and "no result within" in late

    game.close()
    with pytest.raises(ProcessLookupError):
        os.kill(int(process), 0)
    with pytest.raises(InputError, match="has stopped"):  # it was started again for this episode
        played(game, [calling(call("crash")), "hi"])
    game.close()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "cause"),
    [("./absent", "did not start.*absent"), ("true", "did not start"), ("", "needs a command")],
)
def test_an_mcp_server_that_does_not_start_is_named(command, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        job_with_answer(tmp_path, "hi", "exact", tools=f"mcp:{command}")
