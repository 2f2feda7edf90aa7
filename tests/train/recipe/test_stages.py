"""Every stage resumes, and learns from what it should."""

import os
import random
import signal

import pytest
import torch
from safetensors.torch import load_file

from games import Noisy, PartlyLabelled, WordCount
from guessgym_train import Guesser, train
from guessgym_train.recipe.imitation.trainer import ImitationTrainer
from guessgym_train.recipe.watching.recorder import Recorder
from guessgym_train.runs.folder import RunFolder
from guessgym_train.runs.reopening import is_own_env
from guessgym_train.settings.flags import parse_flags
from recipe_parts import episode_trainer, next_batch, plan_of
from samples import ROOT, torchrun

pytestmark = pytest.mark.filterwarnings("ignore::guessgym.DataWarning")
STEPS = {"format_warmup_steps": 4, "supervised_steps": 4, "dtype": "float32", "prefix_cache_mb": 0}


def adapter(folder):
    return load_file(folder / "adapter_model.safetensors")


def terminate_at_call(count, kind, name, monkeypatch):
    method, calls = getattr(kind, name), []

    def counted(*arguments):
        calls.append(1)
        if len(calls) == count:
            os.kill(os.getpid(), signal.SIGTERM)
        return method(*arguments)

    monkeypatch.setattr(kind, name, counted)


@pytest.mark.parametrize(
    ("count", "kind", "name", "saved"),
    [
        (1, Recorder, "evaluate", "run.json"),
        (2, ImitationTrainer, "lesson", "warmup/checkpoint-2"),
        (2, Recorder, "evaluate", "warmup/checkpoint-4"),
        (7, ImitationTrainer, "lesson", "supervised/checkpoint-3"),
        (4, Recorder, "evaluate", "checkpoint-2"),
    ],
)
@pytest.mark.slow
def test_a_run_stopped_anywhere_ends_as_an_unbroken_one(
    count, kind, name, saved, quick, tmp_path, monkeypatch
):
    whole = train(quick("whole", **STEPS))
    terminate_at_call(count, kind, name, monkeypatch)
    with pytest.raises(KeyboardInterrupt, match=f"--resume_from_checkpoint {tmp_path}/run$"):
        train(quick(**STEPS))
    assert (tmp_path / "run" / saved).exists()
    resumed = train(parse_flags(["--resume_from_checkpoint", str(tmp_path / "run")]))
    torch.testing.assert_close(adapter(tmp_path / "run"), adapter(tmp_path / "whole"))
    assert resumed["stages"] == whole["stages"]
    steps = (
        [p["step"] for p in RunFolder(f).read("history.json")["history"]]
        for f in tmp_path.glob("[rw]*")
    )
    assert next(steps) == next(steps)


@pytest.mark.slow
def test_a_finished_classifier_goes_on(quick, tmp_path, cli):
    settings = {"max_steps": 0, "format_warmup_steps": 0, "max_eval_examples": -1}
    before = train(quick(supervised_steps=80, learning_rate=0.01, **settings))["stages"]
    resume = ["train", "--resume_from_checkpoint", tmp_path / "run"]
    for flag in ("--calibration_size", "--validation_size", "--format_warmup_steps"):
        assert f"fixes {flag} at 0" in cli(*resume, flag, 3)[2]
    assert "is past --supervised_steps 1" in cli(*resume, "--supervised_steps", 1)[2]
    assert cli(*resume, "--supervised_steps", 81)[0] == cli(*resume, "--max_steps", 1)[0] == 0
    assert "fixes --supervised_steps at 81" in cli(*resume, "--supervised_steps", 90)[2]
    after = RunFolder(tmp_path / "run").read("summary.json")["stages"]
    assert min(s["brand_exact_match"] for s in (before["supervised"], after["grpo"])) > 0.7


@pytest.mark.slow
def test_seeds_resume_as_one_run_does(quick, tmp_path, cli, monkeypatch):
    terminate_at_call(3, ImitationTrainer, "lesson", monkeypatch)
    with pytest.raises(KeyboardInterrupt, match=f"checkpoint {tmp_path}/run --seeds 1,2$"):
        train(quick(seeds="1,2"))
    resume = ["train", "--resume_from_checkpoint", tmp_path / "run", "--seeds", "3,1,2"]
    for flag in ("--learning_rate", "--temperature"):
        status, _, errors = cli(*resume, flag, 0.5)
        assert status == 2 and flag in errors and not (tmp_path / "run/seed-3").exists()
    assert cli(*resume, "--max_steps", 3)[0] == 0
    assert len(list(tmp_path.glob("run/seed-*/checkpoint-3"))) == 3


