"""Tokenizers, templates, folders and services that are not as the happy path has them."""

import json
import os
import shutil
import stat
import subprocess
from pathlib import Path

import gymnasium
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import wandb_files
from guessgym import InputError
from guessgym_train import Guesser, train
from guessgym_train.runs.card import Card
from guessgym_train.runs.folder import RunFolder
from loopback import failure
from samples import BIN, ROOT, beer_rows, messages_at, write_jsonl
from tiny import save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::guessgym.DataWarning")


@pytest.fixture
def tokenizer(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model)


@pytest.fixture
def run(trained_run, tmp_path):
    return shutil.copytree(trained_run, tmp_path / "copy", ignore=shutil.ignore_patterns("wandb"))


@pytest.mark.slow
def test_a_pad_token_beyond_the_embeddings_off_the_tree(quick, tokenizer, tiny_model, tmp_path):
    tokenizer.add_special_tokens({"pad_token": "<late>"})
    tokenizer.save_pretrained(model := shutil.copytree(tiny_model, tmp_path / "model"))
    assert "grpo" in train(quick(model_name_or_path=str(model), share_prefixes=False))["stages"]


@pytest.mark.slow
def test_an_export_replies_as_its_run_did(quick, tokenizer, task_arguments, tmp_path, cli):
    """With a tied head among the targets, a template option, and a base that never stops."""
    model = save_tiny_model(tmp_path / "model", tie_word_embeddings=True, hidden_size=96)
    tokenizer.chat_template = (
        "{{ 'old red goat' if thinking is not false }}" + tokenizer.chat_template
    )
    tokenizer.save_pretrained(model)
    Path(model, "generation_config.json").write_text('{"do_sample": true, "temperature": 9.0}')
    settings = {"lora_target_modules": ["lm_head", "down_proj"], "format_warmup_steps": 60}
    settings |= {"chat_template_kwargs": '{"thinking": false}', "learning_rate": 0.01}
    settings |= {"dtype": "float32"}  # bf16's rounding decides how far so tiny a model learns
    with pytest.raises(InputError, match="lm_head"):
        train(quick(model_name_or_path=model, **settings))
    train(quick(model_name_or_path=model, max_steps=0, **settings))
    out = tmp_path / "export"
    assert cli("export", tmp_path / "run", out)[0] == 0
    assert Guesser.load(tmp_path / "run").predict(["goat"]) == Guesser.load(out).predict(["goat"])
    first = RunFolder(tmp_path / "run").read_stages()["warmup"][0]
    env = gymnasium.make("CzechBeer-v0", **task_arguments["CzechBeer-v0"])
    inputs = AutoTokenizer.from_pretrained(out).apply_chat_template(
        messages_at(env, "eval", 0), add_generation_prompt=True, return_tensors="pt"
    )
    reply = AutoModelForCausalLM.from_pretrained(out).generate(**inputs)[0, len(inputs[0]) :]
    assert tokenizer.decode(reply) == f"{first.reply}<end>" and "<guess>" in first.reply


def test_a_folder_has_one_run_at_a_time(quick, tmp_path, monkeypatch):
    with RunFolder(tmp_path / "run").locked(), pytest.raises(InputError, match=r"[Aa]nother"):
        train(quick())
    monkeypatch.chdir(tmp_path)
    assert len({RunFolder.create("same").path for _ in range(3)}) == 3


@pytest.mark.parametrize("file", ["adapter_model.safetensors", "optimizer.pt"])
@pytest.mark.slow
def test_a_damaged_checkpoint_gives_way_to_the_one_before(file, run, cli):
    damaged = run / "checkpoint-60" / file
    damaged.unlink() if file == "optimizer.pt" else damaged.write_bytes(damaged.read_bytes()[:999])
    status, _, errors = cli("train", "--resume_from_checkpoint", damaged.parent)
    assert status == 2 and file in errors
    status, _, said = cli("train", "--resume_from_checkpoint", run, "--report_to", "none")
    assert status == 0 and "checkpoint before it" in said


@pytest.mark.slow
def test_an_early_checkpoint_does_not_bring_a_later_best_adapter(run, tmp_path, cli):
    folder, later = RunFolder(run), {"step": 60, "validation": 1.0}
    folder.write("summary.json", folder.read("summary.json") | {"best": later})
    flags = ["--resume_from_checkpoint", run / "checkpoint-50", "--max_steps", 51]
    assert cli("train", *flags, "--report_to", "none", "--output_dir", tmp_path / "fork")[0] == 0
    assert RunFolder(tmp_path / "fork").read("summary.json")["best"]["step"] == 51


