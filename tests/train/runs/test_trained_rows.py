"""No score includes a row that the model was trained on, in any round, or a copy of one."""

import json

import pytest

from guessgym.demos import read_demos
from guessgym.jobs.game import open_job
from guessgym.loader import open_game
from guessgym_train import TrainConfig, train
from guessgym_train.runs.folder import RunFolder
from recipe_parts import plan_of
from samples import read_jsonl, write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore::guessgym.DataWarning")

ROWS = [{"text": f"Old goat number {n}", "label": ["red", "gold"][n % 2]} for n in range(40)]
DEMO = "A bison that only a demo shows"


def classify(path, **arguments):
    return {"env_id": "Classify-v0", "env_args": json.dumps({"data_path": path, **arguments})}


@pytest.fixture(scope="module")
def first_round(tmp_path_factory, tiny_model):
    """A run, its export, and the texts that it held out."""
    from guessgym_train.runs.export import export

    folder = tmp_path_factory.mktemp("rounds")
    table = write_jsonl(folder / "rows.jsonl", ROWS)
    [message] = open_game("Classify-v0", {"data_path": table}).prompt_for(DEMO)
    demo = {"prompt": message["content"], "completion": "<answer>red</answer>"}
    config = TrainConfig(
        **classify(table),
        model_name_or_path=tiny_model,
        demos=write_jsonl(folder / "demos.jsonl", [demo]),
        output_dir=str(folder / "run"),
        **{"demo_steps": 1, "max_steps": 0, "report_to": "none"},
    )
    train(config)
    export(str(folder / "run"), folder / "export", "float32")
    return folder, {rollout.text for rollout in RunFolder(folder / "run").read_stages()["base"]}


@pytest.fixture
def retyped(tmp_path):
    """The same rows and the demo's, reversed and in capitals."""
    rows = [*ROWS, {"text": DEMO, "label": "red"}]
    rows = [row | {"text": f" {row['text'].upper()}."} for row in reversed(rows)]
    return write_jsonl(tmp_path / "retyped.jsonl", rows)


def as_first_written(texts):
    return {text.strip(" .").capitalize() for text in texts}


@pytest.mark.slow
@pytest.mark.parametrize("model", ["run", "export", "run/demos/checkpoint-1"])
def test_eval_on_the_whole_table_scores_only_unseen_rows(
    model, first_round, retyped, cli, tmp_path
):
    folder, held_out = first_round
    other = write_jsonl(tmp_path / "other.jsonl", [row | {"text": "x"} for row in ROWS[:2]])
    arguments = {"data_path": other, "eval_path": retyped}
    flags = ["-m", folder / model, "-a", arguments, "-t", 2, "-o", tmp_path / "saved"]
    status, _, said = cli("eval", "Classify-v0", *flags)
    scored = [rollout["text"] for rollout in read_jsonl(tmp_path / "saved/rollouts.jsonl")]
    assert status == 0 and "33 of 41 eval examples are not scored" in said
    assert as_first_written(scored) == held_out


@pytest.mark.slow
@pytest.mark.parametrize("start", [{"init_adapter": "run"}, {"model_name_or_path": "export"}])
def test_a_second_round_knows_the_first(start, first_round, retyped, quick):
    folder, held_out = first_round
    start = {name: str(folder / value) for name, value in start.items()}
    plan = plan_of(quick(**classify(retyped, test_size=0.6, seed=1), **start, max_eval_examples=-1))
    scored = as_first_written(plan.game.example("eval", c.position).text for c in plan.held_out)
    assert scored and scored <= held_out
    assert set(RunFolder(folder / "run").read("rows.json")["trained_on"]) < {*plan.rows.trained_on}


@pytest.mark.slow
def test_the_list_of_rows_holds_no_text(first_round):
    folder, _ = first_round
    for name in ("run", "export"):
        assert "goat" not in (folder / name / "rows.json").read_text()


@pytest.mark.slow
def test_a_served_model_is_scored_on_a_runs_own_rows(first_round, server, cli):
    folder, held_out = first_round
    assert cli("eval", folder / "run", "-m", "m", "-b", server.url)[0] == 0
    asked = {request["messages"][-1]["content"].split("\n")[-1] for request in server.requests}
    assert asked == held_out and {request["temperature"] for request in server.requests} == {0}


def test_a_cap_on_a_sorted_file_takes_a_sample(tmp_path):
    rows = [{"prompt": f"Row {n}", "answer": "yes" if n < 200 else "no"} for n in range(1000)]
    table = write_jsonl(tmp_path / "train.jsonl", [{"prompt": "Other", "answer": "no"}])
    game = open_job(table, "exact", write_jsonl(tmp_path / "eval.jsonl", rows))
    answers = [game.example("eval", case.position).answer for case in game.held_out(200)]
    assert answers.count("yes") / 200 == pytest.approx(0.2, abs=0.07)
    assert set(game.held_out(50)) < set(game.held_out(200))


@pytest.mark.parametrize("form", ["messages", "prompt and completion"])
def test_demos_are_compared_as_whole_chats(form, tmp_path):
    def prompt(order):
        said = [("user", f"Order {order}"), ("assistant", "Shall I look?"), ("user", "Yes")]
        return [{"role": role, "content": content} for role, content in said]

    rows = [{"prompt": prompt(order), "answer": "sent"} for order in range(10)]
    game = open_job(write_jsonl(tmp_path / "rows.jsonl", rows), "exact")
    reply = [{"role": "assistant", "content": "sent"}]
    if form == "messages":
        demos = [{"messages": row["prompt"] + reply} for row in rows]
    else:
        demos = [{"prompt": row["prompt"], "completion": reply} for row in rows]
    kept = read_demos(write_jsonl(tmp_path / "demos.jsonl", demos), game)
    in_train = {example.data.messages[0]["content"] for example in game.rows.train}
    assert {demo.prompt[0]["content"] for demo in kept} == in_train and len(in_train) == 8


@pytest.mark.slow
def test_the_limit_on_a_reply_fits_both_the_run_and_the_job(quick, tmp_path, cli):
    def limit(*flags):
        saved = tmp_path / f"saved{len(flags)}"
        assert cli("eval", *flags, "-n", 1, "-o", saved)[0] == 0
        return json.loads((saved / "evaluation.json").read_text())["settings"]["max_tokens"]

    short = write_jsonl(tmp_path / "a.jsonl", [{"prompt": f"{n}", "answer": "a"} for n in range(5)])
    rows = [{"prompt": f"long {n}", "answer": "z" * 150} for n in range(5)]
    long = write_jsonl(tmp_path / "b.jsonl", rows)
    settings = {"env_args": None, "max_steps": 0, "format_warmup_steps": 0, "max_eval_examples": 0}
    train(quick(dataset=short, reward="exact", max_completion_length=8, **settings))
    assert limit("-m", tmp_path / "run") == 8
    assert limit("-m", tmp_path / "run", "--dataset", long) > 150

    train(quick("words", env_id="word_count", max_completion_length=140, **settings))
    assert limit("word_count", "-m", tmp_path / "words") == 140
