"""Chats as a job's rows and as its demos, in each form that people write them."""

import json
import warnings

import pyarrow
import pyarrow.parquet
import pytest

from guessgym import InputError
from guessgym.calls import shown
from guessgym.demos import demos_of_rows, read_demos, with_system_prompt_of_demos
from guessgym.jobs.game import open_job
from guessgym.play import openings
from guessgym.task import fingerprints_of
from guessgym.tools.protocol import tool_schema
from job_play import call, calling, played, rewards_of
from samples import ROOT, read_jsonl, write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore::guessgym.DataWarning")
JOB = ROOT / "tests/support/job_files.py"
HOME = ROOT / "envs/examples/home"
A = {"item": "a"}
PRICE = 'price(item="a")'


def user(content):
    return {"role": "user", "content": content}


def said(content=None, **fields):
    return {"role": "assistant", "content": content, **fields}


def asks(*arguments, name="price"):
    calls = [{"function": {"name": name, "arguments": each}} for each in arguments]
    return said(tool_calls=[each | {"id": f"id{n}"} for n, each in enumerate(calls)])


def result(content, **fields):
    return {"role": "tool", "content": content, **fields}


def tool(name, required=(), **properties):
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return tool_schema(name, "Does it.", schema)


def taught(demos):
    turns = [message for demo in demos for message in demo.completion]
    return [shown(message) for message in turns if message["role"] == "assistant"]


@pytest.fixture
def job(tmp_path):
    def opened(rows, reward=None, **options):
        """A job that trains on all of these rows."""
        held_out = [{"prompt": "Held out", "answer": options.pop("eval_answer", "[]")}]
        files = [write_jsonl(tmp_path / "rows.jsonl", rows)]
        files.append(write_jsonl(tmp_path / "eval.jsonl", held_out))
        return open_job(str(files[0]), reward, str(files[1]), **options)

    return opened


@pytest.fixture
def demos(job, tmp_path):
    def read(row, **options):
        rows = [{"prompt": "Price?", "answer": 1}]
        game = job(rows, f"{JOB}:correct", tools=f"{JOB}:price", **options)
        return read_demos(str(write_jsonl(tmp_path / "demos.jsonl", [row])), game)

    return read


@pytest.mark.parametrize(
    "turns",
    [
        [asks(A), result("1")],
        [asks(json.dumps(A)), result([{"type": "text", "value": "1"}])],
        [asks(A | {"count": None, "other": None}), result(1)],
        [said(function_call={"name": "price", "arguments": A}), result("1") | {"role": "function"}],
        [said(tool_calls=[{"name": "price", "args": A}]), result("1")],
        [said(tool_calls=json.dumps([{"name": "price", "parameters": A}])), result("1")],
        [
            said([{"type": "tool_use", "id": "x", "name": "price", "input": A}]),
            user([{"type": "tool_result", "tool_use_id": "x", "content": "1"}]),
        ],
        [
            said('<tool_call>{"name": "price", "arguments": {"item": "a"}}</tool_call>'),
            user("<tool_response>1</tool_response>"),
        ],
        [
            {"from": "function_call", "value": json.dumps({"name": "price", "arguments": A})},
            {"from": "observation", "value": "1"},
        ],
    ],
)
@pytest.mark.parametrize("cell", [list, json.dumps, repr])
def test_each_format_of_a_chat_gives_the_same_demo(turns, cell, demos):
    [demo] = demos({"messages": cell([user("Price?"), *turns, {"from": "gpt", "value": "1"}])})
    assert [message["role"] for message in demo.completion] == ["assistant", "tool", "assistant"]
    assert list(map(shown, demo.completion)) == [PRICE, "1", "1"]


@pytest.mark.parametrize(
    ("turns", "cause"),
    [
        ([user([{"type": "image_url", "image_url": {"url": "a"}}]), said("1")], "'image_url'"),
        ([said([{"type": "town", "text": "Brno"}])], "'town'"),
        ([said("1", train=False)], "the field 'train'"),
        ([said("1", weight=0.5)], "must be 0 or 1"),
        ([said("1"), user(None), said("2")], "the user has no text"),
        ([said("")], "neither text nor a call"),
        ([said("1"), said("2")], "two turns in a row"),
        ([said("<tool_call>price(a)</tool_call>")], "not JSON"),
        ([said('<functioncall> {"name": "price"}')], "call as text"),
        ([asks(A, A), result("1", tool_call_id="other"), said("1")], "answer to no call"),
        ([said("\ud83d")], "half of a Unicode"),
    ],
)
def test_what_is_not_understood_is_refused_by_its_line(turns, cause, job, tmp_path):
    file = tmp_path / "demos.jsonl"
    file.write_text(json.dumps({"messages": [user("Price?"), *turns]}))
    game = job([{"prompt": "Price?", "answer": 1}], "exact", tools=f"{JOB}:price")
    with pytest.raises(InputError, match=f"line 1: .*{cause}"):
        read_demos(str(file), game)


