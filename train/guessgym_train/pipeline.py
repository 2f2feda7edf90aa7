"""A whole run: checks, base score, warm-up, supervised steps, GRPO and the records."""

import copy
import math
import shutil
import time
import warnings
from itertools import islice
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list
from transformers import PrinterCallback, ProgressCallback

from guessgym.errors import DataWarning, InputError, warn
from guessgym.evaluation.audit import data_findings
from guessgym.rollouts import Env, task_of
from guessgym.terminal import note, say
from guessgym_train.batches import prompt_order, split_validation
from guessgym_train.callbacks import Monitor, StopOnSignal
from guessgym_train.config import TrainConfig
from guessgym_train.dashboards.report import write_report
from guessgym_train.hardware import tune_process
from guessgym_train.imitation import supervise, warm_up_format
from guessgym_train.policy import Policy
from guessgym_train.preparation import make_codec, make_env, make_policy
from guessgym_train.recorder import Recorder
from guessgym_train.run_folder import RunFolder
from guessgym_train.summary import full_config, make_summary, print_summary, run_record
from guessgym_train.trainer import GuessTrainer

_TRL_DEFAULT_FOLDER = "trainer_output"
_FIXED_BY_A_CHECKPOINT = ("learning_rate", "use_muon", "lora_r", "lora_alpha", "lora_layers")


def train(config: TrainConfig, env: Env | None = None) -> dict[str, Any]:
    """Train, and return what `summary.json` holds (nothing, outside the main process).

    `env` is a guessgym environment, wrapped or not, to use in place of `config.env_id`. It serves
    both splits. Ctrl-C or SIGTERM saves a checkpoint and raises `KeyboardInterrupt`.
    """
    started = time.monotonic()
    config = copy.copy(config)  # the run fills some settings in
    if config.process_index > 0:
        warnings.simplefilter("ignore", DataWarning)
    tune_process(config.num_threads)
    env = make_env(config) if env is None else env
    practice, validation = split_validation(task_of(env), config.validation_size)
    run = run_record(config, env)
    folder, earlier = _choose_folder(config, run)
    checkpoint = earlier.checkpoint(config.resume_from_checkpoint) if earlier else None
    if checkpoint:
        _check_resumable(config, folder, checkpoint)
    for finding in data_findings(task_of(env)):
        warn(f"Audit: {finding}")
    policy = make_policy(config, env, make_codec(config, env))
    config.distributed_state.wait_for_everyone()  # all have seen the folder empty
    recorder = Recorder(env, validation, config, folder, started)
    if recorder.is_main:
        _open_folder(folder, earlier, run)
        note(f"Training {config.model_name_or_path} on {run['env_id']} into {folder.path}")
    trackers = list(config.report_to or ())
    use_wandb = "wandb" in trackers and recorder.is_main
    config.report_to = [name for name in trackers if name != "wandb"]  # W&B is logged by us
    with recorder.wandb.session(use_wandb, run["id"], folder.path, full_config(config)):
        if earlier and checkpoint:
            recorder.restore(earlier.read_progress(checkpoint))
        else:
            _run_early_stages(policy, recorder, practice)
        if config.max_steps:
            _run_grpo(policy, recorder, practice, checkpoint)
        elif recorder.is_main:
            policy.model.save_pretrained(folder.path)
            policy.codec.tokenizer.save_pretrained(folder.path)
        if not recorder.is_main:
            return {}
        summary = make_summary(recorder, run, str(policy.model.dtype).removeprefix("torch."))
        folder.write("history.json", {"history": recorder.history})
        folder.write("summary.json", summary)
        write_report([folder], folder.path / "report.html")
        recorder.wandb.log_summary(summary, folder.path if config.wandb_log_adapter else None)
    print_summary(summary, run["format_metric"])
    say(f"Took {summary['seconds']:.0f} s. The adapter and report.html are in {folder.path}")
    return folder.read("summary.json")


