"""A run as a transformers folder: what it holds, and what is refused."""

import copy
import json
import shutil
from importlib.resources import files

import pytest
from safetensors.torch import load_file, save_file

from guessgym_train import train
from guessgym_train.models.codec import ChatCodec
from guessgym_train.runs.export.built_in import BuiltIn
from guessgym_train.runs.folder import RunFolder
from guessgym_train.runs.rows import trained_on
from tiny import make_tiny_model, save_tiny_model, tiny_tokenizer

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
        ["export", run, tmp_path / "out.gguf"],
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


@pytest.mark.parametrize("template", ["smollm2", "gemma3"])
def test_a_chat_without_a_system_message_gets_the_runs(template):
    codec = ChatCodec(copy.deepcopy(tiny_tokenizer()))
    codec.use_template((files("trl") / f"chat_templates/{template}.jinja").read_text("utf-8"))
    system = {"role": "system", "content": 'Say "null".'}
    question = {"role": "user", "content": "Why?"}
    own = [{"role": "system", "content": "Be brief."}, question]
    expected = [codec.prompt([system, question]), codec.prompt(own)]
    codec.use_template(BuiltIn({}, [], system["content"], None).chat_template(codec))
    assert [codec.prompt([question]), codec.prompt(own)] == expected
