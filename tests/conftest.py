import gc
import json
import os
import shutil
import signal
import tempfile
import warnings
from pathlib import Path

import pytest
from hypothesis import settings

gc.disable()  # until the tests are collected, since imports make much and free little
_HOME = tempfile.TemporaryDirectory()
# Set before any library is imported: tests talk only to loopback, and find no credentials.
for _name in [
    name
    for name in os.environ
    if name.startswith("WANDB_")
    or name.endswith("_API_KEY")
    or name.startswith("OPENAI_")
    or name == "HF_TOKEN"
]:
    del os.environ[_name]
os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_UPDATE_CHECK="1",
    OMP_NUM_THREADS="1",  # tests run side by side, and tiny models gain nothing from threads
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    HF_HOME=f"{_HOME.name}/hf",
    XDG_CACHE_HOME=f"{_HOME.name}/cache",
    XDG_STATE_HOME=f"{_HOME.name}/state",
    NETRC=f"{_HOME.name}/netrc",
    WANDB_BASE_URL="http://127.0.0.1:9",
    WANDB_ERROR_REPORTING="false",
    WANDB_CONFIG_DIR=_HOME.name,
    WANDB_DATA_DIR=_HOME.name,
)
# Many tests start a command, and each would otherwise compile the project anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ["PYTHONPATH"] = str(Path(__file__).parent / "support/startup")
if "GUESSGYM_TEST_DEVICE" not in os.environ:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
# A suite started in the background ignores Ctrl-C, and the commands it tests would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture
def server():
    from loopback import Server

    with Server() as running:
        yield running


@pytest.fixture(scope="session")
def task_arguments(tmp_path_factory):
    """Arguments that give each task a small dataset."""
    from samples import write_task_data

    return write_task_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tiny import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny"), hidden_size=96, initializer_range=0.1)


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory, tiny_model, task_arguments):
    """A finished beer run of the tiny model, logged to offline W&B."""
    from guessgym_train import TrainConfig, train

    folder = tmp_path_factory.mktemp("runs") / "beer"
    config = TrainConfig(
        model_name_or_path=tiny_model,
        env_args=json.dumps(task_arguments["CzechBeer-v0"]),
        output_dir=str(folder),
        max_steps=60,
        format_warmup_steps=40,
        prompts_per_step=6,
        learning_rate=0.01,
        lora_layers=2,
        word_dropout=0,
        calibration_size=3,
        eval_steps=20,
        validation_size=3,
        keep_best=True,
        log_rows=True,
        wandb_log_adapter=True,
    )
    train(config)
    return folder


@pytest.fixture
def quick(tmp_path, tiny_model, task_arguments):
    """Makes the config of a very short run."""
    from guessgym_train import TrainConfig

    def config(name="run", **overrides):
        settings = {
            "model_name_or_path": tiny_model,
            "env_args": json.dumps(task_arguments["CzechBeer-v0"]),
            "output_dir": str(tmp_path / name),
            "max_steps": 2,
            "format_warmup_steps": 2,
            "prompts_per_step": 3,
            "max_eval_examples": 3,
            "report_to": "none",
        }
        return TrainConfig(**settings | overrides)

    return config


@pytest.fixture
def float32(monkeypatch):
    """Loads models in float32 on any CPU, for comparisons finer than bf16's rounding."""
    monkeypatch.setattr("guessgym_train.models.hardware.has_native_bf16", lambda device: False)


@pytest.fixture
def plain_kernels(monkeypatch):
    """As on a GPU, or where nothing was compiled."""
    monkeypatch.setattr("guessgym_train.engine.tree.kernels.library.load", lambda: None)


@pytest.fixture
def browser():
    from playwright.sync_api import sync_playwright

    found = [os.environ.get("GUESSGYM_BROWSER"), *map(shutil.which, ["chromium", "google-chrome"])]
    if not any(found):
        pytest.skip("no Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=next(filter(None, found)))


@pytest.fixture
def legacy_bin():
    if not (folder := os.environ.get("GUESSGYM_LEGACY_VENV")):
        pytest.skip("GUESSGYM_LEGACY_VENV is not set")
    return Path(folder).resolve() / "bin"


@pytest.fixture(scope="session")
def real_data():
    if not (folder := os.environ.get("GUESSGYM_DATA")):
        pytest.skip("GUESSGYM_DATA is not set")
    return Path(folder).resolve()


@pytest.fixture
def cli(capsys):
    """Runs `guessgym` in this process, and returns its status, output and error output."""
    from guessgym import DataWarning
    from guessgym_cli import main

    def run(*arguments):
        capsys.readouterr()
        with warnings.catch_warnings(action="default", category=DataWarning):
            status = main([json.dumps(a) if isinstance(a, dict) else str(a) for a in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Any test is slow that may be the first to need a trained run or a browser."""
    for item in items:
        if {"trained_run", "browser"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # each trainer collects garbage, and would walk all that the libraries have made
    gc.enable()
