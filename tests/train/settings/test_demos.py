"""Which demos a job is taught, and the settings that follow from them."""

import json
import sqlite3

import pytest

from guessgym import DataWarning, InputError
from guessgym_train import TrainConfig, train
from recipe_parts import plan_of

pytestmark = pytest.mark.filterwarnings("ignore::guessgym.DataWarning")


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture
def job(tmp_path, tiny_model):
    """Makes the config of an SQL job with so many train rows, of which the first have demos."""
    with sqlite3.connect(tmp_path / "shop.sqlite") as database:
        database.execute("CREATE TABLE stock (item)")

    def config(rows, demos=4, **settings):
        asked = [{"prompt": f"Say {n}", "answer": [[n]]} for n in range(rows + 2)]
        shown = [{"prompt": f"Say {n}", "completion": f"SELECT {n}"} for n in range(demos)]
        files = {
            "dataset": write_rows(tmp_path / "train.jsonl", asked[:rows]),
            "eval_dataset": write_rows(tmp_path / "eval.jsonl", asked[rows:]),
            "demos": write_rows(tmp_path / "demos.jsonl", shown),
            "reward": f"sql:{tmp_path}/shop.sqlite",
            "output_dir": str(tmp_path / "run"),
        }
        return TrainConfig(model_name_or_path=tiny_model, report_to="none", **files | settings)

    return config


@pytest.mark.parametrize(("rows", "steps"), [(20, 40), (304, 100), (1000, 160)])
def test_steps_follow_the_rows_that_have_no_demo(job, rows, steps):
    settings = plan_of(job(rows)).settings
    assert (settings.max_steps, settings.objective) == (steps, "rehearsal")
    assert settings.choices["objective"].source == f"{rows - 4} rows have no demo"


def test_rows_that_mostly_have_demos_get_plain_grpo(job):
    settings = plan_of(job(20, demos=15)).settings
    assert (settings.objective, settings.generation_kwargs) == ("advantage", None)


@pytest.mark.parametrize("own", [{"temperature": 0.7}, {"objective": "advantage"}])
def test_a_method_of_the_user_is_not_mixed_with_the_wide_search(job, own):
    settings = plan_of(job(20, **own)).settings
    assert (settings.objective, settings.generation_kwargs) == ("advantage", None)


def test_a_reward_that_may_be_graded_gets_more_steps_of_plain_grpo(job, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def short(completions, **_):\n    return [1 / (2 + len(each)) for each in completions]"
    )
    settings = plan_of(job(204, reward=f"{tmp_path}/mine.py:short")).settings
    assert (settings.max_steps, settings.objective) == (100, "advantage")


@pytest.mark.slow
def test_a_resumed_run_searches_as_it_began(job, tmp_path):
    first = train(job(20, demo_steps=1, max_steps=1, max_completion_length=4))
    resumed = train(TrainConfig(resume_from_checkpoint=str(tmp_path / "run"), max_steps=2))
    for name in ("objective", "generation_kwargs", "num_generations"):
        assert resumed["config"][name] == first["config"][name]
    assert first["config"]["generation_kwargs"]["temperature"] > 1


@pytest.mark.parametrize(("demos", "steps", "rate"), [(64, 24, 2e-3), (160, 60, 8e-4)])
def test_many_demos_get_more_epochs_at_a_lower_rate(job, demos, steps, rate):
    settings = plan_of(job(200, demos=demos)).settings
    assert (settings.demo_steps, settings.demo_learning_rate) == (steps, pytest.approx(rate))


def test_a_demo_that_breaks_the_grammar_is_not_taught(job, tmp_path):
    grammar = tmp_path / "query.lark"
    grammar.write_text('start: "SELECT " /[0-2]/')
    with pytest.warns(DataWarning, match=r"1 demos break --grammar.*line 4"):
        plan = plan_of(job(20, grammar=str(grammar)))
    taught = [demo.completion[0]["content"] for demo in plan.demos]
    assert taught == ["SELECT 0", "SELECT 1", "SELECT 2"]

    grammar.write_text('start: "yes" | "no"')
    with pytest.raises(InputError, match="No demo's reply follows --grammar"):
        plan_of(job(20, grammar=str(grammar)))