@pytest.mark.slow
def test_a_truncated_adapter_and_another_base_model_are_named(run, tmp_path, cli):
    other = ["--model_name_or_path", save_tiny_model(tmp_path / "other")]
    status, _, errors = cli("train", "--resume_from_checkpoint", run, *other)
    assert status == 2 and "fixes --model_name_or_path" in errors
    (run / "adapter_model.safetensors").write_bytes(b"cut")
    status, _, errors = cli("guess", "--adapter", run, "goat")
    assert status == 2 and "Could not load" in errors


@pytest.mark.slow
def test_a_run_keeps_its_data_arguments_and_prompt_wrapper(quick, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "mine.jsonl", beer_rows())
    env = gymnasium.make("CzechBeer-v0", dataset_path="mine.jsonl", eval_size=3)
    train(quick(), gymnasium.wrappers.TransformObservation(env, lambda o: f"Hey. {o}", None))
    monkeypatch.chdir(ROOT)
    changed = ["-a", {"wrong_answer_penalty": -5}, "--json"]
    report = json.loads(cli("eval", "CzechBeer-v0", "-m", tmp_path / "run", *changed)[1])
    assert report["examples"] == 9 and report["metrics"]["reward"]["mean"] < -2
    assert Card.of(tmp_path / "run").prompt[0]["content"].startswith("Hey. Name the")


@pytest.mark.slow
def test_weights_follow_the_umask(trained_run):
    modes = {stat.S_IMODE(f.stat().st_mode) for f in trained_run.rglob("adapter_*")}
    assert len(modes) == 1


@pytest.mark.slow
def test_a_wandb_outage_leaves_the_run_offline(tiny_model, server, tmp_path):
    server.respond = lambda request: failure(503, "down")
    login = {"WANDB_BASE_URL": server.origin, "WANDB_API_KEY": "a" * 40, "WANDB_INIT_TIMEOUT": "2"}
    flags = ["--model_name_or_path", tiny_model, "--output_dir", tmp_path, "--max_steps", "1"]
    flags += ["--format_warmup_steps", "0", "--max_eval_examples", "1"]
    flags += ["--log_completions", "--log_rows"]
    subprocess.run(
        [BIN / "guessgym", "train", *flags], env=os.environ | login, check=True, timeout=200
    )
    [log] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert server.requests and any("completions" in str(p) for p in wandb_files.history(log))


@pytest.mark.parametrize(
    "flags",
    [
        ["--sync_ref_model"],
        ["--remove_unused_columns", "true"],
        ["--eval_on_start"],
        ["--use_vllm"],
        ["--use_liger_kernel"],
        ["--report_to", "tensorboard"],
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_trl_flag_works_or_is_refused_before_training(flags, tiny_model, tmp_path, cli):
    common = ["--model_name_or_path", tiny_model, "--output_dir", tmp_path, "--max_steps", 1]
    common += ["--format_warmup_steps", 0, "--max_eval_examples", 1, "--report_to", "none"]
    status, _, errors = cli("train", *common, *flags)
    if status:
        assert status == 2 and errors.count("error:") == 1 and "base:" not in errors
        assert cli("train", *common)[0] == 0
    assert (tmp_path / "summary.json").exists()


@pytest.mark.slow
def test_a_full_disk_and_exhausted_memory_are_one_message_each(
    tiny_model, tmp_path, cli, monkeypatch
):
    flags = ["--model_name_or_path", tiny_model, "--max_steps", 1, "--report_to", "none"]
    flags += ["--format_warmup_steps", 0, "--max_eval_examples", 0]
    save = torch.save
    monkeypatch.setattr(torch, "save", lambda value, _: save(value, "/dev/full"))
    status, _, errors = cli("train", *flags, "--output_dir", tmp_path / "a")
    assert status == 2 and "the disk is full" in errors
    monkeypatch.setattr(torch.Tensor, "backward", lambda *_, **__: torch.empty(2**60))
    status, _, errors = cli("train", *flags, "--output_dir", tmp_path / "b")
    assert status == 2 and "--tree_token_budget" in errors


@pytest.mark.slow
def test_czech_on_a_western_terminal():
    command = [BIN / "guessgym", "audit", "CzechBeer-v0"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert b"No defect found" in output
