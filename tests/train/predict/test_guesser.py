"""Using a trained model: `Guesser`, `predict`, confidence and serving an export."""

import csv
import json
import subprocess
import time

import httpx
import numpy as np
import pytest
import transformers

from guessgym import DataWarning, read_table
from guessgym_train import Guesser
from guessgym_train.engine.plain import PlainEngine
from guessgym_train.predict.confidence import Platt, calibration_error
from guessgym_train.runs.folder import RunFolder
from loopback import is_up
from samples import BIN, EMBLEMS, beer_rows, free_port, write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore::guessgym.DataWarning")


@pytest.fixture(scope="module")
def solved(trained_run):
    return [r for r in RunFolder(trained_run).read_stages()["grpo"] if r.guess == r.answer]


def test_the_guesser_agrees_with_the_run_and_with_exact_ranking(trained_run, solved, cli):
    guesser, texts = Guesser.load(trained_run), [rollout.text for rollout in solved]
    assert sorted(guesser.labels) == sorted(EMBLEMS)
    assert guesser.predict(texts) == [rollout.answer for rollout in solved]
    shares = guesser.predict_proba(texts)
    np.testing.assert_allclose(shares.sum(axis=1), 1)
    exact = json.loads(cli("guess", "--adapter", trained_run, texts[0], "--json")[1])
    by_label = {guess["answer"]: guess["probability"] for guess in exact["guesses"]}
    assert shares[0] == pytest.approx([by_label[label] for label in guesser.labels], abs=0.03)
    assert exact["calibrated"] and 0 < exact["confidence"] < 1


@pytest.mark.usefixtures("float32")
def test_a_guess_is_the_same_alone_in_a_batch_and_off_the_tree(trained_run, solved):
    guesser, texts = Guesser.load(trained_run), [*(r.text for r in solved), "old", "goat goat"]

    def answers(batches):
        guesses = [guess for batch in batches for guess in guesser._stream(batch)]
        return np.array([[guess.confidence, *guess.probabilities] for guess in guesses])

    together = answers([texts])
    np.testing.assert_allclose(answers([[text] for text in texts]), together, atol=1e-3)
    guesser._policy.engine = PlainEngine(guesser._policy.model, 256)
    np.testing.assert_allclose(answers([texts]), together, atol=1e-3)


def test_a_text_that_fits_no_label_gets_no_guess(trained_run, solved):
    guesser, texts = Guesser.load(trained_run), [solved[0].text, "Where is my tax refund?"]
    known, foreign = guesser.confidence(texts)
    assert known > 0.4 > 0.1 > foreign
    assert guesser.predict(texts, min_confidence=0.4) == [solved[0].answer, None]


def test_calibration_mends_overconfidence():
    rng = np.random.default_rng(0)
    odds = rng.normal(1.5, 1.5, 4000)
    shares, right = 1 / (1 + np.exp(-3 * odds)), rng.random(4000) < 1 / (1 + np.exp(-odds))
    fitted = Platt.fit(shares[:400], right[:400], np.ones(400))
    mended = fitted.scaled(shares[400:])
    assert calibration_error(mended, right[400:]) < 0.04 < calibration_error(shares, right)


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "jsonl", "parquet"])
def test_predictions_line_up_with_the_input(suffix, trained_run, solved, tmp_path, cli):
    texts = [solved[0].text, "", "=1+1", "goat " * 2000, solved[1].text]
    with open(tmp_path / "in.csv", "w", newline="", encoding="utf-8") as file:
        rows = [[f"00{n}", text] for n, text in enumerate(texts)]
        csv.writer(file, delimiter=";").writerows([["id", "Text"], *rows])
    command = ["predict", trained_run, tmp_path / "in.csv", "-o", out := tmp_path / f"o.{suffix}"]
    status, output, _ = cli(*command)
    assert status == 0 and "3 guessed" in output and "2 failed" in output
    rows = read_table(out, ["id", "guess"])
    assert [row.text("id") for row in rows] == [f"00{n}" for n in range(5)]
    guesses = [row.text("guess") for row in rows]
    assert guesses[:2] + guesses[3:] == [solved[0].answer, "", "", solved[1].answer]
    assert rows[2].text("text") == ("'=1+1" if suffix == "csv" else "=1+1")
    status, _, errors = cli(*command)
    assert status == 2 and "--overwrite" in errors


def test_the_classify_preset_fits_itself_to_the_file(tiny_model, tmp_path, cli):
    rows = [{"text": r["description"], "label": f"{r['brand']} " + "x" * 40} for r in beer_rows(20)]
    arguments = {"data_path": write_jsonl(tmp_path / "data.jsonl", rows)}
    flags = ["--model_name_or_path", tiny_model, "--learning_rate", 0.01, "--report_to", "none"]
    flags += ["--config", "classify", "--env_args", arguments]
    status, output, said = cli("train", *flags, "--output_dir", tmp_path / "run")
    assert status == 0 and "left out of the prompt" in said and "supervised" in output
    summary = RunFolder(tmp_path / "run").read("summary.json")
    assert summary["calibration"]["rows"] == 9 and summary["calibration"]["coverage"]
    assert summary["config"]["prefix_cache_mb"] == 1500
    assert Guesser.load(tmp_path / "run").predict(["old red goat"]) == [rows[0]["label"]]
    page = (tmp_path / "run/report.html").read_text("utf-8")
    assert "share answered" in page and "recall" in page.lower()
    assert cli("train", *flags, "--supervised_steps", 2, "--output_dir", tmp_path / "once")[0] == 0
    assert RunFolder(tmp_path / "once").read("summary.json")["config"]["prefix_cache_mb"] == 300


def test_an_uncalibrated_run_says_so_and_two_runs_compare(quick, trained_run, tmp_path, cli):
    from guessgym_train import train

    train(quick(max_eval_examples=-1))
    with pytest.warns(DataWarning, match="not calibrated"):
        Guesser.load(tmp_path / "run").confidence(["goat"])
    report = json.loads(cli("compare", tmp_path / "run", trained_run, "--json")[1])
    assert report["paired"] == 18 and report["metrics"]["brand_exact_match"]["low"] > 0


@pytest.mark.usefixtures("float32")
def test_an_export_with_its_prompt_answers_a_bare_message(trained_run, solved, tmp_path, cli):
    export, port = str(tmp_path / "export"), free_port()
    assert cli("export", trained_run, export, "--with-prompt")[0] == 0
    chats, expected = [[{"role": "user", "content": r.text}] for r in solved[:3]], solved[:3]
    command = [BIN / "transformers", "serve", export, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command) as server:
        try:
            generate = transformers.pipeline("text-generation", export)
            piped = [generate(chat)[0]["generated_text"][-1]["content"] for chat in chats]
            client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
            while not is_up(client):
                assert server.poll() is None
                time.sleep(0.2)
            served = [
                client.post("/v1/chat/completions", json={"model": export, "messages": chat}).json()
                for chat in chats
            ]
        finally:
            server.kill()
    assert piped == [rollout.reply for rollout in expected]
    assert [body["choices"][0]["message"]["content"] for body in served] == piped
    texts = [rollout.text for rollout in solved]
    run, exported = (Guesser.load(folder).confidence(texts) for folder in (trained_run, export))
    np.testing.assert_allclose(exported, run, atol=1e-3)
