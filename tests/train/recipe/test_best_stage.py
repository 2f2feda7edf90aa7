"""A run keeps its best stage, stops once demos have solved it, and headlines a graded reward."""

import json

import gymnasium
import pytest
import torch

from guessgym import InputError
from guessgym_train import train
from guessgym_train.recipe.step import GrpoTrainer
from guessgym_train.runs.folder import RunFolder
from samples import write_jsonl

pytestmark = [pytest.mark.filterwarnings("ignore::guessgym.DataWarning"), pytest.mark.slow]

REWARDS = """
def correct(completions, answer, **_):
    return [float(reply == right) for reply, right in zip(completions, answer)]

def backwards(prompts, completions, answer, trainer_state, **_):
    has_begun = bool(trainer_state and trainer_state.global_step)
    rights = correct(completions, answer)
    return [len(prompt) / 100 - 5 * right * has_begun for prompt, right in zip(prompts, rights)]

def steady(completions, **_):
    return [0.9] * len(completions)
"""


@pytest.fixture
def job(quick, tmp_path):
    """Makes the config of a job that its demos solve."""
    rows = [{"question": f"old {n} red", "answer": "goat"} for n in range(80)]
    demos = [{"prompt": f"old {n} red", "completion": "goat"} for n in range(100, 116)]
    (tmp_path / "rewards.py").write_text(REWARDS)

    def config(*rewards, **overrides):
        settings = {
            "env_args": None,
            "dataset": write_jsonl(tmp_path / "rows.jsonl", rows),
            "demos": write_jsonl(tmp_path / "demos.jsonl", demos),
            "reward": ",".join(f"{tmp_path}/rewards.py:{name}" for name in rewards),
            "format_warmup_steps": 0,
            "max_eval_examples": -1,
            "demo_steps": 40,
            "learning_rate": 0.01,
            "dtype": "float32",
        }
        return quick(**settings | overrides)

    return config


def test_grpo_stops_once_demos_have_solved_the_job(job, tmp_path, cli, capsys):
    summary = train(job("correct", max_steps=30, temperature=0.1))
    assert "GRPO stopped early" in capsys.readouterr().out
    assert summary["stages"]["grpo"]["success"] == 1 and summary["stopped_early_from"] == 30

    resume = ["train", "--resume_from_checkpoint", tmp_path / "run"]
    assert "GRPO stopped early" in cli(*resume)[1]
    assert [path.name for path in tmp_path.glob("run/checkpoint-*")] == ["checkpoint-3"]
    assert "stopped early" not in cli(*resume, "--max_steps", 5)[1]
    assert (tmp_path / "run/checkpoint-5").exists()


@pytest.mark.usefixtures("float32")
def test_the_adapter_from_before_a_fall_is_kept(job, tmp_path, cli, capsys):
    settings = {"max_steps": 25, "warmup_steps": 0, "negative_advantages": True}
    summary = train(job("correct", "backwards", **settings))
    assert summary["kept"] == "demos" and summary["stages"]["grpo"]["success"] < 0.5
    assert "GRPO lowered success" in capsys.readouterr().out

    report = json.loads(cli("eval", "-m", tmp_path / "run", "--json")[1])
    assert report["metrics"]["success"]["mean"] == summary["stages"]["demos"]["success"] == 1
    compared = json.loads(cli("compare", tmp_path / "run", tmp_path / "run", "--json")[1])
    assert compared["metrics"]["success"]["a"] == 1


class PaysACent(gymnasium.Env):
    def reset(self, *, seed=None, options=None):
        return "old", {}

    def step(self, action):
        return "", 0.01, True, False, {}


@pytest.mark.parametrize("kind", ["job", "game"])
def test_a_graded_reward_is_the_headline(kind, job, quick, tmp_path):
    if kind == "job":
        summary = train(job("steady", demos=None, demo_steps=None, max_completion_length=2))
    else:
        summary = train(quick(env_args=None, max_completion_length=2), PaysACent())
    assert summary["success_metric"] == "reward"
    assert summary["stages"]["grpo"]["reward"] == pytest.approx(0.9 if kind == "job" else 0.01)
    points = RunFolder(tmp_path / "run").read("history.json")["history"]
    shown = [*summary["stages"]["grpo"], *(key for point in points for key in point)]
    assert not [name for name in shown if "success" in name or "graded" in name]


def test_weights_that_are_not_finite_are_never_saved(quick, tmp_path, monkeypatch):
    update = GrpoTrainer.update

    def breaking(trainer, model, *arguments):
        loss = update(trainer, model, *arguments)
        next(each for each in model.parameters() if each.requires_grad).data.fill_(torch.nan)
        return loss

    monkeypatch.setattr(GrpoTrainer, "update", breaking)
    with pytest.raises(InputError, match="no longer finite"):
        train(quick(max_steps=1))
    assert not list(tmp_path.glob("run/checkpoint-*/*.safetensors"))
    assert not (tmp_path / "run/adapter_model.safetensors").exists()
