"""What is particular to word count, night lights, spam, FutureX and Classify."""

import os
import subprocess

import pytest
from PIL import Image

from finalyser_nighttime_lights import NighttimeLights, features
from finalyser_nighttime_lights.amounts import read_amount
from futurex_past import FutureXPast
from guessgym import DataWarning, Example, InputError
from guessgym.registry import installed_tasks, load_task
from guessgym.task import text_of
from guessgym_classify import Classify
from samples import BIN, futurex_row, write_futurex, write_jsonl, write_night_lights, write_photos
from spam_detection_rl_environment import SpamDetection
from word_count import WordCount
from word_count.task import WordCountConfig

pytestmark = pytest.mark.filterwarnings("ignore::guessgym.DataWarning")


def everything(task):
    return task.examples("train") + task.examples("eval")


@pytest.mark.parametrize("name", installed_tasks())
def test_every_task_takes_a_system_prompt(name, task_arguments, tmp_path):
    arguments = task_arguments.get(name) or {"images_dir": write_photos(tmp_path)}
    plain, told = (load_task(name, arguments | more) for more in ({}, {"system_prompt": "Be."}))
    example = plain.examples("eval")[0]
    system, *rest = told.messages(example)
    assert (system["role"], text_of(system["content"])) == ("system", "Be.")
    assert rest == plain.messages(example) and told.data_hash() != plain.data_hash()


def test_a_task_that_places_its_own_system_prompt_gets_no_second():
    class Config(WordCountConfig):
        system_prompt: str = "Be."

    class Own(WordCount):
        config_class = Config

        def messages(self, example):
            own = {"role": "system", "content": self.config.system_prompt}
            return [own, *super().messages(example)]

    assert [turn["role"] for turn in Own().messages(Example("", ""))] == ["system", "user"]


@pytest.mark.parametrize("bounds", [(1, 4), (5, 50)])
def test_word_counts_are_true_and_in_range(bounds):
    task = WordCount(num_examples=200, min_words=bounds[0], max_words=bounds[1])
    assert (len(task.examples("train")), len(task.examples("eval"))) == (200, 40)
    assert all(
        bounds[0] <= len(e.text.split()) == int(e.answer) <= bounds[1] for e in everything(task)
    )


@pytest.mark.parametrize(
    ("guess", "reward"),
    [("007", 1.3), ("8", 0.25), ("5", 0.22), ("10", 0.2), ("seven", 0.2), ("", 0)],
)
def test_word_count_rewards(guess, reward):
    task = WordCount()
    assert task.score(Example("", "", "7"), task.reply(guess)).reward == pytest.approx(reward)


def test_passages_of_train_and_eval_share_no_word_of_the_file(tmp_path):
    (tmp_path / "a.txt").write_text(" ".join(f"w{n}" for n in range(900)), "utf-16")
    task = WordCount(text_path=tmp_path / "a.txt")
    train, held_out = (
        {w for e in task.examples(s) for w in e.text.split()} for s in ("train", "eval")
    )
    assert train.isdisjoint(held_out)


@pytest.mark.parametrize(
    ("reply", "amount"),
    [
        ("In 2016 about 1,234,567.", 1234567),
        ("$1.2 trillion", 1.2e12),
        ("450bn", 4.5e11),
        ("1.2e12", 1.2e12),
        ("1.5 × 10^9 dollars", 1.5e9),
        ("<answer>5 million</answer> in 2016", 5e6),
        ("7 <think>9</think>", 7),
        ("3 mostly", 3),
        ("**1.2** trn", 1.2e12),
        ("\\boxed{1{,}200 \\text{ billion}}", 1.2e12),
        *((reply, None) for reply in ("NaN", "inf", "-5", "-$5 billion", "1e999", "<think>4")),
    ],
)
def test_reading_amounts(reply, amount):
    assert read_amount(reply) == amount