@pytest.mark.parametrize(
    ("turns", "learned", "warning"),
    [
        ([said("9", weight=0), user("Again."), said("1")], ["1"], ""),
        ([asks(A), said("1")], [PRICE], "1 of the assistant's turns, which follow a call"),
        ([asks({"product": "a"}), result("?"), asks(A)], [PRICE], "no argument 'product'"),
        ([said("Looking."), asks(A)], [f"Looking.\n{PRICE}"], ""),
    ],
)
def test_only_sound_turns_are_taught(turns, learned, warning, demos):
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert taught(demos({"messages": [user("Cost?"), *turns]})) == learned
    assert warning in " ".join(str(each.message) for each in caught)


def test_results_follow_their_calls_and_reasoning_is_kept(demos):
    results = [result("2", tool_call_id="id1"), result("1", tool_call_id="id0")]
    chat = [user("Both?"), asks(A, {"item": "b"}), *results, said("3", reasoning="Add.")]
    [demo] = demos({"messages": chat})
    assert [message["content"] for message in demo.completion] == ["", "1", "2", "3"]
    assert demo.completion[-1]["reasoning_content"] == "Add."


@pytest.mark.parametrize("value", [["Ann", "Bo"], [{"type": "town", "text": "Brno"}], {"role": 1}])
def test_a_completion_is_json_unless_it_is_a_message(value, demos):
    assert taught(demos({"prompt": "Who?", "completion": value})) == [json.dumps(value)]
    assert taught(demos({"prompt": "Who?", "completion": said("Ann")})) == ["Ann"]


@pytest.mark.parametrize("question", ["Price?", "No row asks this."])
def test_demos_get_the_system_message_that_episodes_have(question, demos):
    row = {"system": "In euros.", "messages": [user(question), said("1")]}
    assert demos(row)[0].prompt == [user(question)]
    given = {"role": "system", "content": "In yen."}
    assert demos(row, system_prompt="In yen.")[0].prompt == [given, user(question)]


def test_a_job_without_a_system_message_may_take_that_of_its_demos(job, tmp_path):
    row = {"system": "In euros.", "messages": [user("Price?"), said("1")]}
    file = str(write_jsonl(tmp_path / "demos.jsonl", [row]))
    game = with_system_prompt_of_demos(file, job([{"prompt": "Price?", "answer": 1}], "exact"))
    assert read_demos(file, game)[0].prompt[0]["content"] == "In euros."
    assert open_job(**game.origin.arguments).shared_system_message == "In euros."


def test_each_distinct_turn_is_an_example_and_a_chat_stays_on_one_side(tmp_path):
    rows = []
    for n in range(10):
        chat = [user("Hi"), said("Hello"), user(f"One {n}"), said("1"), user("Two"), said("2")]
        rows += [{"messages": chat[:length]} for length in (2, 4, 6)]
    game = open_job(str(write_jsonl(tmp_path / "rows.jsonl", rows)))
    assert (game.size("train"), game.size("eval"), game.chosen_reward) == (17, 4, "exact")
    train, held_out = (
        {each.data.messages[2]["content"] for each in rows if each.text != "Hi"}
        for rows in (game.rows.train, game.rows.eval)
    )
    assert (len(train), len(held_out)) == (8, 2) and train.isdisjoint(held_out)
    first, second = game.rows.train[1:3]
    assert set(fingerprints_of(first)) & set(fingerprints_of(second))


def test_an_eval_file_takes_only_true_copies_out_of_train(tmp_path):
    files = []
    for name in ("train", "eval"):
        chats = [[user("Hi"), said("Hello"), user(name), said("1")], [user(name * 2), said("2")]]
        files.append(str(write_jsonl(tmp_path / f"{name}.jsonl", [{"messages": c} for c in chats])))
    game = open_job(files[0], eval_dataset=files[1])
    assert [each.text for each in game.rows.train] == ["train", "traintrain"]
    assert [each.text for each in game.rows.eval] == ["Hi", "eval", "evaleval"]
    seen = {mark for each in game.rows.train for mark in fingerprints_of(each)}
    assert all(seen.isdisjoint(fingerprints_of(each)) for each in game.rows.eval)


def test_with_tools_that_run_a_chat_is_one_episode_and_its_own_demo(job):
    chat = [user("Hi"), said("Hello"), user("Price?"), asks(A), result("1"), said("1")]
    game = job([{"messages": chat}], f"{JOB}:correct", tools=f"{JOB}:price")
    [demo] = demos_of_rows(game)
    assert (demo.prompt, taught([demo])) == (chat[:3], [PRICE, "1"])
    assert rewards_of(game, [calling(call("price", item="a")), "1"], "2") == [1, 0]
    assert not demos_of_rows(job([{"prompt": "?", "answer": 1}], "exact", tools=f"{JOB}:price"))


