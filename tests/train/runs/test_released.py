"""What each release stored and named still opens and works. Their own code wrote tests/released."""

import json
import os
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

import guessgym
import guessgym_train
from czech_beer_brand_name import CzechBeer
from guessgym.registry import find_task, task_class
from guessgym_cli import main
from guessgym_train import Guesser
from guessgym_train.runs.folder import RunFolder
from guessgym_train.runs.migrations import released_split
from guessgym_train.settings.config import DEFAULTS, DEFAULTS_WITHOUT_LABELS
from guessgym_train.settings.flags import new_parser, parse_flags
from samples import ROOT, beer_rows, read_jsonl, write_jsonl

pytestmark = [pytest.mark.filterwarnings("ignore::guessgym.DataWarning"), pytest.mark.slow]
since_8d63f24 = pytest.mark.parametrize("released", ["8d63f24", "1a617a3"], indirect=True)
since_1a617a3 = pytest.mark.parametrize("released", ["1a617a3"], indirect=True)


@pytest.fixture(params=["683ca8f", "8d63f24", "1a617a3"])
def released(request, tmp_path):
    folder = shutil.copytree(ROOT / "tests/released" / request.param, tmp_path / request.param)
    for file in folder.rglob("*.json*"):
        file.write_text(file.read_text("utf-8").replace("@FIXTURES@", str(folder)), "utf-8")
    return folder


def stored(folder, name):
    return json.loads((folder / name).read_text("utf-8"))


def assert_holds(now, before, path=""):
    """Keys may be added. Bounds were corrected, and uncalibrated confidence is not given."""
    if isinstance(before, dict):
        for key in before.keys() - {"low", "high", "saved_to", "confidence"}:
            assert_holds(now[key], before[key], f"{path}/{key}")
    elif isinstance(before, list):
        for pair in zip(now, before, strict=True):
            assert_holds(*pair, path)
    else:
        assert now == (pytest.approx(before, abs=1e-4) if type(before) is float else before), path


@pytest.mark.usefixtures("float32")
def test_eval_compare_and_guess_give_what_they_gave(released, cli):
    commands = {
        "eval": ["CzechBeer-v0", "-m", released / "finished"],
        "compare": [released / "base-evaluation", released / "evaluation"],
        "guess": ["--adapter", released / "finished", "old red goat"],
    }
    for name, arguments in commands.items():
        status, output, _ = cli(name, *arguments, "--json")
        assert status == 0
        assert_holds(json.loads(output), stored(released, "outputs.json")[name], name)


def test_a_saved_evaluation_is_continued_without_playing_again(released, cli, monkeypatch):
    monkeypatch.delattr("guessgym_train.predict.local.load_policy")
    settings = stored(released, "base-evaluation/evaluation.json")
    flags = ["-a", {"dataset_path": str(released / "beer.jsonl"), "eval_size": 6}, "-t", 4]
    [changed] = settings["settings"]["weights_changed"]
    os.utime(released / "model/model.safetensors", ns=(changed, changed))
    before = stored(released, "base-evaluation/report.json")
    del before["cut_off"]  # version 1 did not store it with the rollouts
    out = ["-o", released / "base-evaluation", "--json"]
    status, output, _ = cli("eval", "CzechBeer-v0", "-m", released / "model", *flags, *out)
    assert status == 0
    assert_holds(json.loads(output), before)


def test_the_report_shows_the_same_scores(released, cli, tmp_path):
    assert cli("report", released / "finished", "-o", tmp_path / "again.html")[0] == 0
    before, now = (
        set(re.findall(r"\d\.\d{3} \[.*?\]|&lt;guess&gt;.*?&lt;", file.read_text("utf-8")))
        for file in (released / "finished/report.html", tmp_path / "again.html")
    )
    assert len(before) > 5 and before <= now


def test_the_export_has_the_same_weights_and_predicts(released, cli, tmp_path):
    assert cli("export", released / "finished", tmp_path / "out", "--with-prompt")[0] == 0
    weights = load_file(tmp_path / "out/model.safetensors")
    sums = {name: weight.double().abs().sum().item() for name, weight in weights.items()}
    outputs = stored(released, "outputs.json")
    assert sums == pytest.approx(outputs["export"], rel=1e-5)
    for folder in (released / "finished", tmp_path / "out"):
        guesses = Guesser.load(folder).predict(["old red goat"])
        assert guesses == [outputs["guess"]["guesses"][0]["answer"]]