def _choose_folder(config: TrainConfig, run: dict[str, Any]) -> tuple[RunFolder, RunFolder | None]:
    """This run's folder, and that of the run which it resumes."""
    given = None if config.output_dir == _TRL_DEFAULT_FOLDER else config.output_dir
    earlier = RunFolder.to_resume(config.resume_from_checkpoint, given)
    dated = [f"runs/{run['env_id']}-{time.strftime('%Y%m%d-%H%M%S')}"]
    folder = RunFolder(given or (earlier.path if earlier else broadcast_object_list(dated)[0]))
    if not earlier or earlier.path.resolve() != folder.path.resolve():
        folder.require_unused()
    if earlier:
        before = earlier.read_run()
        if before["data_hash"] != run["data_hash"]:
            raise InputError(
                f"{earlier.path} was trained on other data. To go on with this data, start a new "
                "run with --init_adapter."
            )
        run["id"] = before["id"]
    config.output_dir = str(folder.path)
    for per_command in ("output_dir", "resume_from_checkpoint"):
        run["settings"].pop(per_command, None)
    return folder, earlier


def _check_resumable(config: TrainConfig, folder: RunFolder, checkpoint: Path) -> None:
    earlier = RunFolder(checkpoint.parent)
    before, step = earlier.read_run()["settings"], int(checkpoint.name.rpartition("-")[2])
    for name in _FIXED_BY_A_CHECKPOINT:
        if config.settings.get(name) != before.get(name):
            raise InputError(
                f"A checkpoint fixes --{name} at {before.get(name)}. To change it, start a new run "
                f"with --init_adapter {checkpoint}."
            )
    if 0 <= config.max_steps < step:
        raise InputError(f"{checkpoint} is past --max_steps {config.max_steps}.")
    latest = earlier.checkpoint(True)
    if (
        folder.path.resolve() == earlier.path.resolve()
        and latest
        and latest.name != checkpoint.name
    ):
        raise InputError(
            f"Resuming from {checkpoint.name} would overwrite {latest.name}. "
            "Give a new --output_dir."
        )


def _open_folder(folder: RunFolder, earlier: RunFolder | None, run: dict[str, Any]) -> None:
    folder.write("run.json", run)
    folder.remove_torn_checkpoints()
    if earlier and earlier.path.resolve() != folder.path.resolve():
        for part in ("stages", "best"):
            if (earlier.path / part).exists():
                shutil.copytree(earlier.path / part, folder.path / part)


def _run_early_stages(policy: Policy, recorder: Recorder, practice: list[int]) -> None:
    """They stand at negative steps, so that step 0 is where GRPO begins."""
    config, env, task = recorder.config, recorder.env, recorder.task
    recorder.evaluate(policy, -config.format_warmup_steps - config.supervised_steps, "base")
    if config.format_warmup_steps:
        warm_up_format(policy, env, prompt_order(task, practice, False, config.seed), config)
        recorder.evaluate(policy, -config.supervised_steps, "warmup")
    elif recorder.is_main:
        recorder.folder.write_stage("warmup", recorder.folder.read_stages()["base"])
    if config.supervised_steps:
        order = prompt_order(task, practice, config.balance_batches, config.seed + 1)
        supervise(policy, env, order, config)
        recorder.evaluate(policy, 0, "supervised")


def _run_grpo(
    policy: Policy, recorder: Recorder, practice: list[int], checkpoint: Path | None
) -> None:
    config = recorder.config
    prompts = config.generation_batch_size // config.num_generations
    if config.max_steps < 0:
        batches = config.num_train_epochs * len(practice) / prompts
        config.max_steps = math.ceil(batches * config.steps_between_generations)
    # One pass over this schedule is the whole run, so a resumed run finds its place in it.
    length = prompts * math.ceil(config.max_steps / config.steps_between_generations)
    order = prompt_order(recorder.task, practice, config.balance_batches, config.seed)
    trainer = GuessTrainer(policy, recorder.env, list(islice(order, length)), config)
    monitor, stop = Monitor(trainer, recorder), StopOnSignal()
    for callback in (PrinterCallback, ProgressCallback):
        trainer.remove_callback(callback)
    for callback in (monitor, stop):
        trainer.add_callback(callback)
    with monitor.progress, stop.listening():
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    if stop.stopped:
        if recorder.is_main:
            note(
                f"Saved step {trainer.state.global_step}. Continue with "
                f"--resume_from_checkpoint {recorder.folder.path}"
            )
        raise KeyboardInterrupt
    trainer.save_model()
    monitor.evaluate("grpo")
