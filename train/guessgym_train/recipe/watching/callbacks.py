"""What happens around each step: progress, checkpoints, curves, evaluations and an early stop."""

import math
import time
from statistics import fmean

from transformers import TrainerCallback, TrainerControl, TrainerState
from trl import GRPOConfig

from guessgym.evaluation.statistics import curve_point, means
from guessgym.terminal import err, note, progress_bar
from guessgym_train.grpo.samples import SampleTrainer
from guessgym_train.recipe.launch.processes import is_main_process
from guessgym_train.recipe.step import GrpoTrainer
from guessgym_train.recipe.watching.health import HealthCheck
from guessgym_train.recipe.watching.recorder import Recorder
from guessgym_train.runs.checkpoints import complete_checkpoint

_TITLES = {"warmup": "Format warm-up", "demos": "Demos", "supervised": "Supervised", "grpo": "GRPO"}

# A log file shows no bar, so it gets a line at these intervals.
_STEPS_BETWEEN_LINES = 20
_SECONDS_BETWEEN_LINES = 30
_SECONDS_TO_FIRST_LINE = 5  # So it soon tells how long the stage will take.

_FEWEST_STEPS_BETWEEN_EVALS = 10  # This holds where the interval is a share of the run.
_LOGGED_BY_TRL = ("loss", "grad_norm", "learning_rate", "entropy", "kl")

_TRIAL_STEPS = 3
_SOLVED_WHEN_SAMPLING = 0.8


class Progress(TrainerCallback):
    """It shows how far a stage is, and completes its checkpoints."""

    def __init__(self, stage: str, trainer: SampleTrainer, recorder: Recorder) -> None:
        self._stage = stage
        self._trainer = trainer
        self._recorder = recorder
        self._step_seconds = recorder.step_seconds if stage == "grpo" else []
        self.bar = progress_bar(disable=not is_main_process())

    def on_train_begin(
        self, args: GRPOConfig, state: TrainerState, *_: object, **__: object
    ) -> None:
        state.compute_steps(args, state.max_steps)  # A checkpoint's intervals would win over flags.
        self._next_line_time = time.monotonic() + _SECONDS_TO_FIRST_LINE
        self._task = self.bar.add_task(
            _TITLES[self._stage], total=state.max_steps, completed=state.global_step
        )

    def on_step_begin(self, *_: object, **__: object) -> None:
        self._step_started = time.monotonic()

    def on_step_end(self, args: GRPOConfig, state: TrainerState, *_: object, **__: object) -> None:
        now = time.monotonic()
        step = state.global_step
        self._step_seconds.append(now - self._step_started)
        status = self._status()
        self.bar.update(self._task, completed=step, description=status)

        is_due = step % _STEPS_BETWEEN_LINES == 0 or now > self._next_line_time
        if is_due and is_main_process() and not err.is_terminal:
            seconds_left = (state.max_steps - step) * fmean(self._step_seconds[-20:])
            note(f"step {step}/{state.max_steps}: {status}, {seconds_left:.0f} s left")
            self._next_line_time = now + _SECONDS_BETWEEN_LINES

    def on_save(self, args: GRPOConfig, state: TrainerState, *_: object, **__: object) -> None:
        self._trainer.accelerator.wait_for_everyone()
        if is_main_process():
            progress = self._recorder.progress()
            complete_checkpoint(self._recorder.folder, self._stage, state.global_step, progress)

    def _status(self) -> str:
        parts = [_TITLES[self._stage]]
        if isinstance(self._trainer, GrpoTrainer) and self._trainer.rollouts:
            scores = means(self._recorder.scored(self._trainer.rollouts))
            for name in dict.fromkeys(["reward", self._recorder.headline]):
                parts.append(f"{name} {scores[name]:.2f}")
        return ", ".join(parts)


class Curves(TrainerCallback):
    """It logs each step of GRPO, and evaluates the policy at intervals."""

    def __init__(self, trainer: GrpoTrainer, recorder: Recorder) -> None:
        self._trainer = trainer
        self._recorder = recorder
        settings = recorder.settings
        has_demos = settings.demo_steps > 0
        self._health = HealthCheck(recorder.game, settings.max_completion_length, has_demos)

    def on_step_end(self, args: GRPOConfig, state: TrainerState, *_: object, **__: object) -> None:
        interval = self._recorder.settings.eval_steps
        if 0 < interval < 1:
            interval = max(math.ceil(interval * state.max_steps), _FEWEST_STEPS_BETWEEN_EVALS)
        step = state.global_step
        is_last = step == state.max_steps  # The stage's own evaluation follows that one.
        if interval and step % interval == 0 and not is_last:
            with self._trainer.gathered_weights():
                self._recorder.evaluate(step)

    def on_log(
        self,
        args: GRPOConfig,
        state: TrainerState,
        *_: object,
        logs: dict[str, float],
        **__: object,
    ) -> None:
        trainer = self._trainer
        recorder = self._recorder
        free_rollouts = recorder.scored(trainer.free_rollouts)
        trainer.free_rollouts = []
        is_of_a_step = "loss" in logs
        if not is_of_a_step or not is_main_process():
            return

        rollouts = recorder.scored(trainer.rollouts)
        point = curve_point("train", rollouts)
        point["train/cut_off"] = fmean(rollout.cut_off for rollout in rollouts)
        point["train/truncated"] = fmean(rollout.truncated for rollout in rollouts)
        point["train/unscored"] = trainer.unscored_share
        point["train/groups_without_advantage"] = 1 - trainer.learning_share
        for name, mean in means(free_rollouts).items():
            point[f"train_free/{name}"] = mean
        for name in _LOGGED_BY_TRL:
            if logs.get(name) is not None:
                point[f"optimizer/{name}"] = logs[name]
        point["optimizer/seconds_per_step"] = recorder.step_seconds[-1]

        recorder.record(state.global_step, point)
        if args.log_completions:
            recorder.wandb.log_table(state.global_step, "completions", rollouts)
        self._health.observe(trainer.rollouts, had_advantage=trainer.learning_share > 0)


class StopIfSolved(TrainerCallback):
    """It ends GRPO after a short trial, if the demos have left it nothing to learn.

    That is so if the policy solved the train rows greedily after the demos, and its sampled
    episodes mostly succeed too. Further steps could then only do harm.
    """

    def __init__(self, trainer: GrpoTrainer, recorder: Recorder) -> None:
        self._trainer = trainer
        self._recorder = recorder
        self._successes: list[float] = []

    def on_step_end(
        self, args: GRPOConfig, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        after_demos = self._recorder.train_scores.get("demos")
        if not (after_demos and after_demos.is_solved) or state.global_step > _TRIAL_STEPS:
            return
        metric = self._recorder.game.success_metric
        self._successes += [rollout.metrics[metric] for rollout in self._trainer.rollouts]

        trial_is_over = state.global_step == _TRIAL_STEPS < state.max_steps
        if trial_is_over and fmean(self._successes) >= _SOLVED_WHEN_SAMPLING:
            self._recorder.stopped_early_from = state.max_steps
            control.should_training_stop = True
            control.should_save = True