def test_a_row_has_its_own_tools_and_system_message(job):
    tools = [tool("f", x={"type": "integer"}, y={"type": "integer"})]
    chat = [user("Go"), asks({"y": 2, "x": 1}, name="f")]
    game = job([{"messages": chat, "tools": tools, "system": "Own."}], system_prompt="Given.")
    [episode] = openings(game, game.sample("train", 1))
    [demo] = demos_of_rows(game)
    assert (demo.prompt, demo.tools) == (episode.messages, episode.tools)
    assert (episode.messages[0]["content"], episode.tools, game.tools) == ("Own.", tools, ())
    assert (game.chosen_reward, taught([demo])) == ("calls", ["f(x=1, y=2)"])
    right, wrong = played(game, calling(call("f", x=1, y=2)), calling(call("f", x="1", y=2)))
    assert (right.reward, wrong.reward, wrong.metrics["format_reward"]) == (1, 0.75, 0)


def test_parquets_padding_is_removed_and_a_required_null_is_kept(tmp_path):
    schema = tool("f", ["note"], note={"type": ["string", "null"]}, where={"type": "object"})
    (tmp_path / "tools.json").write_text(json.dumps([schema]))
    given = [{"note": None, "where": {key: 1}} for key in "abc"]
    chats = [[user(str(n)), asks(each, name="f")] for n, each in enumerate(given)]
    pyarrow.parquet.write_table(pyarrow.table({"messages": chats}), tmp_path / "a.parquet")
    game = open_job(str(tmp_path / "a.parquet"), tools=str(tmp_path / "tools.json"))
    examples = sorted([*game.rows.train, *game.rows.eval], key=lambda each: each.position)
    assert [json.loads(each.answer)[0]["arguments"] for each in examples] == given


def test_json_is_taught_in_the_schemas_order_unless_it_breaks_the_schema(job, tmp_path):
    (tmp_path / "order.py").write_text(
        "from pydantic import BaseModel\n"
        "class Item(BaseModel):\n    name: str\n    count: int\n"
        "class Order(BaseModel):\n    items: list[Item] | None\n"
    )
    answers = ['{"items":[{"count":2,"name":"čaj"}]}', {"items": "none"}]
    rows = [{"prompt": str(n), "answer": answer} for n, answer in enumerate(answers)]
    game = job(rows, schema=f"{tmp_path}/order.py:Order", eval_answer={"items": None})
    with pytest.warns(UserWarning, match="1 calls or replies do not fit.*line 2"):
        assert taught(demos_of_rows(game)) == ['{"items": [{"name": "čaj", "count": 2}]}']
    assert game.chosen_reward == "json"
    assert open_job(**game.origin.arguments).reply_form == game.reply_form


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"system_prompt": "promt.txt"}, "no such file"),
        ({"schema": "sample.json"}, "is no JSON Schema"),
        ({"schema": "sample.json", "grammar": "a.lark"}, "not both"),
    ],
)
def test_a_wrong_file_for_the_prompt_or_the_form_is_refused(
    options, cause, job, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sample.json").write_text('{"name": "Ann"}')
    with pytest.raises(InputError, match=cause):
        job([{"prompt": "?", "answer": 1}], **options)


@pytest.mark.parametrize(("ending", "success"), [("", 1), (" Use <think> tags.", 0)])
def test_a_reward_sees_an_apis_reasoning_only_if_asked_for(ending, success, server, cli, tmp_path):
    rows = [{"prompt": f"{n} and {4 - n}?{ending}", "answer": 4} for n in range(2)]
    server.respond = lambda request: "<think>Hm.</think>4"
    flags = ["--dataset", write_jsonl(tmp_path / "rows.jsonl", rows), "-o", tmp_path / "saved"]
    _, output, _ = cli("eval", *flags, "-m", "m", "-b", server.url, "--json")
    assert json.loads(output)["metrics"]["success"]["mean"] == success
    assert read_jsonl(tmp_path / "saved/rollouts.jsonl")[0]["reply"] == "<think>Hm.</think>4"


@pytest.mark.filterwarnings("error")
def test_every_turn_of_the_shipped_chats_fits_its_tool():
    game = open_job(str(HOME / "chats.jsonl"), eval_dataset=None, tools=str(HOME / "tools.json"))
    assert game.chosen_reward == "calls" and len(demos_of_rows(game)) == game.size("train")


def test_the_leaderboards_reward_follows_its_rules_of_matching(tmp_path):
    tools = [tool("a.b", ["x"], x={"type": "number"}, city={"type": "string"})]
    wanted = [{"a.b": {"x": [1.0], "city": ["New York, NY", ""]}}, {"a.b": {"x": [2.0]}}]
    rows = [{"prompt": text, "tools": tools, "accepted": wanted} for text in "ab"]
    file = write_jsonl(tmp_path / "rows.jsonl", rows)
    game = open_job(str(file), f"{ROOT}/scripts/bfcl_reward.py:accepted_calls")
    firsts = [{"x": 1}, {"x": 1, "city": "new york ny"}, {"x": "1"}, {"x": 1, "z": 0}, {"x": 2}]
    replies = [calling(call("a.b", x=2), call("a.b", **first)) for first in firsts]
    assert rewards_of(game, *replies, "No.") == [1, 1, 0, 0, 0, 0]
