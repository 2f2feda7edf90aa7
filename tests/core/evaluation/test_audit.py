"""The audit of tasks, and the commands that need no model."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from czech_beer_brand_name.task import STARTER_SET
from guessgym.evaluation.audit import audit, data_findings
from guessgym.evaluation.clean_copy import write_clean_copy
from guessgym.loader import game_of
from samples import VERIFIERS_IDS, read_jsonl, write_jsonl
from word_count import WordCount


@pytest.mark.slow
def test_the_starter_set_passes_at_every_level(cli):
    arguments = {"eval_size": 100, "description_levels": "detailed,short,brief,minimal"}
    status, output, _ = cli("audit", "CzechBeer-v0", "-a", arguments, "--json")
    policies = json.loads(output)["policies"]
    assert status == 0 and policies["TF-IDF"]["brand_exact_match"] > 0.5
    assert policies["list everything"]["brand_exact_match"] == pytest.approx(0.05)


@pytest.mark.parametrize("check", ["leak", "near_duplicate", "contradiction"])
def test_a_planted_defect_is_named(check, tmp_path, cli):
    rows = read_jsonl(STARTER_SET)[:40]
    train, held_out = rows[::2], rows[1::2]
    held_out[2]["description"] = {
        "leak": "The label says BAKALARE in white.",
        "near_duplicate": train[0]["description"] + " Truly.",
        "contradiction": held_out[-1]["description"],
    }[check]
    arguments = {
        "dataset_path": write_jsonl(tmp_path / "train.jsonl", train),
        "eval_dataset_path": write_jsonl(tmp_path / "eval.jsonl", held_out),
        "description_levels": "detailed",
    }
    status, output, _ = cli("audit", "CzechBeer-v0", "-a", arguments, "--json")
    [finding] = [finding for finding in json.loads(output)["findings"] if finding["defect"]]
    assert (status, finding["check"]) == (1, check) and "eval.jsonl, line 3" in finding["rows"][0]


@pytest.mark.parametrize("change", [str.upper, " ".join, "{}\n".format])
def test_a_trivial_copy_is_found_and_left_out_of_the_clean_copy(change, tmp_path):
    class Copying(WordCount):
        def examples(self, split):
            train = super().examples("train")
            if split == "train":
                return train
            return [replace(train[0], id="copy", text=change(train[0].text))]

    game = game_of(Copying(num_examples=20))
    [finding] = [finding for finding in data_findings(game) if finding.check == "duplicate"]
    assert finding.defect and finding.rows[0].startswith("copy = ")
    assert write_clean_copy(game, tmp_path)["removed"] == 1


def test_a_broken_scorer_is_a_defect():
    class PaysForSilence(WordCount):
        def judge(self, example, reply):
            return "", dict.fromkeys(self.weights, float(not reply))

    assert {f.check for f in audit(game_of(PaysForSilence())).findings} == {"gold", "reward"}


@pytest.mark.parametrize("task", VERIFIERS_IDS)
def test_every_task_can_be_audited_and_listed(task, task_arguments, cli):
    assert "list everything" in cli("audit", task, "-a", task_arguments[task])[1]
    assert f"{task}, or {VERIFIERS_IDS[task]}" in cli("list")[1]


def test_play_takes_bare_answers(cli, monkeypatch):
    typed = iter(["5", "6"])
    monkeypatch.setattr("builtins.input", lambda prompt: next(typed))
    assert "You scored 1 of 2" in cli("play", "word_count", "-n", 2, "-a", {"max_words": 5})[1]


@pytest.mark.parametrize(("command", "absent"), [("--help", "gymnasium"), ("list", "torch")])
@pytest.mark.slow
def test_heavy_imports_are_lazy(command, absent):
    report = f"atexit.register(lambda: print({absent!r} in sys.modules))"
    program = f"import sys, atexit, guessgym_cli; {report}; guessgym_cli.main()"
    assert subprocess.check_output([sys.executable, "-c", program, command], text=True).endswith(
        "False\n"
    )
