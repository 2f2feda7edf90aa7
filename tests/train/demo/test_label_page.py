"""The page of a run with labels, and the command that serves it."""

import os
import re
import shutil
import subprocess

import pytest

from guessgym import read_table
from guessgym_train.runs.folder import RunFolder
from pages import MARKUP, demo, expect, opened, send
from samples import BIN, free_port, write_jsonl

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::guessgym.DataWarning")]

# A browser fires this event when a file is dragged from the desktop.
DROP = """(zone, [name, bytes]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    zone.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""


def drop(page, name, content):
    zone = page.locator("#table button", has_text="Drop File Here")
    zone.evaluate(DROP, [name, list(content)])


def downloaded(page, name, encoding=None):
    with page.expect_download() as download:
        page.locator(f"a[download='{name}']").click()
    return read_table(download.value.path(), ["guess"], encoding=encoding)


def rightly_guessed(run):
    return next(each for each in RunFolder(run).read_kept_stage() if each.guess == each.answer)


def test_the_command_serves_a_page_that_guesses_texts_and_labels_tables(
    trained_run, browser, tmp_path
):
    port = free_port()
    address = f"http://127.0.0.1:{port}"
    command = [BIN / "guessgym", "demo", trained_run, "--port", str(port)]
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    environment = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            assert any(address in line for line in process.stdout)
            with opened(address, browser) as page:
                guess_texts(page, rightly_guessed(trained_run))
                label_tables(page, rightly_guessed(trained_run), tmp_path)
            assert list(scratch.rglob("in.jsonl"))
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()
    assert not list(scratch.rglob("in.jsonl"))


def guess_texts(page, right):
    guess = page.locator("#guess")
    expect(page.locator(".heading")).to_contain_text("trained on CzechBeer-v0. Its labels: ")
    send(page, "Text", right.text)
    expect(guess.locator(".chance").first).to_have_text(
        re.compile(rf"{right.answer}\s*0\.\d\d\s*$")
    )
    page.keyboard.press("x")
    expect(guess).not_to_contain_text(right.answer)


def label_tables(page, right, tmp_path):
    outcome = page.locator("#labelled")
    texts = [right.text, MARKUP, "=A1"]
    table = tmp_path / "in.jsonl"
    write_jsonl(table, [{"text": text} for text in texts])
    drop(page, "in.jsonl", table.read_bytes())
    rows = downloaded(page, "in-predictions.csv")
    assert rows[0].text("guess") == right.answer
    assert rows[1].text("text") == MARKUP
    expect(outcome).to_contain_text("formula")

    drop(page, "old.csv", "id,popis\n1,žlutý kůň\n".encode("cp1250"))
    expect(outcome).to_contain_text(
        re.compile("old.csv, line 2: not valid UTF-8.* under “Encoding”")
    )
    expect(page.locator("a[download]")).to_have_count(0)
    send(page, "Encoding", "cp1250")
    expect(outcome).to_contain_text("Found: 'id', 'popis'. Type the name of the one with the texts")
    send(page, "Column to label", "popis")
    [row] = downloaded(page, "old-predictions.csv", "cp1250")
    assert row.text("popis") == "žlutý kůň"

    page.get_by_label("number input for Least confidence").fill("0.5")
    expect(page.locator("a[download]")).to_have_count(0)
    drop(page, "scan.pdf", b"%PDF-1.7\n\xe2\xe3")
    expect(outcome).to_contain_text("scan.pdf: not a table")
    expect(page.get_by_label("Encoding")).to_have_value("")


def test_an_uncalibrated_run_shows_no_confidence(trained_run, browser, tmp_path):
    run = shutil.copytree(trained_run, tmp_path / "run")
    (run / "calibration.json").unlink()
    right = rightly_guessed(run)
    with demo(run, browser) as page:
        send(page, "Text", right.text)
        expect(page.locator("#guess h2")).to_have_text(right.answer)
        expect(page.locator("#guess")).to_contain_text("not calibrated")
        expect(page.locator("#guess")).not_to_contain_text(re.compile(r"\d"))
        expect(page.get_by_text("Least confidence")).to_be_hidden()
        drop(page, "in.csv", b"text\nold red goat\n")
        assert len(downloaded(page, "in-predictions.csv")) == 1


def test_a_text_with_hardly_any_confidence_fits_no_label(trained_run, browser, tmp_path):
    run = RunFolder(shutil.copytree(trained_run, tmp_path / "run"))
    run.write("calibration.json", run.read("calibration.json") | {"slope": 0.05, "offset": -10})
    with demo(run.path, browser) as page:
        send(page, "Text", "What is the weather like?")
        expect(page.locator("#guess h2")).to_have_text("This fits no label")
        expect(page.locator(".chance")).to_have_count(0)