@pytest.mark.parametrize(
    ("scale", "guess", "accuracy"),
    [("relative", "150", 0.5), ("relative", "900", 0), ("log", "1000", 0.5), ("log", "0", 0)],
)
def test_night_light_accuracy(task_arguments, scale, guess, accuracy):
    task = NighttimeLights(**task_arguments["NighttimeLights-v0"], accuracy_scale=scale)
    assert task.score(Example("", "", "100"), guess).metrics == {"accuracy": accuracy, "format": 1}


def test_night_lights_count_skips_cache_features_and_read_wide_tables(tmp_path, monkeypatch):
    root = write_night_lights(tmp_path / "lights")
    wide = tmp_path / "wide.csv"
    wide.write_text(
        '"Data Source","WDI",\n\n"Country Code","1999","2000",\nAAA,1,5,\nAAB,,7,\nAAC,2,,\n'
    )
    with pytest.warns(DataWarning, match="Skipped 16 images with no GDP"):
        first = NighttimeLights(root_path=root, gdp_path=wide)
    assert {example.answer for example in everything(first)} == {"5", "7"}
    assert all(example.group[:3] not in example.text for example in everything(first))
    monkeypatch.delattr(features, "measure")
    assert NighttimeLights(root_path=root, gdp_path=wide).data_hash() == first.data_hash()


def test_night_lights_find_the_nearest_table_above_the_images(tmp_path, monkeypatch):
    whole = NighttimeLights(root_path=write_night_lights(tmp_path / "lights"))
    (tmp_path / "gdp_melted.csv").write_text("code,year,gdp\nAAA,2000,1")
    monkeypatch.chdir(tmp_path / "lights/deep/er")
    assert NighttimeLights(root_path=".").data_hash() == whole.data_hash()


@pytest.mark.slow
def test_a_200_megapixel_image_loads(tmp_path):
    Image.new("L", (43_200, 4_700), 20).save(tmp_path / "RUS_2000.jpeg")
    assert features.measure(tmp_path / "RUS_2000.jpeg").total_light == 43_200 * 4_700 * 20


@pytest.mark.parametrize(
    ("task", "argument"), [(NighttimeLights, "root_path"), (Classify, "data_path")]
)
def test_a_needed_argument_is_named(task, argument):
    with pytest.raises(InputError, match=argument):
        task()


def test_spam_folder_labels_cuts_and_overlap(tmp_path):
    (tmp_path / "train.csv").write_text("Message,Category\nhi,ham\nwin,1\nsame text,0\n")
    (tmp_path / "test.tsv").write_text("Not Spam\tsame text\nspam\t" + "x" * 50)
    with pytest.warns(DataWarning, match="Cut 1 texts"):
        task = SpamDetection(data_path=tmp_path, max_chars=20)
    assert {(e.text, e.answer) for e in task.examples("train")} == {
        ("hi", "not_spam"),
        ("win", "spam"),
    }
    assert {e.text for e in task.examples("eval")} == {"same text", "x" * 20}
    assert task.score(Example("", "", "not_spam"), "<answer>Not spam</answer>").reward == 1
    (tmp_path / "train.csv").write_text("text,label\nhi,maybe\n")
    with pytest.raises(InputError, match="line 2: the label 'maybe'"):
        SpamDetection(data_path=tmp_path)


def test_spam_loads_through_datasets(tmp_path):
    for split in ("train", "test"):
        write_jsonl(
            tmp_path / f"{split}.jsonl",
            [{"text": f"{split} {n}", "label": "spam"} for n in range(4)],
        )
    task = SpamDetection(dataset_name=str(tmp_path), max_examples=3)
    assert [e.text[:4] for e in everything(task)] == ["trai"] * 3 + ["test"] * 3


