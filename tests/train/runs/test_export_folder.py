"""A run as a transformers folder: what it holds, and what is refused."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from guessgym_train import train
from guessgym_train.runs.folder import RunFolder
from guessgym_train.runs.rows import trained_on
from tiny import make_tiny_model, save_tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::guessgym.DataWarning")]


def rename_tensors(run, base):
    file = run / "adapter_model.safetensors"
    renamed = {name.replace("layers", "blocks"): each for name, each in load_file(file).items()}
    save_file(renamed, file)


def replace_weights(run, base):
    model = make_tiny_model()
    for weight in model.parameters():
        weight.data = weight.data.flip(0)
    model.save_pretrained(base)


@pytest.mark.parametrize(
    ("damage", "cause"), [(rename_tensors, "does not fit"), (replace_weights, "other weights")]
)
def test_an_adapter_that_does_not_fit_its_base_is_refused(damage, cause, quick, tmp_path, cli):
    base = save_tiny_model(tmp_path / "base")
    run = tmp_path / "run"
    train(quick(model_name_or_path=base, max_steps=0))
    damage(run, base)
    for command in (
        ["export", run, tmp_path / "out"],
        ["eval", "-m", run],
    ):
        status, _, errors = cli(*command)
        assert status == 2 and cause in " ".join(errors.split())
    assert not list(tmp_path.glob("*out*"))


def test_an_export_has_its_rows_and_its_kept_stage_and_nothing_private(trained_run, tmp_path, cli):
    run = shutil.copytree(trained_run, tmp_path / "run")
    folder = RunFolder(run)
    folder.write("summary.json", folder.read("summary.json") | {"kept": "warmup"})
    record = folder.read("run.json")
    secret = "sk-" + "a1" * 12
    record["task_arguments"]["api_key"] = record["settings"]["hub_token"] = secret
    folder.write("run.json", record)

    out = tmp_path / "out"
    assert cli("export", run, out)[0] == 0
    assert trained_on(out) == trained_on(run) != frozenset()
    assert json.loads((out / "rows.json").read_text())["held_out"] == []
    [kept_row] = [row for row in (out / "README.md").open() if "this model" in row]
    assert "after warm-up" in kept_row

    held_out = [rollout.text for rollout in folder.read_kept_stage()]
    for file in out.iterdir():
        for private in (secret, str(tmp_path.parent), *held_out):
            assert private.encode() not in file.read_bytes(), file.name

    system, question = record["prompt"]
    tokenizer = AutoTokenizer.from_pretrained(out)
    for chat in ([question], [system, question]):
        prompt = tokenizer.apply_chat_template(chat, tokenize=False)
        assert prompt.startswith(system["content"] + question["content"])
    own = [{"role": "system", "content": "Be brief."}, question]
    assert system["content"] not in tokenizer.apply_chat_template(own, tokenize=False)