def test_an_export_without_a_card_asks_for_its_run(released):
    with pytest.raises(guessgym.InputError, match="Give the run folder"):
        Guesser.load(released / "model")


def test_an_interrupted_run_ends_as_it_would_have(released, cli):
    assert cli("train", "--resume_from_checkpoint", released / "interrupted")[0] == 0
    objective = "advantage" if released.name == "683ca8f" else "likelihood"
    assert stored(released, "interrupted/summary.json")["config"]["objective"] == objective
    runs = (released / name / "adapter_model.safetensors" for name in ("interrupted", "finished"))
    torch.testing.assert_close(*map(load_file, runs), rtol=0, atol=1e-3)


@since_8d63f24
def test_a_game_resumes_with_the_replies_that_it_had_sampled(released, cli):
    assert cli("train", "--resume_from_checkpoint", released / "game-interrupted")[0] == 0
    files = (f"game-{name}/adapter_model.safetensors" for name in ("interrupted", "finished"))
    torch.testing.assert_close(*(load_file(released / f) for f in files), rtol=0, atol=1e-3)


@since_1a617a3
@pytest.mark.usefixtures("float32")
def test_a_job_scores_what_it_scored(released, cli):
    status, output, _ = cli("eval", "-m", released / "job-finished", "--json")
    assert status == 0
    assert_holds(json.loads(output), stored(released, "outputs.json")["job"])


@since_1a617a3
def test_a_job_interrupted_among_its_demos_ends_as_it_would_have(released, cli):
    assert cli("train", "--resume_from_checkpoint", released / "job-interrupted")[0] == 0
    files = (f"job-{name}/adapter_model.safetensors" for name in ("interrupted", "finished"))
    torch.testing.assert_close(*(load_file(released / f) for f in files), rtol=0, atol=1e-3)


@since_1a617a3
def test_a_hint_game_resumes_with_guesses_that_begin_with_their_tag(released, cli):
    assert cli("train", "--resume_from_checkpoint", released / "hints-interrupted")[0] == 0
    files = (f"hints-{name}/adapter_model.safetensors" for name in ("interrupted", "finished"))
    torch.testing.assert_close(*(load_file(released / f) for f in files), rtol=0, atol=1e-3)


@since_1a617a3
def test_a_run_with_a_curriculum_resumes_and_keeps_its_best_adapter(released, cli):
    run = released / "curriculum-interrupted"
    assert cli("train", "--resume_from_checkpoint", run)[0] == 0
    stages = stored(run, "summary.json")["stages"]
    assert stages["grpo"]["format_reward"] == 1
    assert stages["grpo"]["reward"] > stages["base"]["reward"]
    assert (run / "best/adapter_model.safetensors").exists()


@since_8d63f24
@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("folder", ["classifier", "export"])
def test_a_classifier_gives_the_same_labels_and_confidence(released, folder):
    known, guesser = stored(released, "outputs.json")["classifier"], Guesser.load(released / folder)
    assert guesser.predict(known["texts"]) == known["labels"]
    # The last text fits no label, and format 2's test for that is dropped.
    count = -1 if released.name == "8d63f24" else None
    confidence = guesser.confidence(known["texts"][:count])
    assert confidence == pytest.approx(known["confidence"][:count], abs=1e-3)


@pytest.mark.parametrize("released", ["8d63f24"], indirect=True)
def test_resuming_fits_the_test_of_scope_that_format_2_lacks(released, cli):
    with pytest.warns(guessgym.DataWarning, match="--resume_from_checkpoint"):
        Guesser.load(released / "classifier")
    assert cli("train", "--resume_from_checkpoint", released / "classifier")[0] == 0
    assert "scope" in stored(released, "classifier/calibration.json")


@since_8d63f24
def test_a_finished_classifier_goes_on_from_its_adapter_or_refuses(released, cli):
    resume = ["train", "--resume_from_checkpoint", released / "classifier"]
    before = stored(released, "classifier/summary.json")["stages"]["supervised"]
    for steps in (1, 200):
        status, _, errors = cli(*resume, "--supervised_steps", steps)
        assert status == 2 and "--supervised_steps" in errors
    assert cli(*resume)[0] == cli(*resume, "--max_steps", 1)[0] == 0
    stages = stored(released, "classifier/summary.json")["stages"]
    assert stages["supervised"] == pytest.approx(before) and before["exact_match"] > 0.7
    assert stages["grpo"]["exact_match"] > 0.7