@pytest.mark.parametrize(
    ("task", "argument"), [("SpamDetection-v0", "data_path"), ("futurex-past", "data_dir")]
)
@pytest.mark.slow
def test_an_unreachable_hub_names_the_local_argument(task, argument):
    closed_port = {**os.environ, "HF_HUB_OFFLINE": "0", "HF_ENDPOINT": "http://127.0.0.1:9"}
    result = subprocess.run(
        [BIN / "guessgym", "play", task],
        env=closed_port,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert result.returncode == 2 and f"pass {argument}" in result.stderr


MANY = [f"team {n}" for n in range(34)]


@pytest.mark.parametrize(
    ("gold", "options", "right", "wrong"),
    [
        (
            "['A', 'C']",
            ["x", "y", "1,000 or more"],
            ["C,A", "x, 1,000 or more", "['A', 'C']", "[A, C]"],
            ["A", "A, B, C", "a, c"],
        ),
        ("['a']", MANY, ["a", "team 32"], ["A"]),
        ("['[', ']', '\\\\']", MANY, ["[, \\, ]"], ["\\"]),
        ("[6923.20]", [], ["6,923.2", "6.9232e3"], ["6923"]),
        ("[Yes]", [], ["Yes"], ["yes", "Yes, No"]),
        ("['b, c', '甲']", [], ["b, c，甲"], ["甲, b, c"]),
    ],
)
def test_futurex_answers(tmp_path, gold, options, right, wrong):
    task = FutureXPast(data_dir=write_futurex(tmp_path, [futurex_row("q", "Who?", gold, options)]))
    [example] = task.examples("eval")
    assert "boxed" not in example.text and all(option in example.text for option in options)
    scores = [task.score(example, task.reply(a)).metrics["exact_match"] for a in right + wrong]
    assert scores == [1] * len(right) + [0] * len(wrong)


def test_futurex_arguments(tmp_path):
    rows = [
        futurex_row("q", "Many?", "['a']", MANY, level=2),
        futurex_row("r", "Rain?", "['Yes']", boxed="\\boxed{Yes} or \\boxed{No}"),
        futurex_row("s", "Open?", "[]"),
    ]
    folder = write_futurex(tmp_path, rows)

    def metrics(reply, **arguments):
        task = FutureXPast(data_dir=folder, **arguments)
        [example] = task.examples("eval")
        return list(task.score(example, reply).metrics.values())

    assert metrics("<answer>Yes</answer>", mcq_only=False) == [1, 0]
    assert metrics(
        "<answer>yes</answer>", filter_levels=[1], use_think=False, lowercase_compare=True
    ) == [1, 1]
    assert metrics(
        "hm</think><answer> Yes</answer>", mcq_only=False, strip_whitespace_compare=False
    ) == [0, 1]
    assert metrics("<answer>A</answer>", mcq_only=True, lowercase_compare=True) == [0, 0]
    with pytest.warns(DataWarning) as caught:
        task = FutureXPast(data_dir=folder, system_prompt="Be brief.", mcq_only=False)
    assert "Skipped 1 rows" in str(caught[0].message) and "mirrors" in str(caught[1].message)
    system, user = task.messages(task.examples("eval")[0])
    assert system["content"] == "Be brief." and "Yes or No" in user["content"]


def test_classify_weighs_levels(task_arguments):
    arguments = task_arguments["Classify-v0"]
    task = Classify(**arguments)
    assert {(e.level, task.score(e, task.gold_reply(e)).reward) for e in everything(task)} == {
        ("1", 1.05),
        ("2", 3.05),
    }
    with pytest.raises(InputError, match="Unknown level in level_rewards 'hard'"):
        Classify(**arguments | {"level_rewards": {"hard": 2}})


def test_copies_of_a_task_leave_it_as_it_was(task_arguments):
    task = Classify(**task_arguments["Classify-v0"])
    before = task.data_hash()
    unlisted = Classify(**task_arguments["Classify-v0"], include_labels=False)
    assert task.without_listed_labels().data_hash() == unlisted.data_hash() != before
    smaller = task.with_examples(task.examples("train"), task.examples("eval")[:1])
    assert len(smaller.examples("eval")) == 1 and smaller.data_hash() != before
    assert task.data_hash() == before
