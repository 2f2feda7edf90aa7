"""`guessgym demo` in a real browser."""

import re

import pytest

from guessgym import read_table
from guessgym_train import train
from guessgym_train.runs.folder import RunFolder
from pages import demo, expect
from samples import ROOT, write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore::guessgym.DataWarning")
MARKUP = "<img src=x onerror=\"document.title='run'\">**b**"


def test_a_text_is_ranked_and_a_table_is_labelled(trained_run, browser, tmp_path, monkeypatch):
    right = next(r for r in RunFolder(trained_run).read_stages()["grpo"] if r.guess == r.answer)
    table = write_jsonl(tmp_path / "in.jsonl", [{"text": t} for t in (right.text, MARKUP, "=A1")])
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    with demo(trained_run, browser) as page:
        page.set_viewport_size({"width": 390, "height": 800})
        page.get_by_label("Text", exact=True).fill(right.text)
        page.get_by_role("button", name="Guess").click()
        expect(page.get_by_test_id("label-output-value")).to_have_text(right.answer)
        page.locator("input[type=file]").first.set_input_files(table)
        with page.expect_download() as download:
            page.locator("a[download='predictions.csv']").click()
        rows = read_table(download.value.path(), ["text", "guess"])
        expect(page.get_by_label("Outcome")).to_have_value(re.compile("formula"))
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        assert list(scratch.rglob("in.jsonl"))
        about = page.get_by_role("textbox").first.input_value()
        assert about.startswith("beer, trained on CzechBeer-v0. Its labels: ")
        page.get_by_label("number input for Least confidence").fill("0.5")
        expect(page.locator("a[download='predictions.csv']")).to_have_count(0)
    assert not list(scratch.rglob("in.jsonl"))
    assert (rows[0].text("guess"), rows[1].text("text")) == (right.answer, MARKUP)


def test_a_game_is_watched_and_played(quick, browser, tmp_path):
    train(quick(env_id=f"{ROOT}/tests/support/games.py:Echo", env_args='{"letters": "a"}'))
    with demo(tmp_path / "run", browser) as page:
        story, typed = page.get_by_label("Transcript"), page.get_by_label("Your reply")
        for reply, shown in ((MARKUP, "a"), ("a", "a\n\nNot solved, for a reward of 1.00.")):
            before = story.input_value()
            typed.fill(reply)
            typed.press("Enter")
            expect(story).to_have_value(f"{before}\n> {reply}\n{shown}")
        typed.fill("late")
        typed.press("Enter")
        expect(page.get_by_text("This episode is over")).to_be_visible()
        page.get_by_role("button", name="Next episode").click()
        expect(page.get_by_label("Episode", exact=True)).to_have_value("2")
        expect(story).to_have_value("a")
        page.get_by_role("button", name="Watch the model").click()
        expect(story).to_have_value(re.compile(r"a\n> .*\na\n> .*for a reward", re.DOTALL))
