"""Rows, rewards and tools as an environment, played by a model behind an API."""

import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from guessgym.demos import read_demos
from guessgym.jobs.game import open_job
from guessgym.rollouts import scripted
from loopback import completion
from samples import ROOT, read_jsonl, write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore::guessgym.DataWarning")
JOB = ROOT / "tests/support/job_files.py"
ROWS = [{"question": f"Say {n}", "answer": n} for n in range(20)]


@pytest.fixture
def rows(tmp_path):
    return str(write_jsonl(tmp_path / "rows.jsonl", ROWS))


@pytest.fixture
def evaluate(rows, server, cli, tmp_path):
    def run(reward="correct", *flags):
        common = ["--dataset", rows, "-m", "m", "-b", server.url, "-o", tmp_path / "saved"]
        status, output, said = cli("eval", *common, "--reward", f"{JOB}:{reward}", *flags, "--json")
        assert status == 0, said
        return json.loads(output), read_jsonl(tmp_path / "saved/rollouts.jsonl")

    return run


def call(name, arguments, **more):
    return {
        "id": name,
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    } | more


def calling_once(*calls, finish="stop", **fields):
    def respond(request):
        if request["messages"][-1]["role"] == "tool":
            return request["messages"][0]["content"].split()[-1]
        return completion(None, finish, tool_calls=list(calls), **fields)

    return respond


def given_to_a_reward(tmp_path, dataset, reply="x", **settings):
    (tmp_path / "spy.py").write_text(
        "def spy(**given):\n    spy.given = given\n    return [0] * len(given['prompts'])"
    )
    game = open_job(str(dataset), f"{tmp_path}/spy.py:spy", **settings)
    scripted(game, game.held_out(1), lambda _: reply)
    return game.rewards.parts[0]._function.given


def test_a_reward_gets_what_trl_gives_and_a_csvs_numbers_are_numbers(tmp_path):
    table = "Orders\n\nPrompt;Zip Code;Count;Weight\n" + "hi;007;12;1.5\nho;12;-3;2\n"
    (tmp_path / "a.csv").write_text(table)
    given = given_to_a_reward(tmp_path, tmp_path / "a.csv")
    assert callable(given.pop("log_extra")) and callable(given.pop("log_metric"))
    row = {"hi": ["007", 12, 1.5], "ho": ["12", -3, 2]}[prompt := given["prompts"][0]]
    assert given == {
        **{"prompts": [prompt], "completions": ["x"], "completion_ids": None},
        **{"trainer_state": None, "Prompt": [prompt]},
        **{name: [cell] for name, cell in zip(["Zip Code", "Count", "Weight"], row, strict=True)},
    }


def test_one_stray_cell_among_numbers_is_named(tmp_path):
    (tmp_path / "a.csv").write_text(
        "question,answer\n" + "".join(f"{n}?,{n}\n" for n in range(9)) + "x,n/a"
    )
    with pytest.warns(UserWarning, match="line 11: 'answer' is no plain number"):
        assert isinstance(given_to_a_reward(tmp_path, tmp_path / "a.csv")["answer"][0], str)


