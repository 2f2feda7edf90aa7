"""The tasks on other people's files; docs/development.md lists what GUESSGYM_DATA holds."""

import json
import subprocess
import sys

import pyarrow.parquet
import pytest

from czech_beer_brand_name import CzechBeer
from czech_beer_brand_name.photos.sources import find_photos
from finalyser_nighttime_lights import NighttimeLights
from finalyser_nighttime_lights.features import measure
from finalyser_nighttime_lights.gdp import read_gdp
from futurex_past import FutureXPast
from guessgym.data.images import data_url, read_square
from samples import ROOT
from spam_detection_rl_environment import SpamDetection
from word_count import WordCount

pytestmark = pytest.mark.filterwarnings("ignore::guessgym.DataWarning")


def test_every_sms_row_is_read(real_data):
    task = SpamDetection(data_path=real_data / "spam/SMSSpamCollection")
    rows = [*task.examples("train"), *task.examples("eval"), *task.set_aside]
    assert (len(rows), sum(row.answer == "spam" for row in rows)) == (5574, 747)


@pytest.mark.slow
def test_no_deysi_test_text_is_left_in_train(real_data):
    task = SpamDetection(data_path=real_data / "spam/deysi")
    assert len(task.examples("eval")) == 2725
    assert {e.text for e in task.examples("train")}.isdisjoint(
        e.text for e in task.examples("eval")
    )


@pytest.mark.slow
def test_the_audit_shows_deysis_shortcut(real_data, cli):
    _, output, _ = cli(
        "audit", "SpamDetection-v0", "-a", {"data_path": str(real_data / "spam/deysi")}
    )
    assert "contains '!' scores 0.8" in output


@pytest.mark.parametrize(("schema", "count"), [("2025", 8), ("2026", 300)])
def test_every_futurex_row_scores_its_own_gold(real_data, schema, count):
    folder = real_data / "futurex" / schema
    task, raw = FutureXPast(data_dir=folder), pyarrow.parquet.read_table(folder).to_pylist()
    assert len(task.examples("eval")) == count
    for example in task.examples("eval"):
        row = raw[example.position - 1]
        for answer in (example.answer, row.get("ground_truth") or row["answer"]):
            assert task.score(example, task.reply(answer)).reward == 1.2
        assert task.score(example, "").metrics["exact_match"] == 0
        assert "boxed" not in example.text
        assert ("\nB. " in row["prompt"]) == ("\nB. " in example.text)


@pytest.mark.slow
def test_sanity_check_script(real_data):
    flags = [
        "--num-train",
        "10",
        "--num-eval",
        "3",
        "--use-think",
        "true",
        "--data-dir",
        real_data / "futurex/2026",
    ]
    report = json.loads(
        subprocess.check_output([sys.executable, ROOT / "scripts/sanity_check.py", *flags])
    )
    assert report["train"]["examples"] == 10 and report["eval"]["reward"] == pytest.approx(1.2)


@pytest.mark.slow
def test_night_lights(real_data):
    folder = real_data / "nightlights"
    task = NighttimeLights(root_path=folder / "kaggle_layout")
    train, held_out = (
        {e.id.rpartition("/")[2][:8] for e in task.examples(s)} for s in ("train", "eval")
    )
    assert train.isdisjoint(held_out) and len(train | held_out) > 150
    assert read_gdp(next(folder.glob("API_*.csv")))["CZE", 2010] == pytest.approx(2.07e11, rel=0.01)
    assert measure(folder / "kaggle_sample_india.jpeg")[:2] == (3797, 3693)


def test_passages_from_a_book(real_data):
    examples = WordCount(text_path=real_data / "text/alice_11-0.txt").examples("train")
    assert all(len(e.text.split()) == int(e.answer) and "\ufeff" not in e.text for e in examples)


@pytest.mark.parametrize(("folder", "count"), [("beer", 17), ("beer/caps", 79)])
@pytest.mark.slow
def test_every_photo_opens(real_data, folder, count):
    photos = find_photos(real_data / folder, real_data / folder / "labels.jsonl")
    assert len({data_url(read_square(photo.path)) for photo in photos}) == count
    assert folder != "beer" or {photo.brand for photo in photos} <= set(CzechBeer().candidates)
