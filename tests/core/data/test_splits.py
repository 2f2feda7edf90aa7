"""How many rows are held out, and which ones stay so as a dataset grows."""

import random
import shutil
from collections import Counter

import pytest
from PIL import Image

from czech_beer_brand_name import CzechBeer
from czech_beer_brand_name.task import STARTER_SET
from futurex_past import FutureXPast
from guessgym import DataWarning, InputError
from guessgym.data.splits import hold_out
from guessgym.registry import load_task
from guessgym.task import fingerprints_of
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
def test_five_new_rows_in_400_move_few_held_out_ones(name, path, arguments, tmp_path):
    def load(rows, **more):
        file = write_jsonl(tmp_path / "rows.jsonl", rows)
        return load_task(name, {path: file, **arguments, **more})

    rows = read_jsonl(STARTER_SET)
    before, other_seed = load(rows), load(rows, seed=1)
    rows += random.Random(0).sample(read_jsonl(STARTER_SET.with_name("other_styles.jsonl")), 5)
    after = load(rows[::-1])
    assert len(held_out(before)) == len(held_out(after)) == 40
    assert len(held_out(before) - held_out(after)) <= 2
    assert len(held_out(before) - held_out(other_seed)) > 30
    assert len({example.answer for example in after.examples("train")}) == 20


def test_the_split_of_photos_outlives_new_ones(tmp_path):
    arguments = {"images_dir": write_photos(tmp_path, 20)}
    before = held_out(load_task("ClassifyImages-v0", arguments))
    Image.new("RGB", (8, 8)).save(tmp_path / "blue/00.jpg")
    after = held_out(load_task("ClassifyImages-v0", arguments))
    assert len(before) == len(after) == 12 and len(before - after) <= 1


def test_copies_have_ids_of_their_own(tmp_path):
    rows = write_jsonl(tmp_path / "a.jsonl", beer_rows(2) * 3)
    task = CzechBeer(dataset_path=rows, eval_size=9)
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


@pytest.mark.parametrize("seed", range(30))
def test_hold_out_keeps_its_promises_on_random_rows(seed):
    rng = random.Random(seed)
    rows = [
        (rng.choice("aaabbc"), *(str(rng.randrange(150)) for _ in range(rng.randint(1, 2))))
        for _ in range(rng.randint(1, 80))
    ]
    size = rng.randrange(len(rows) + 2)

    def split(rows):
        return [sorted(side) for side in hold_out(rows, size, 0, lambda r: r[1:], lambda r: r[0])]

    train, held_out = split(rows)
    assert sorted(train + held_out) == sorted(rows)
    assert {row[0] for row in train} == {row[0] for row in rows}
    assert {f for row in train for f in row[1:]}.isdisjoint(f for r in held_out for f in r[1:])
    assert split(rows[::-1]) == [train, held_out]


def test_labels_are_in_proportion_in_eval_and_at_the_head_of_train():
    rows = [("rare" if n % 5 == 0 else "common", str(n)) for n in range(2000)]
    for seed in range(5):
        train, held_out = hold_out(rows, 400, seed, lambda row: row[1:], lambda row: row[0])
        assert Counter(label for label, _ in held_out) == {"common": 320, "rare": 80}
        assert 2 <= sum(label == "rare" for label, _ in train[:50]) <= 20


def test_a_row_with_very_many_copies_does_not_swell_eval():
    rows = ["same"] * 60 + [str(n) for n in range(40)]
    assert {len(hold_out(rows, 20, seed, lambda row: [row])[1]) for seed in range(20)} == {20}


@pytest.mark.parametrize("eval_file", [False, True])
@pytest.mark.parametrize(
    ("name", "path", "eval_path", "arguments"),
    [
        ("CzechBeer-v0", "dataset_path", "eval_dataset_path", {}),
        ("CzechBeerHints-v0", "dataset_path", "eval_dataset_path", {}),
        ("Classify-v0", "data_path", "eval_path", COLUMNS),
    ],
)
def test_copies_are_never_on_both_sides(name, path, eval_path, arguments, eval_file, tmp_path):
    rows = read_jsonl(STARTER_SET)[:100]
    copies = [{"brand": r["brand"], "description": f' "{r["description"].upper()}"'} for r in rows]
    arguments = arguments | {path: write_jsonl(tmp_path / "a.jsonl", rows + copies)}
    if eval_file:
        arguments[eval_path] = write_jsonl(tmp_path / "b.jsonl", rows[::5])
    task = load_task(name, arguments)
    train, held_out = (
        {e.text.strip(' "').upper() for e in task.examples(split)} for split in ("train", "eval")
    )
    assert train and held_out and train.isdisjoint(held_out)


def test_a_beer_row_is_known_by_every_description_whichever_levels_are_used():
    brief = CzechBeer(description_levels="brief").examples("eval")
    hints = load_task("CzechBeerHints-v0", {}).examples("eval")
    assert list(map(fingerprints_of, brief)) == list(map(fingerprints_of, hints))
    assert {len(fingerprints_of(example)) for example in brief} == {4}


def test_a_renamed_copy_of_an_eval_photo_leaves_train(tmp_path):
    (tmp_path / "eval/red").mkdir(parents=True)
    write_photos(tmp_path / "train")
    shutil.copy(tmp_path / "train/red/0.jpg", tmp_path / "eval/red/other.jpg")
    folders = {"images_dir": tmp_path / "train", "eval_images_dir": tmp_path / "eval"}
    assert len(load_task("ClassifyImages-v0", folders).examples("train")) == 14


def test_training_holds_futurex_rows_out_and_gymnasium_gets_them_all(task_arguments):
    given = {"data_dir": task_arguments["FutureXPast-v0"]["data_dir"]}
    task = FutureXPast(**FutureXPast.training_defaults(given), **given)
    train, held_out = ({e.text for e in task.examples(split)} for split in ("train", "eval"))
    assert (len(train), len(held_out), len(train | held_out)) == (24, 6, 30)
    assert len(FutureXPast(**given).examples("eval")) == 30


def test_the_argument_that_asked_for_a_stable_split_is_explained():
    with pytest.raises(InputError, match="every split is stable"):
        CzechBeer(stable_split=True)
