"""Resuming, signals and several processes, through the real commands."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file

import wandb_files
from samples import BIN, ROOT, torchrun

pytestmark = pytest.mark.filterwarnings("ignore::guessgym.DataWarning")
_KILLED_WHILE_SAVING = """
import os, sys, torch
from guessgym_cli import main
save = torch.save
def torn_save(value, path, *args, **kwargs):
    if "checkpoint-4" in str(path):
        open(path, "wb").write(b"torn")
        os.kill(os.getpid(), 9)
    save(value, path, *args, **kwargs)
torch.save = torn_save
main(sys.argv[1:])
"""


@pytest.fixture
def flags(tiny_model, task_arguments):
    return [
        *("--model_name_or_path", tiny_model, "--dtype", "float32"),
        *("--env_args", json.dumps(task_arguments["CzechBeer-v0"])),
        *("--format_warmup_steps", "2", "--prompts_per_step", "3", "--max_eval_examples", "3"),
    ]


def assert_same_adapter(first, second, atol=0.0):
    weights = [load_file(folder / "adapter_model.safetensors") for folder in (first, second)]
    torch.testing.assert_close(*weights, rtol=0, atol=atol)


@pytest.mark.parametrize(
    ("extra", "atol"),
    [
        ([], 0),
        (["--beta", "0.1", "--gradient_accumulation_steps", "3"], 0),
        (["--lora_layers", "1"], 1e-5),
        (["--num_iterations", "3"], 0),
        (["--steps_per_generation", "3"], 0),
        (["--env", "CzechBeerHints-v0"], 0),
    ],
    ids=["plain", "kl and accumulation", "cached layers", "iterations", "spread out", "turns"],
)
@pytest.mark.slow
def test_two_steps_and_two_more_equal_four(flags, extra, atol, tmp_path, cli):
    straight, paused = tmp_path / "straight", tmp_path / "paused"
    extra = [*extra, "--word_dropout_ramp", "0"]  # Its length would follow --max_steps.
    assert (
        cli(
            "train",
            *flags,
            *extra,
            "--output_dir",
            straight,
            "--max_steps",
            4,
            "--report_to",
            "none",
        )[0]
        == 0
    )
    assert (
        cli(
            "train", *flags, *extra, "--output_dir", paused, "--max_steps", 2, "--report_to", "none"
        )[0]
        == 0
    )
    assert (
        cli("train", "--resume_from_checkpoint", paused / "checkpoint-2", "--max_steps", 4)[0] == 0
    )
    assert_same_adapter(straight, paused, atol)


@pytest.mark.parametrize(
    ("checkpoint", "change", "message"),
    [
        ("", ["--env_args", "{}"], "other data"),
        ("", ["--max_steps", "0"], "is past --max_steps"),
        ("", ["--learning_rate", "0.5"], "fixes --learning_rate"),
        ("", ["--objective", "advantage"], "fixes --objective"),
        ("checkpoint-50", [], "would overwrite checkpoint-60"),
    ],
)
def test_a_resume_that_would_spoil_the_run_is_refused(
    trained_run, cli, checkpoint, change, message
):
    status, _, errors = cli("train", "--resume_from_checkpoint", trained_run / checkpoint, *change)
    assert status == 2 and message in errors


@pytest.mark.parametrize(
    ("launcher", "number"),
    [
        ([BIN / "guessgym", "train"], signal.SIGTERM),
        ([BIN / "accelerate", "launch", ROOT / "train/grpo.py"], signal.SIGINT),
    ],
    ids=["SIGTERM", "Ctrl-C under accelerate"],
)
@pytest.mark.slow
def test_a_signal_saves_a_checkpoint_and_wandb_continues(flags, launcher, number, tmp_path, cli):
    command = [
        *launcher,
        *flags,
        "--output_dir",
        tmp_path,
        "--max_steps",
        "5000",
        "--save_steps",
        "5000",
    ]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        assert any(line.startswith("step 20/") for line in process.stderr)
        os.killpg(process.pid, number) if number == signal.SIGINT else process.send_signal(number)
        said = process.stderr.read()
    assert "Continue with --resume_from_checkpoint" in said and "Traceback" not in said
    [checkpoint] = tmp_path.glob("checkpoint-*")
    last = int(checkpoint.name.rpartition("-")[2]) + 2
    time.sleep(1)  # W&B names its folders by the second
    assert cli("train", "--resume_from_checkpoint", tmp_path, "--max_steps", last)[0] == 0
    logs = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert len(logs) == 2 and logs[0].name == logs[1].name
    steps = [p["step"] for log in logs for p in wandb_files.history(log) if "train/reward" in p]
    # accelerate ends W&B's service at once, so its last points may be lost.
    assert steps == list(range(1, last + 1)) or (number == signal.SIGINT and steps[-1] == last)


@pytest.mark.slow
def test_kill_9_during_a_save_leaves_the_previous_checkpoint(flags, tmp_path, cli):
    flags = [
        *flags,
        "--max_steps",
        "6",
        "--save_steps",
        "2",
        "--save_total_limit",
        "1",
        "--report_to",
        "none",
    ]
    killed = subprocess.run(
        [
            sys.executable,
            "-c",
            _KILLED_WHILE_SAVING,
            "train",
            *flags,
            "--output_dir",
            tmp_path / "a",
        ]
    )
    assert killed.returncode == -9 and (tmp_path / "a/checkpoint-4").exists()
    assert cli("train", "--output_dir", tmp_path / "a", "--resume_from_checkpoint")[0] == 0
    assert cli("train", *flags, "--output_dir", tmp_path / "b")[0] == 0
    assert_same_adapter(tmp_path / "a", tmp_path / "b", atol=1e-5)


@pytest.mark.slow
def test_two_processes_end_with_equal_weights_though_one_has_no_advantage(flags, tmp_path):
    settings = [
        "--output_dir",
        tmp_path / "run",
        "--max_steps",
        "3",
        "--format_warmup_steps",
        "0",
        "--tree_token_budget",
        "150",
    ]
    torchrun(tmp_path, ROOT / "tests/support/two_processes.py", *flags, *settings)
    main, other = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    torch.testing.assert_close(main["weights"], other["weights"], rtol=0, atol=0)
    assert any(weight.any() for name, weight in other["weights"].items() if "lora_B" in name)
    assert (main["returned_summary"], other["returned_summary"]) == (True, False)
    assert len(list(tmp_path.glob("run/wandb/offline-run-*"))) == 1
