"""Where each setting comes from, and that choosing them changes nothing."""

import json
from dataclasses import FrozenInstanceError
from importlib.resources import files

import pytest
from transformers import AutoConfig

from games import Crossroads
from guessgym import InputError
from guessgym_train import train
from guessgym_train.recipe.preparation import open_requested_game, prepare
from guessgym_train.runs.folder import RunFolder
from guessgym_train.settings import sizing
from guessgym_train.settings.flags import parse_flags
from guessgym_train.settings.request import Request
from recipe_parts import plan_of
from tiny import save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::guessgym.DataWarning")


def test_each_value_has_its_source(tiny_model, tmp_path):
    (tmp_path / "mine.yaml").write_text("lora_r: 4\nseed: 5")
    flags = ["--config", str(tmp_path / "mine.yaml"), "--seed", "6"]
    choices = plan_of(parse_flags([*flags, "--model_name_or_path", tiny_model])).settings.choices
    assert choices["seed"] == (6, "you gave it")
    assert choices["lora_r"] == (4, f"--config {tmp_path}/mine.yaml has it")
    assert choices["max_steps"] == (360, "it suits CzechBeer-v0")
    assert choices["objective"] == ("likelihood", "the policy samples among labels")
    assert "num_generations" not in choices


def test_choosing_changes_neither_the_config_nor_the_game(quick):
    config = quick(env_args=None)
    given, request = config.given, Request.of(config)
    game = open_requested_game(request, Crossroads())
    plan = prepare(request, game)
    assert (plan.game.history, game.history) == ("last", None)
    assert config.given == given and config.objective is None
    with pytest.raises(FrozenInstanceError):
        plan.settings.max_steps = 1
    with pytest.raises(FrozenInstanceError):
        game.max_turns = 1


def test_a_value_that_is_assigned_later_counts_as_given(quick):
    config = quick()
    config.learning_rate = 0.125
    assert plan_of(config).settings.choices["learning_rate"] == (0.125, "you gave it")


def test_a_folder_does_not_hide_the_preset_of_its_name(tmp_path, monkeypatch):
    (tmp_path / "photos").mkdir()
    monkeypatch.chdir(tmp_path)
    assert parse_flags(["--config", "photos"]).env_id == "ClassifyImages-v0"


def test_epochs_become_steps(tiny_model):
    flags = ["--model_name_or_path", tiny_model, "--num_train_epochs", "2"]
    plan = plan_of(parse_flags(flags))
    assert plan.settings.max_steps == 2 * plan.game.size("train") / 20


@pytest.mark.parametrize(
    ("flags", "word_dropout", "cache_mb"),
    [
        (["--supervised_steps", "2"], 0, 300),
        (["--supervised_steps", "8"], 0, 1500),
        ([], 0.25, 300),
        (["--word_dropout", "0"], 0, 1500),
    ],
)
def test_rows_that_recur_often_are_varied_and_others_cached(
    flags, word_dropout, cache_mb, tiny_model
):
    tickets = files("guessgym_examples") / "tickets/tickets.csv"
    flags = [*flags, "--config", "classify", "--model_name_or_path", tiny_model]
    flags += ["--env_args", json.dumps({"data_path": str(tickets)})]
    settings = plan_of(parse_flags(flags)).settings
    assert (settings.word_dropout, settings.prefix_cache_mb) == (word_dropout, cache_mb)


@pytest.mark.slow
def test_a_run_says_what_it_chose_and_stores_why(quick, tmp_path, capsys):
    train(quick(learning_rate=0.002))
    said = capsys.readouterr().err
    assert "--lora_layers 15 --prefix_cache_mb 600: it suits CzechBeer-v0." in said
    assert "--learning_rate" not in said
    assert RunFolder(tmp_path / "run").read_run().sources["learning_rate"] == "you gave it"


@pytest.fixture
def model_of_size(tmp_path):
    """Makes a folder whose config is that of a large model. Its weights must never be loaded."""

    def make(hidden_size, layers):
        folder = save_tiny_model(tmp_path / "large")
        config = AutoConfig.from_pretrained(folder)
        config.update({"hidden_size": hidden_size, "intermediate_size": 4 * hidden_size})
        config.update({"num_hidden_layers": layers})
        config.save_pretrained(folder)
        return folder

    return make


@pytest.mark.slow
def test_a_larger_model_gets_a_lower_rate_and_smaller_batches(model_of_size, monkeypatch):
    monkeypatch.setattr(sizing, "free_memory_mb", lambda device: 1e6)
    flags = ["--model_name_or_path", model_of_size(2048, 24)]
    settings = plan_of(parse_flags(flags)).settings
    assert settings.learning_rate < 1.5e-3 and settings.prompts_per_step < 20
    assert settings.tree_token_budget < 2048 and settings.prefix_cache_mb < 600
    assert plan_of(parse_flags([*flags, "--learning_rate", "0.01"])).settings.learning_rate == 0.01


@pytest.mark.usefixtures("float32")
def test_int8_is_chosen_for_a_large_model_on_a_fast_cpu(model_of_size, tiny_model, monkeypatch):
    def quantize(model, *flags):
        return plan_of(parse_flags(["--model_name_or_path", model, *flags])).settings.quantize

    monkeypatch.setattr(sizing, "free_memory_mb", lambda device: 1e6)
    monkeypatch.setattr(sizing, "has_fast_int8", lambda device: True)
    large = model_of_size(2048, 24)
    assert quantize(large) == "int8"
    assert quantize(large, "--quantize", "none") == "none"
    assert quantize(large, "--dtype", "float32") == "auto"
    assert quantize(tiny_model) == "auto"
    monkeypatch.setattr(sizing, "has_fast_int8", lambda device: False)
    assert quantize(large) == "auto"


def test_a_run_that_cannot_fit_is_refused_before_loading(model_of_size):
    flags = ["--model_name_or_path", model_of_size(65536, 100), "--dtype", "float32"]
    with pytest.raises(InputError, match=r"needs about [\d.]+ GB.*Try .*--dtype bfloat16"):
        plan_of(parse_flags(flags))


def test_a_damaged_record_names_its_field(tmp_path):
    record = {"format_version": 4, "id": "a", "settings": {"env_id": "job", "max_turns": "many"}}
    (tmp_path / "run.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match=r"damaged \(settings.max_turns"):
        RunFolder(tmp_path).read_run()
