"""What happens around each step: progress, checkpoints, and GRPO's curves and evaluations."""

import math
import time
from statistics import fmean
from typing import Any

from transformers import TrainerCallback

from guessgym.evaluation.statistics import curve_point, means
from guessgym.terminal import err, note, progress_bar
from guessgym_train.grpo.samples import SampleTrainer
from guessgym_train.recipe.collector import Collector
from guessgym_train.recipe.health import HealthCheck
from guessgym_train.recipe.recorder import Recorder
from guessgym_train.runs.checkpoints import complete_checkpoint

_TITLES = {"warmup": "Format warm-up", "demos": "Demos", "supervised": "Supervised", "grpo": "GRPO"}
_LINE_EVERY_STEPS, _LINE_EVERY_SECONDS = 20, 30  # in a log, which shows no bar
_FIRST_LINE_SECONDS = 5  # so that it soon tells how long the stage will take
_FEWEST_STEPS_BETWEEN_EVALS = 10  # when given as a share of the run
_LOGGED = ("loss", "grad_norm", "learning_rate", "entropy", "kl")


class Progress(TrainerCallback):
    def __init__(self, stage: str, trainer: SampleTrainer, recorder: Recorder) -> None:
        self._stage, self._trainer, self._recorder = stage, trainer, recorder
        self.bar = progress_bar(disable=not recorder.is_main)
        self._seconds = recorder.step_seconds if stage == "grpo" else []

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.compute_steps(args, state.max_steps)  # a checkpoint's intervals would win over flags
        title, self._line_due = _TITLES[self._stage], time.monotonic() + _FIRST_LINE_SECONDS
        self._task = self.bar.add_task(title, total=state.max_steps, completed=state.global_step)

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._step_started = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        now, step, status = time.monotonic(), state.global_step, _TITLES[self._stage]
        self._seconds.append(now - self._step_started)
        if scores := means(getattr(self._trainer.source, "rollouts", [])):
            shown = ("reward", self._recorder.game.success_metric)
            status += "".join(f", {name} {scores[name]:.2f}" for name in shown)
        self.bar.update(self._task, completed=step, description=status)
        due = step % _LINE_EVERY_STEPS == 0 or now > self._line_due
        if due and self._recorder.is_main and not err.is_terminal:
            left = (state.max_steps - step) * fmean(self._seconds[-20:])
            self._line_due = now + _LINE_EVERY_SECONDS
            note(f"step {step}/{state.max_steps}: {status}, {left:.0f} s left")

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._trainer.accelerator.wait_for_everyone()
        if (recorder := self._recorder).is_main:
            complete_checkpoint(
                recorder.folder, self._stage, state.global_step, recorder.progress()
            )


class Curves(TrainerCallback):
    def __init__(self, trainer: SampleTrainer, recorder: Recorder) -> None:
        assert isinstance(trainer.source, Collector)
        self._trainer, self._collector, self._recorder = trainer, trainer.source, recorder
        has_demos = bool(trainer.args.demos)
        self._health = HealthCheck(recorder.game, trainer.max_completion_length, has_demos)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step, interval = state.global_step, args.eval_steps
        if 0 < interval < 1:
            interval = max(math.ceil(interval * state.max_steps), _FEWEST_STEPS_BETWEEN_EVALS)
        if interval and step % interval == 0 and step < state.max_steps:
            with self._trainer.gathered_weights():
                self._recorder.evaluate(step)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        collector, recorder, rollouts = self._collector, self._recorder, self._collector.rollouts
        free, collector.free_rollouts = collector.free_rollouts, []
        if "loss" not in logs or not recorder.is_main:
            return
        point = {f"optimizer/{name}": logs[name] for name in _LOGGED if logs.get(name) is not None}
        point["optimizer/seconds_per_step"] = recorder.step_seconds[-1]
        point["train/cut_off"] = fmean(rollout.cut_off for rollout in rollouts)
        point["train/truncated"] = fmean(rollout.truncated for rollout in rollouts)
        point["train/unscored"] = collector.unscored_share
        point["train/groups_without_advantage"] = 1 - collector.learning_share
        point |= curve_point("train", rollouts)
        point |= {f"train_free/{name}": mean for name, mean in means(free).items()}
        point |= {f"curriculum/{level}": c for level, c in collector.schedule.chances().items()}
        recorder.record(state.global_step, point)
        if args.log_completions:
            recorder.wandb.log_table(state.global_step, "completions", rollouts)
        self._health.observe(rollouts, collector.learning_share > 0)
