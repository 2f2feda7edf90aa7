"""Which labels are one class, and which class a reply or a photo's name stands for."""

import json
import warnings

import pyarrow
import pyarrow.parquet
import pytest

from czech_beer_brand_name.photos.sources import find_photos
from guessgym import DataWarning, InputError
from guessgym.registry import load_task
from samples import ROOT, write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore::guessgym.DataWarning")
FAULTS = ROOT / "tests/faults"


def classify(path, **arguments):
    return load_task("Classify-v0", {"data_path": path, **arguments})


@pytest.fixture
def with_labels(tmp_path):
    def load(labels, **arguments):
        rows = [{"text": f"note {n}", "label": label} for n, label in enumerate(labels * 2)]
        return classify(write_jsonl(tmp_path / "rows.jsonl", rows), **arguments)

    return load


def rewarded(task, answer):
    examples = task.examples("train")
    return {e.answer for e in examples if task.score(e, task.reply(answer)).metrics["exact_match"]}


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("ratings.csv", {"AA+", "AA", "AA-", "BBB", "BBB-"}),
        ("tones.csv", {"ma", "má", "mà", "mã"}),
        ("signs.csv", {"1", "-1", "C", "C#"}),
        ("float_labels.csv", {"0", "1"}),
    ],
)
def test_each_label_earns_reward_only_for_itself(name, labels):
    task = classify(FAULTS / name)
    assert set(task.candidates) == labels
    assert all(rewarded(task, label) == {label} for label in labels)


@pytest.mark.parametrize(
    "pair",
    [
        (".5", "5"),
        ("10%", "10"),
        ("mW", "MW"),
        ("1:11", "11:1"),
        ("👍🏻", "👍🏿"),
        ("1 11", "11 1"),
    ],
)
def test_labels_that_look_alike_stay_apart_and_are_reported(with_labels, pair):
    with pytest.warns(DataWarning, match="Kept apart"):
        task = with_labels(pair)
    assert [rewarded(task, label) for label in pair] == [{pair[0]}, {pair[1]}]


@pytest.mark.parametrize(
    "spellings",
    [
        ("not spam", "Not Spam", "NOT  SPAM", "not_spam"),
        ("billing", "billing.", "ｂｉｌｌｉｎｇ"),
        ("1", "1.0", "+1", "１"),
        ("0.5", ".50"),
    ],
)
def test_case_spacing_and_equal_numbers_merge_and_are_reported(with_labels, spellings):
    with pytest.warns(DataWarning, match="Merged spellings") as caught:
        assert with_labels(spellings).candidates == [spellings[0]]
    assert all(repr(spelling) in str(caught[0].message) for spelling in spellings)


@pytest.mark.parametrize(
    ("answer", "label"),
    [
        *((answer, "-1") for answer in ('"-1"', "**-1**", "(-1)", "−1", "-1.0", "`-1`.")),
        ("C#.", "C#"),
        ("c", "C"),
        ("**aa-**", "AA-"),
        ("MÁ", "má"),
        ("cafe!", "café"),
        ("why?", "why?"),
        *((answer, None) for answer in ("mā", "mw", ".1", "1 or -1")),
    ],
)
def test_a_reply_is_folded_only_where_one_label_results(with_labels, answer, label):
    labels = ["1", "-1", "C", "C#", "AA", "AA-", "ma", "má", "mW", "MW", "café", "why", "why?"]
    assert rewarded(with_labels(labels), answer) == ({label} if label else set())


def class_label_file(path, names, numbers):
    features = {"label": {"_type": "ClassLabel", "names": names}}
    table = pyarrow.table({"text": [f"note {n}" for n in range(len(numbers))], "label": numbers})
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pyarrow.parquet.write_table(table.replace_schema_metadata(metadata), path)
    return path


def answers(task):
    return {e.text: e.answer for e in task.examples("train") + task.examples("eval")}


def test_class_labels_give_their_names(tmp_path):
    path = class_label_file(tmp_path / "a.parquet", ["neg", "pos"], [0, -1, 1])
    with pytest.warns(DataWarning, match="Skipped 1 rows with no label"):
        assert answers(classify(path)) == {"note 0": "neg", "note 2": "pos"}
    with pytest.raises(InputError, match="nor any other has a label"):
        classify(class_label_file(path, ["neg", "pos"], [-1, -1]))


@pytest.mark.parametrize(
    ("names", "spam"), [(["spam", "ham"], 0), (["spam", "fine"], 0), (["fine", "junk"], 1)]
)
def test_spam_heeds_class_names(tmp_path, names, spam):
    path = class_label_file(tmp_path / "a.parquet", names, [0, 1])
    assert answers(load_task("SpamDetection-v0", {"data_path": path})) == {
        f"note {spam}": "spam",
        f"note {1 - spam}": "not_spam",
    }


def test_multi_label_files_are_named(with_labels):
    for labels in (["4,27", "3"], ["joy", "fear", "joy; fear"]):
        with pytest.warns(DataWarning, match="looks multi-label"):
            with_labels(labels)
    for several in (["a", "b"], "['a', 'b']"):
        with pytest.raises(InputError, match=r"line 2.*looks multi-label"):
            with_labels(["a", several])
    with warnings.catch_warnings(action="error"):
        assert len(with_labels(["Paris, France", "Lyon, France"]).candidates) == 2


def test_the_labels_can_be_left_out_of_the_prompt(with_labels):
    assert with_labels(["a", "b"], include_labels=False).instructions == (
        "Choose the label that fits the text.\nReply as <answer>label</answer>."
    )


@pytest.mark.parametrize(
    ("name", "brand", "noted"),
    [
        ("Kozel/bottle1.png", "Kozel", True),
        ("Kozel/kozel_cerny.jpg", "Kozel", True),
        ("train/Kozel/front/on_table.jpg", "Kozel", True),
        ("Kozel/dark/kozel_1.jpg", "Kozel", False),
        ("Kozel/IMG_1.jpg", "Kozel", False),
        ("kozel_cerny.jpg", "Kozel Cerny", False),
        ("bottles/2026-05-01/zubr_1.jpg", "Zubr", False),
    ],
)
def test_a_brands_folder_wins_over_the_file_name(tmp_path, capsys, name, brand, noted):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).touch()
    assert [photo.brand for photo in find_photos(tmp_path, None)] == [brand]
    assert ("The folder gives the brand" in capsys.readouterr().err) == noted