def test_a_table_is_read_in_the_encoding_given_and_the_job_remembers_it(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\nçay,sipariş\nsu,sipariş\n", "cp1254")
    game = open_job(str(tmp_path / "a.csv"), "exact", encoding="cp1254")
    assert open_job(**game.origin.arguments).example("train", 0).answer == "sipariş"


def test_a_chat_prompt_gets_a_chat_completion_also_from_parquet(tmp_path):
    chats = [[{"role": "system", "content": "Obey."}, {"role": "user", "content": t}] for t in "ab"]
    pyarrow.parquet.write_table(
        pyarrow.table({"prompt": chats, "id": ["1", "2"]}), tmp_path / "a.parquet"
    )
    given = given_to_a_reward(tmp_path, tmp_path / "a.parquet")
    assert given["prompts"][0] in chats and given["id"][0] in ("1", "2")
    assert given["completions"] == [[{"role": "assistant", "content": "x"}]]


def test_no_prompt_is_on_both_sides(tmp_path, rows):
    repeated = write_jsonl(tmp_path / "twice.jsonl", [*ROWS, *({**r, "answer": 0} for r in ROWS)])
    own = write_jsonl(tmp_path / "eval.jsonl", ROWS[:3])
    for files, sizes in (([repeated], (32, 8)), ([rows, own], (17, 3))):
        game = open_job(str(files[0]), f"{JOB}:correct", *map(str, files[1:]))
        texts = [[game.example(s, n).text for n in range(game.size(s))] for s in ("train", "eval")]
        assert tuple(map(len, texts)) == sizes and set(texts[0]).isdisjoint(texts[1])


def test_each_function_is_a_metric_and_the_first_decides_success(evaluate, server):
    server.respond = lambda request: completion(
        request["messages"][0]["content"][4:], reasoning="Hm."
    )
    report, saved = evaluate("correct,success", "--reward-weights", 1, 4)
    means = {name: score["mean"] for name, score in report["metrics"].items()}
    assert means == {
        **{"reward": 3, "success": 1, "correct": 1, "rewards/success": 0.5},
        **{"batch": 4, "format_reward": 1, "turns": 1},
    }
    assert saved[0]["extra"] == {"size": str(len(saved[0]["answer"]))}


def test_an_episode_that_no_function_scores_is_left_out_and_counted(evaluate):
    report, saved = evaluate("odd_rows", "--split", "train")
    assert report["unscored"] + report["rollouts"] == 16 and report["unscored"] > 0
    assert {int(rollout["answer"]) % 2 for rollout in saved} == {1}


def test_results_keep_their_calls_order_and_a_broken_call_spoils_no_other(evaluate, server):
    calls = [
        call("stock", '{"item": "a"}', extra_content={"signature": "s"}),
        call("price", {"item": "b", "count": "3"}),
        call("price", '{"item": '),
        call("price", '{"item": "z"}'),
        call("prize", ""),
    ]
    server.respond = calling_once(*calls, reasoning_details=["kept"])
    report, saved = evaluate("correct", "--tools", f"{JOB}:price,stock")
    _, said, *results = server.requests[-1]["messages"]
    assert said["reasoning_details"] == ["kept"] and said["tool_calls"][0] == calls[0]
    assert [json.loads(each["function"]["arguments"]) for each in said["tool_calls"]][2] == {}
    assert [each["content"] for each in results[:2]] == ["many a", '{"price": 6}']
    for result, cause in zip(results[2:], ["malformed", "KeyError", "no tool prize"], strict=True):
        assert cause in result["content"]
    assert server.requests[0]["tools"][0]["function"]["parameters"]["required"] == ["item"]
    means = {name: score["mean"] for name, score in report["metrics"].items()}
    assert [means[n] for n in ("success", "format_reward", "tool_calls", "tool_errors")] == [
        1,
        0,
        5,
        3,
    ]
    assert [turn["role"] for turn in saved[0]["transcript"]] == [
        "user",
        "assistant",
        *["tool"] * 5,
        "assistant",
    ]


@pytest.mark.parametrize("fault", ["cut off", "the server's refusal"])
def test_a_call_that_is_not_whole_is_not_run_and_is_scored(fault, evaluate, server):
    server.respond = respond = calling_once(call("stock", '{"item": "a"}'), finish="length")
    if fault != "cut off":
        refusal = 400, {"detail": "python-call-list: expected ')' at position 9."}, {}
        server.respond = lambda request: respond(request) if request["messages"][1:] else refusal
    report, saved = evaluate("correct", "--tools", f"{JOB}:stock")
    assert (report["errors"], report["metrics"]["format_reward"]["mean"]) == (0, 0)
    assert "malformed" in saved[0]["transcript"][2]["content"]


def test_slow_tools_wait_side_by_side_and_one_with_a_connection_still_works(evaluate, server):
    server.respond = calling_once(
        *(call(n, '{"item": "a"}') for n in ("slow", "slow", "slow_query"))
    )
    _, saved = evaluate("correct", "--tools", f"{JOB}:slow,slow_query")
    assert max(int(rollout["transcript"][3]["content"]) for rollout in saved) > 1
    assert {rollout["transcript"][4]["content"] for rollout in saved} == {"a"}


def test_endless_calls_end_at_the_limit_and_are_judged(evaluate, server):
    server.respond = lambda request: completion("", tool_calls=[call("stock", '{"item": "a"}')])
    report, _ = evaluate("correct", "--tools", f"{JOB}:stock", "--max-turns", 3)
    means = [report["metrics"][name]["mean"] for name in ("turns", "tool_calls", "format_reward")]
    assert (report["truncated"], means) == (4, [3, 2, 0])


def test_a_reward_that_raises_stops_the_run(evaluate):
    with pytest.raises(ZeroDivisionError, match="the reward raising"):
        evaluate("raising")


def test_a_teachers_successes_become_demos(evaluate, server, rows, tmp_path):
    respond = calling_once(call("price", '{"item": "a"}'))
    server.respond = lambda request: (
        "no" if "1" in request["messages"][0]["content"] else respond(request)
    )
    _, saved = evaluate("correct", "--tools", f"{JOB}:price", "--split", "train")
    game = open_job(rows, f"{JOB}:correct", tools=f"{JOB}:price")
    with pytest.warns(UserWarning, match="of the teacher's 16 episodes succeeded"):
        demos = read_demos(str(tmp_path / "saved"), game)
    assert len(saved) == 16 and len(demos) == sum("1" not in each["text"] for each in saved)
    assert [turn["role"] for turn in demos[0].completion] == ["assistant", "tool", "assistant"]


def test_demos_of_held_out_prompts_are_left_out_and_failing_ones_named(rows, tmp_path):
    game = open_job(rows, f"{JOB}:correct")
    texts = [game.example("eval", 0).text.upper(), game.example("train", 0).text, "Say hello"]
    file = write_jsonl(tmp_path / "demos.jsonl", [{"prompt": t, "completion": "x"} for t in texts])
    with pytest.warns(UserWarning) as caught:
        assert [demo.prompt[0]["content"] for demo in read_demos(str(file), game)] == texts[1:]
    held_out, failing = (str(warning.message) for warning in caught)
    assert "1 demos of held-out" in held_out and "line 1" in held_out and "line 2" in failing


def test_a_job_is_audited_and_played(rows, cli, monkeypatch):
    flags = ["--dataset", rows, "--reward", f"{JOB}:correct", "--tools", f"{JOB}:price"]
    policies = json.loads(cli("audit", *flags, "--json")[1])["policies"]
    assert (policies["gold"]["success"], policies["empty"]["success"]) == (1, 0)
    monkeypatch.setattr("sys.stdin", io.StringIO('price(b)\nprice("b", count=2)\nno\n'))
    shown = cli("play", *flags, "-n", 1)[1]
    assert '{"price": 2}' in shown and '{"price": 4}' in shown and "The answer is" in shown


CALLING = [
    {"role": "user", "content": "?"},
    {"role": "assistant", "tool_calls": [call("prize", "")]},
]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt_column", "text"], "rows.jsonl, line 1: no column 'text'"),
        (["--reward", f"{JOB}:too_few"], "too_few gave 1 rewards for 3 completions"),
        (["--reward", f"{JOB}:not_a_number"], "the reward not_a_number gave nan"),
        (["--reward", f"{JOB}:needs_a_column"], "Unknown column 'solution'"),
        (["--reward", f"{JOB}:corect"], "Did you mean 'correct'"),
        (["--reward", str(JOB)], "name the file and the function"),
        (["--reward_weights", 1, 2], "2 weights for 1 functions"),
        (["--tools", f"{JOB}:no_hints"], "no_hints needs a type hint for 'item'"),
        (["--tools", f"{JOB}:no_args_section"], "must describe 'item' under Args:"),
        (["--tools", f"{JOB}:price", "--demos", "demos.jsonl"], "line 1: Unknown tool 'prize'"),
        (["--demos", "rows.jsonl"], "line 1: 'completion' is missing"),
        (["--env", "CzechBeer-v0"], "--env or --dataset, not both"),
        (["--eval_dataset", "absent.csv"], "absent.csv: no such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.slow
def test_bad_input_is_named_before_the_model_loads(
    flags, message, rows, tiny_model, tmp_path, cli, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr("guessgym_train.models.loading.load_model")
    write_jsonl(tmp_path / "demos.jsonl", [{"messages": CALLING}])
    job = ["--dataset", rows, "--reward", f"{JOB}:correct", "--model_name_or_path", tiny_model]
    status, _, errors = cli("train", *job, *flags)
    assert status == 2 and message in errors and not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("(33+13)-19", "27"),
        ("1/3", "0.3333"),
        ("0.1+0.2", "0.3"),
        ("9**9**9", None),
        ("print(1)", None),
        ("1e3 / 8", "125"),
        ("3and 4", None),
    ],
)
def test_the_calculator_parses_arithmetic_and_runs_nothing(expression, result, recwarn):
    from guessgym_examples.calculator import calc

    if result:
        assert calc(expression) == result
    else:
        with pytest.raises(ValueError, match="not arithmetic"):
            calc(expression)
    assert not recwarn