@since_8d63f24
def test_presets_keep_their_settings_but_for_those_in_the_changelog(released):
    retuned = {
        "czech_beer": dict(max_steps=360, learning_rate=5e-3, word_dropout=0.55, lora_layers=15),
        "hints": dict(
            max_steps=200, word_dropout=0.4, lora_layers=15, prompts_per_step=20, num_generations=20
        ),
        "classify": dict(lora_layers=15),
        "reasoning_gym": dict(
            prompts_per_step=16, num_generations=16, learning_rate=1e-3, objective="rehearsal"
        ),
        **{name: dict(word_dropout=0.55) for name in ["gpu", "multi_gpu", "vllm"]},
    }
    presets = stored(released, "names.json")["presets"]
    if released.name == "8d63f24":
        del presets["guess_number"]  # it now has the defaults for legal replies
    for name, settings in presets.items():
        config = parse_flags(["--config", name])
        task = task_class(config.env_id) if find_task(config.env_id) else None
        suited = task.training_settings if task else DEFAULTS_WITHOUT_LABELS
        settings.pop("curriculum", None)
        settings.update(retuned.get(name, {}))
        assert settings.items() <= {**DEFAULTS, **suited, **config.given}.items(), name


def test_data_that_now_reads_differently_is_never_scored_on_trained_rows(released, cli):
    rows = beer_rows()
    write_jsonl(released / "beer.jsonl", rows[1:] + rows[:1])
    status, output, said = cli("eval", "-m", released / "finished", "-o", released / "e", "--json")
    assert "The data is not as" in said
    held_out = {r["text"] for r in stored(released, "finished/stages/grpo.json")["rollouts"]}
    scored = (released / "e/rollouts.jsonl").read_text("utf-8").splitlines()
    assert status == 0 and json.loads(output)["examples"] == len(held_out)
    assert {json.loads(line)["text"] for line in scored} == held_out
    status, _, errors = cli("train", "--resume_from_checkpoint", released / "interrupted")
    assert status == 2 and "eval rows left eval" in errors


def test_every_released_name_is_there(released, capsys):
    names = stored(released, "names.json")
    for module in (guessgym, guessgym_train):
        assert all(hasattr(module, name) for name in names[module.__name__])
    assert set(names["settings"]) - {"curriculum"} <= set(
        guessgym_train.TrainConfig.__dataclass_fields__
    )
    for task, defaults in names["tasks"].items():
        defaults.pop("stable_split", None)
        fields = task_class(task).config_class.model_fields
        assert {name: fields[name].default for name in defaults} == defaults
    for command, flags in names["flags"].items():
        with pytest.raises(SystemExit):
            main([command, "--help"])
        known = re.findall(r"--?[a-zA-Z][\w-]*", capsys.readouterr().out)
        # Its help leaves out TRL's flags, and other spellings.
        assert {flag for flag in flags if "curriculum" not in flag} <= set(
            new_parser()._option_string_actions if command == "train" else known
        )


@pytest.mark.parametrize(("version", "held_out"), [(1, 30), (2, 30), (3, 40)])
def test_a_run_that_was_given_eval_size_40_keeps_its_split(version, held_out, tmp_path):
    arguments = {"dataset_path": write_jsonl(tmp_path / "a.jsonl", beer_rows(20)), "eval_size": 40}
    task = CzechBeer(**arguments)
    splits = (task.examples(split) for split in ("train", "eval"))
    _, examples = released_split(task, *splits, arguments, version)
    assert len({example.cluster for example in examples}) == held_out


def test_a_second_round_is_not_scored_on_the_rows_of_a_released_run(released, cli):
    arguments = {"dataset_path": str(released / "beer.jsonl"), "eval_size": 12}
    flags = ["--env_args", arguments, "--max_steps", 1, "--report_to", "none"]
    flags += ["--init_adapter", released / "finished", "--output_dir", released / "second"]
    assert cli("train", *flags)[0] == 0
    first, second = (
        {rollout.text for rollout in RunFolder(released / name).read_stages()["grpo"]}
        for name in ("finished", "second")
    )
    assert second and second <= first


@since_1a617a3
def test_a_table_whose_encoding_was_guessed_is_still_read(released, cli):
    rows = read_jsonl(released / "beer.jsonl")
    written = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    (released / "beer.jsonl").write_bytes(written.encode("cp1250"))
    status, output, said = cli("eval", "-m", released / "finished", "--json")
    assert status == 0 and "The data is not as" not in said
    assert json.loads(output)["examples"] == stored(released, "outputs.json")["eval"]["examples"]
