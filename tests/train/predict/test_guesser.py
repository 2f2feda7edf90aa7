"""Using a trained model: `Guesser`, `predict`, confidence and serving an export."""

import csv
import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import numpy as np
import pytest
import transformers

from guessgym import InputError, read_table
from guessgym_train import Guesser, train
from guessgym_train.engine.plain import PlainEngine
from guessgym_train.models.policy import Policy
from guessgym_train.predict.local import load_policy
from guessgym_train.runs.card import Card
from guessgym_train.runs.folder import RunFolder
from loopback import is_up
from samples import BIN, EMBLEMS, beer_rows, free_port, write_jsonl

pytestmark = [pytest.mark.filterwarnings("ignore::guessgym.DataWarning"), pytest.mark.slow]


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
        guesses = [guess for batch in batches for guess in guesser.guesses(batch)]
        return np.array([[guess.confidence, *guess.probabilities] for guess in guesses])

    together = answers([texts])
    np.testing.assert_allclose(answers([[text] for text in texts]), together, atol=1e-3)
    policy = load_policy(str(trained_run))
    guesser = Guesser(Policy(PlainEngine(policy.model, 256), policy.codec), Card.of(trained_run))
    np.testing.assert_allclose(answers([texts]), together, atol=1e-3)


def test_a_text_that_fits_no_label_gets_no_guess(trained_run, solved):
    guesser, texts = Guesser.load(trained_run), [solved[0].text, "Where is my tax refund?"]
    known, foreign = guesser.confidence(texts)
    assert known > 0.4 > 0.1 > foreign
    assert guesser.predict(texts, min_confidence=0.4) == [solved[0].answer, None]
    assert guesser.confidence(["-", "?", "#N/A", "https://example.com/goat", "12345"]).max() < 0.1


@pytest.mark.parametrize("ignores_case", [True, False])
@pytest.mark.usefixtures("float32")
def test_capitals_that_are_foreign_to_train_do_not_matter(ignores_case, trained_run, solved):
    card = Card.of(trained_run)
    scope = card.calibration["scope"] | {"ignores_case": ignores_case}
    card = replace(card, calibration=card.calibration | {"scope": scope})
    guesser = Guesser(load_policy(str(trained_run)), card)
    text = solved[0].text
    assert guesser.predict([text.upper(), text.title()]) == [solved[0].answer] * 2
    lower, upper = guesser.confidence([text, text.upper()])
    assert upper == pytest.approx(lower, abs=1e-3)


def test_capitals_and_bare_numbers_stay_a_signal_where_train_has_them(quick, tmp_path):
    texts = [row["description"] for row in beer_rows(10)]
    rows = [{"text": text, "label": "calm"} for text in texts[0::2]]
    rows += [{"text": text.upper(), "label": "loud"} for text in texts[1::2]]
    rows += [{"text": str(7919 * number), "label": "code"} for number in range(20, 35)]
    arguments = {"data_path": str(write_jsonl(tmp_path / "data.jsonl", rows))}
    steps = {"supervised_steps": 60, "max_steps": 0, "format_warmup_steps": 0}
    settings = {"learning_rate": 0.01, "calibration_size": 9, "prompts_per_step": 9, **steps}
    train(quick(env_id="Classify-v0", env_args=json.dumps(arguments), **settings))
    guesser = Guesser.load(tmp_path / "run")
    asked = [texts[0], texts[0].upper(), "213813"]
    assert guesser.predict(asked, min_confidence=0.3) == ["calm", "loud", "code"]


def test_threads_get_the_answers_of_one_thread(trained_run, solved):
    texts = [rollout.text for rollout in solved]
    with ThreadPoolExecutor(4) as threads:
        guessers = list(threads.map(Guesser.load, [trained_run] * 2))
        calls = [(guesser, text) for text in texts for guesser in guessers]
        together = list(threads.map(lambda call: call[0].confidence([call[1]])[0], calls))
    assert together == [guesser.confidence([text])[0] for guesser, text in calls]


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
    assert summary["config"]["word_dropout"] == 0.25
    scope = Card.of(tmp_path / "run").calibration["scope"]
    assert scope["ignores_case"] and scope["needs_words"]
    assert Guesser.load(tmp_path / "run").predict(["old red goat"]) == [rows[0]["label"]]
    page = (tmp_path / "run/report.html").read_text("utf-8")
    assert "share answered" in page and "recall" in page.lower()


def test_an_uncalibrated_run_has_no_confidence_and_two_runs_compare(
    quick, trained_run, tmp_path, cli
):
    train(quick(max_eval_examples=-1))
    run = tmp_path / "run"
    guesser = Guesser.load(run)
    assert guesser.predict(["goat"])[0] in guesser.labels
    with pytest.raises(InputError, match="--calibration_size"):
        guesser.confidence(["goat"])
    with pytest.raises(InputError, match="--calibration_size"):
        guesser.predict(["goat"], min_confidence=0.5)
    guess = json.loads(cli("guess", "--adapter", run, "zzzz", "--json")[1])
    assert "confidence" not in guess and not guess["calibrated"]

    out = tmp_path / "out.jsonl"
    predict = ["predict", run, write_jsonl(tmp_path / "in.jsonl", [{"text": "zzzz"}]), "-o", out]
    status, _, errors = cli(*predict, "--min-confidence", 0.5)
    assert status == 2 and "--calibration_size" in errors and not out.exists()
    assert cli(*predict)[0] == 0
    assert list(json.loads(out.read_text("utf-8"))) == ["text", "guess"]

    report = json.loads(cli("compare", run, trained_run, "--json")[1])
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