def test_a_first_adapter_gets_no_warm_up_unless_asked(trained_run, task_arguments):
    task = PartlyLabelled()
    task.blind_replies = lambda *_: ["a"]
    for flags, steps in (
        ([], 0),
        (["--config", "czech_beer"], 0),
        (["--format_warmup_steps", "3"], 3),
    ):
        config = parse_flags(["--init_adapter", str(trained_run), "--word_dropout", "0", *flags])
        assert plan_of(config, task).settings.steps["warmup"] == steps


@pytest.mark.slow
def test_rows_without_an_answer_are_no_targets_and_the_others_fit(quick, monkeypatch):
    taught, rows = [], ImitationTrainer.lesson
    monkeypatch.setattr(
        ImitationTrainer, "lesson", lambda *given: taught.append(rows(*given)) or taught[-1]
    )
    summary = train(quick(supervised_steps=3, max_steps=0, env_args=None), PartlyLabelled())
    lengths = {len(s.reply) for step in taught for s in step}
    assert len(lengths) == 1 and 60 < min(lengths) <= summary["config"]["max_completion_length"]


def test_a_cut_off_reply_at_any_turn_masks_its_episode(quick):
    config = quick(max_completion_length=2, mask_truncated_completions=True, prompts_per_step=1)
    trainer, turns = (
        episode_trainer(config, Noisy(), [0]),
        iter([[(70, 71), (70, 1)] * 4, [(72, 1)] * 8]),
    )
    trainer.sample = lambda *_: next(turns)
    batch = next_batch(trainer)
    assert (
        trainer._scored_tokens(batch | {"advantages": torch.ones(8)}).sum(1).tolist() == [0, 4] * 4
    )


def test_an_outside_samplers_mask_and_log_probabilities_reach_the_loss(quick):
    trainer = episode_trainer(quick(prompts_per_step=1, dtype="float32"), Noisy(turns=1), [0])
    replies = [[70 + row % 2, 1] for row in range(8)]
    trainer._generate_single_turn = lambda *_: (replies, [[-0.5, 0.0]] * 8, [[[70, 71], [1]]] * 8)
    batch = next_batch(trainer)
    assert batch["sampling_per_token_logps"].tolist() == [[-0.5, 0.0]] * 8
    trainer._loss_batch = batch | {"advantages": torch.ones(8)}
    chances = trainer._get_per_token_logps_and_entropies(trainer.model, None, None, 2)[0].exp()
    assert chances[:2].sum(dim=0).tolist() == pytest.approx([1, 2])


@pytest.mark.slow
def test_a_class_named_as_an_installed_task_is_the_users(quick, tmp_path):
    summary = train(quick(env_args=None), WordCount())
    assert "brevity" in summary["stages"]["grpo"] and summary["config"]["scale_rewards"] == "group"
    assert not is_own_env(RunFolder(tmp_path / "run").read_run(), "WordCount-v0")


def test_a_task_trains_alike_by_file_and_by_id(quick):
    by_id = quick(env_id="WordCount-v0", env_args=None)
    by_file = by_id.changed(env_id=f"{ROOT}/envs/word_count/task.py:WordCount")
    first, second = (plan_of(c).settings.to_store() for c in (by_id, by_file))
    assert first | {"env_id": ""} == second | {"env_id": ""}


@pytest.mark.slow
def test_two_processes_imitate_as_one_does(quick, tiny_model, task_arguments, tmp_path):
    settings = {**STEPS, "max_steps": 0, "use_muon": False, "optim": "sgd", "prompts_per_step": 4}
    train(config := quick("one", **settings))
    flags = [f"--{name}={value}" for name, value in config.given.items()]
    torchrun(tmp_path, ROOT / "tests/support/two_processes.py", *flags, "--output_dir", "two")
    torch.testing.assert_close(adapter(tmp_path / "one"), adapter(tmp_path / "two"))
    assert (tmp_path / "two/supervised/checkpoint-4/episodes_1.pt").exists()


@pytest.mark.slow
def test_a_call_leaves_the_process_as_it_was(quick, tmp_path, monkeypatch):
    def state():
        handlers = list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM)))
        generators = random.getstate(), torch.get_rng_state().tolist()
        return dict(os.environ), torch.get_num_threads(), handlers, generators

    config = quick(num_threads=2, hub_token="hf_secret")
    monkeypatch.setattr("ctypes.CDLL.mallopt", None, raising=False)  # so that calling it fails
    before = state()
    train(config)
    assert state() == before
    Guesser.load(tmp_path / "run").predict(["goat"])
    assert state()[:3] == before[:3]


def test_the_help_is_short_and_leads_to_trls_flags(capsys):
    pages = []
    for flag in ("--help", "--help-trl"):
        with pytest.raises(SystemExit):
            parse_flags([flag])
        pages.append(capsys.readouterr().out)
    assert (
        pages[0].count("\n") <= 200 and "--help-trl" in pages[0] and "--lora_r 32 / 16" in pages[0]
    )
    assert "--epsilon_high" in pages[1] and "--epsilon_high" not in pages[0]
