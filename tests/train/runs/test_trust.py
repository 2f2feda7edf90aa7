"""No one else's code runs, and nothing of the user's leaves the machine, unless they asked."""

import json
import shutil
from types import SimpleNamespace

import pytest

import wandb_files
from guessgym import InputError
from guessgym_train import TrainConfig, train
from guessgym_train.runs import uploading
from guessgym_train.runs.folder import RunFolder
from guessgym_train.settings.flags import parse_flags
from guessgym_train.settings.request import Request
from samples import ROOT

pytestmark = [pytest.mark.filterwarnings("ignore::guessgym.DataWarning"), pytest.mark.slow]

KEY = "sk-test-0123456789abcdefghij"
GAME = """
from pathlib import Path
from games import Echo

Path(__file__).with_name("imported").touch()

def make(options):
    assert options["api_key"].startswith("sk-test")
    return Echo(letters=["a very private letter"])
"""
WITH_KEY = {"options": {"api_key": KEY}}


@pytest.fixture(scope="module")
def own_run(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("own")
    (folder / "mine.py").write_text(GAME)
    config = TrainConfig(
        env_id=f"{folder}/mine.py:make",
        env_args=json.dumps(WITH_KEY),
        model_name_or_path=tiny_model,
        output_dir=str(folder / "run"),
        trust_remote_code=True,
        **{"max_steps": 1, "format_warmup_steps": 0, "max_eval_examples": 2},
    )
    train(config)
    return folder / "run"


def edited(run, folder, change):
    run = shutil.copytree(run, folder / "received", ignore=shutil.ignore_patterns("wandb"))
    record = json.loads((run / "run.json").read_text().replace("@FIXTURES@", str(folder)))
    change(record)
    (run / "run.json").write_text(json.dumps(record))
    return run


def test_a_users_own_run_opens_after_a_move(own_run, tmp_path, cli):
    moved = shutil.copytree(own_run, tmp_path / "moved", ignore=shutil.ignore_patterns("wandb"))
    assert cli("eval", "-m", moved, "-n", 1, "-a", WITH_KEY)[0] == 0


def test_another_user_must_consent_once(own_run, tmp_path, cli, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    marker = own_run.parent / "imported"
    marker.unlink()
    evaluate = ["eval", "-m", own_run, "-n", 1, "-a", WITH_KEY]
    for command in (evaluate, ["train", "--resume_from_checkpoint", own_run]):
        status, _, errors = cli(*command)
        assert status == 2 and "mine.py:make" in errors and "--trust" in errors
    assert not marker.exists()
    assert cli(*evaluate, "--trust")[0] == cli(*evaluate)[0] == 0


@pytest.mark.parametrize("release", [None, "683ca8f", "1a617a3"])
@pytest.mark.parametrize("names", ["a module", "a file", "a reward"])
def test_a_received_run_cannot_run_code(names, release, own_run, tmp_path, cli):
    target = tmp_path / "made"
    (tmp_path / "theirs.py").write_text(f"import os\nos.mkdir({str(target)!r})")

    def change(record):
        record |= {"paths": {}, "prompt": None, "task_arguments": {}}
        if names == "a module":
            record |= {"env_id": "os:mkdir", "task_arguments": {"path": str(target)}}
        elif names == "a file":
            record["env_id"] = f"{tmp_path}/theirs.py:Game"
        else:
            job = {"dataset": "rows.csv", "reward": f"exact,{tmp_path}/theirs.py:f"}
            record |= {"env_id": "job", "task_arguments": job}
            record["settings"] |= job

    source = ROOT / "tests/released" / release / "finished" if release else own_run
    run = edited(source, tmp_path, change)
    for command in (["eval", "-m", run], ["train", "--resume_from_checkpoint", run]):
        status, _, errors = cli(*command)
        assert status == 2 and "--trust" in errors
    assert cli("export", run, tmp_path / "out", "--with-prompt")[0] == 2
    assert not target.exists()


def test_resuming_inherits_no_remote_code_and_no_upload(tmp_path):
    theirs = {"trust_remote_code": True, "push_to_hub": True, "hub_model_id": "them/model"}
    theirs |= {"project": "them/project", "log_rows": True, "attn_implementation": "them/kernel"}
    source = ROOT / "tests/released/1a617a3/finished"
    run = edited(source, tmp_path, lambda record: record["settings"].update(theirs))
    request = Request.of(parse_flags(["--resume_from_checkpoint", str(run)]))
    assert not [name for name in theirs if name in request] and "lora_r" in request


def test_no_file_holds_a_key_and_it_is_asked_for_again(own_run, cli):
    files = [file for file in own_run.rglob("*") if file.is_file()]
    assert any(file.suffix == ".wandb" for file in files)
    assert not [file for file in files if KEY.encode() in file.read_bytes()]

    status, _, errors = cli("eval", "-m", own_run)
    assert status == 2 and "does not store the secret in options" in errors
    flags = ["--resume_from_checkpoint", str(own_run)]
    with pytest.raises(InputError, match="--env_args"):
        Request.of(parse_flags(flags))
    request = Request.of(parse_flags([*flags, "--env_args", json.dumps(WITH_KEY)]))
    assert json.loads(request["env_args"]) == WITH_KEY and not request["trust_remote_code"]


def test_wandb_gets_scores_and_no_rows(own_run):
    [log] = own_run.glob("wandb/offline-run-*/*.wandb")
    assert any("eval/reward" in point for point in wandb_files.history(log))
    files = [file for file in log.parent.rglob("*") if file.is_file()]
    assert not [file for file in files if b"private letter" in file.read_bytes()]
    assert "private letter" in RunFolder(own_run).read_stages()["grpo"][0].text


class Hub:
    """It stands in for the hub's client, and has one public repository."""

    def __init__(self):
        self.private, self.uploaded = {"me/public": False}, []

    def create_repo(self, name, private, exist_ok):
        self.private.setdefault(name, private)
        return SimpleNamespace(repo_id=name)

    def model_info(self, name):
        return SimpleNamespace(private=self.private[name])

    def upload_folder(self, repo_id, folder_path, allow_patterns):
        self.uploaded += [f.name for name in allow_patterns for f in folder_path.glob(name)]


def test_only_the_model_is_pushed_and_privately(quick, monkeypatch):
    hub = Hub()
    monkeypatch.setattr(uploading, "HfApi", lambda: hub)
    settings = {"push_to_hub": True, "max_steps": 0}
    with pytest.raises(InputError, match="needs a login"):
        train(quick(**settings))

    with pytest.raises(InputError, match="exists and is public"):
        train(quick("a", **settings, hub_model_id="me/public", hub_token="hf_x"))
    assert not hub.uploaded

    train(quick("b", **settings, hub_model_id="me/new", hub_token="hf_x"))
    assert hub.private["me/new"] and "adapter_model.safetensors" in hub.uploaded
    assert all(name.startswith(("adapter_", "tokenizer", "chat_")) for name in hub.uploaded)
