"""How many rows are held out, and which ones stay so as a dataset grows."""

import random

import pytest
from PIL import Image

from czech_beer_brand_name import CzechBeer
from czech_beer_brand_name.task import STARTER_SET
from futurex_past import FutureXPast
from guessgym import DataWarning
from guessgym.registry import load_task
from samples import beer_rows, read_jsonl, write_jsonl, write_photos

pytestmark = pytest.mark.filterwarnings("ignore::guessgym.DataWarning")
COLUMNS = {"text_column": "description", "label_column": "brand"}


def held_out(task):
    return {(example.id, example.text) for example in task.examples("eval")}


@pytest.mark.parametrize(
    ("name", "path", "arguments"),
    [
        ("CzechBeer-v0", "dataset_path", {"description_levels": "detailed"}),
        ("CzechBeerHints-v0", "dataset_path", {}),
        ("Classify-v0", "data_path", {"test_size": 0.1, **COLUMNS}),
    ],
)
def test_five_new_rows_in_400_move_few_of_a_stable_split(name, path, arguments, tmp_path):
    def load(rows, **more):
        file = write_jsonl(tmp_path / "rows.jsonl", rows)
        return load_task(name, {path: file, "stable_split": True, **arguments, **more})

    rows = read_jsonl(STARTER_SET)
    before, other_seed = load(rows), load(rows, seed=1)
    rows += random.Random(0).sample(read_jsonl(STARTER_SET.with_name("other_styles.jsonl")), 5)
    after = load(rows[::-1])
    assert len(held_out(before)) == len(held_out(after)) == 40
    assert len(held_out(before) - held_out(after)) <= 2
    assert len(held_out(before) - held_out(other_seed)) > 30
    assert len({example.answer for example in after.examples("train")}) == 20


def test_a_stable_split_of_photos_outlives_new_ones(tmp_path):
    arguments = {"images_dir": write_photos(tmp_path, 20), "stable_split": True}
    before = held_out(load_task("ClassifyImages-v0", arguments))
    Image.new("RGB", (8, 8)).save(tmp_path / "blue/00.jpg")
    after = held_out(load_task("ClassifyImages-v0", arguments))
    assert len(before) == len(after) == 12 and len(before - after) <= 1


def test_copies_in_a_stable_split_have_ids_of_their_own(tmp_path):
    rows = write_jsonl(tmp_path / "a.jsonl", beer_rows(1) * 4)
    task = CzechBeer(dataset_path=rows, stable_split=True, eval_size=9)
    assert len({example.id for example in task.examples("eval")}) == 27


@pytest.mark.parametrize(("given", "size"), [(None, 30), (39, 39), (40, 40), (41, 41)])
def test_a_given_eval_size_is_obeyed(given, size, tmp_path):
    arguments = {"dataset_path": write_jsonl(tmp_path / "a.jsonl", beer_rows(20))}
    task = load_task("CzechBeerHints-v0", arguments | ({"eval_size": given} if given else {}))
    assert len(task.examples("eval")) == size


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"num_train_examples": 25}, "=25, but 24 rows are left. For more, lower num_eval_ex"),
        ({"num_train_examples": 31, "num_eval_examples": -1}, "=31, but 30 rows are left"),
        ({"num_eval_examples": 9, "filter_levels": [1]}, "8 rows .* leave out filter_levels"),
    ],
)
def test_futurex_says_when_it_has_fewer_rows_than_asked(arguments, said, task_arguments):
    with pytest.warns(DataWarning, match=said):
        FutureXPast(**task_arguments["FutureXPast-v0"] | arguments)


@pytest.mark.parametrize(
    ("name", "arguments", "argument", "raised"),
    [
        ("CzechBeer-v0", {}, "eval_size", 9),
        ("WordCount-v0", {}, "num_examples", 200),
        ("NighttimeLights-v0", {}, "test_size", 0.5),
        ("NighttimeLights-v0", {"max_examples": 2}, "max_examples", 3),
        ("SpamDetection-v0", {"max_examples": 2}, "max_examples", 3),
        ("FutureXPast-v0", {}, "num_eval_examples", 9),
        ("Classify-v0", {}, "test_size", 0.5),
    ],
)
def test_a_task_names_what_gives_more_eval_examples(
    name, arguments, argument, raised, task_arguments
):
    task = load_task(name, task_arguments[name] | arguments)
    larger = load_task(name, task_arguments[name] | {argument: raised})
    assert task.eval_size_argument == argument
    assert len(larger.examples("eval")) > len(task.examples("eval"))
