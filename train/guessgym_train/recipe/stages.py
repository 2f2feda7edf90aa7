"""The stages of a run in order: warm-up, demos, supervised steps and GRPO.

Each is scored when it ends. A later stage can make the policy worse, so the run keeps the adapter
of the stage that did best on rows of train. Eval is never used to choose.
"""

import shutil
from contextlib import nullcontext

from transformers import TrainerCallback

from guessgym.errors import raised_by_env
from guessgym.files import replacing
from guessgym_train.grpo.obstacles import is_sharded
from guessgym_train.grpo.samples import SampleTrainer
from guessgym_train.models.policy import Policy
from guessgym_train.recipe.launch.interruptions import Interruptions
from guessgym_train.recipe.launch.processes import is_main_process, run_and_share_errors
from guessgym_train.recipe.preparation import Plan
from guessgym_train.recipe.step import GrpoTrainer
from guessgym_train.recipe.trainers import make_trainer, saving_weights
from guessgym_train.recipe.watching.callbacks import Curves, Progress, StopIfSolved
from guessgym_train.recipe.watching.recorder import Recorder
from guessgym_train.runs.checkpoints import Checkpoint
from guessgym_train.runs.folder import ADAPTER_FILES, STAGES, saving


class Stages:
    """It runs the stages that have any steps."""

    def __init__(self, policy: Policy, plan: Plan, recorder: Recorder) -> None:
        """Make the trainers at once, so that TRL refuses a setting before any time is spent."""
        self._policy = policy
        self._plan = plan
        self._recorder = recorder
        self._folder = recorder.folder
        self._steps = plan.settings.steps
        self._trainers = {
            stage: make_trainer(stage, policy, plan, self._folder)
            for stage, steps in self._steps.items()
            if steps
        }

    def run(self, interruptions: Interruptions) -> str:
        """Train, save the best stage's adapter as the run's own, and return that stage."""
        resumed = self._plan.checkpoint
        # The curves count steps from the start of GRPO, so earlier stages have negative ones.
        step = self._steps["grpo"] - sum(self._steps.values())
        if not resumed:
            self._finish("base", step, trainer=None)
            if is_main_process() and not self._steps["warmup"]:
                self._folder.write_stage("warmup", self._folder.read_stages()["base"])

        last = "base"
        for stage in list(self._trainers):
            trainer = self._trainers.pop(stage)  # Its optimizer's state is freed when it is done.
            if resumed and stage in resumed.earlier_stages:
                step += self._steps[stage]
                continue
            step += self._train(stage, trainer, resumed, interruptions)
            self._finish(stage, step, trainer)
            resumed = None
            last = stage
        return self._keep_best(last)

    def _train(
        self,
        stage: str,
        trainer: SampleTrainer,
        resumed: Checkpoint | None,
        interruptions: Interruptions,
    ) -> int:
        """Bring the policy to the end of `stage`, and return how many steps that stage has had."""
        if resumed and self._ends_its_stage(resumed):
            self._policy.model.load_adapter(str(resumed.path), "default", is_trainable=True)
            return resumed.step

        progress = Progress(stage, trainer, self._recorder)
        callbacks: list[TrainerCallback] = [progress]
        if isinstance(trainer, GrpoTrainer):
            self._recorder.stopped_early_from = None
            self._recorder.trainer = trainer
            callbacks += [Curves(trainer, self._recorder), StopIfSolved(trainer, self._recorder)]
        for callback in (*callbacks, interruptions):
            trainer.add_callback(callback)

        try:
            with progress.bar:
                trainer.train(str(resumed.path) if resumed else None)
        except Exception as error:
            if raised_by_env(error):  # The user can mend the env, and lose no step.
                trainer.save_checkpoint()
            raise
        return int(trainer.state.global_step)

    def _ends_its_stage(self, checkpoint: Checkpoint) -> bool:
        steps = self._steps[checkpoint.stage]
        stopped_early = checkpoint.stage == "grpo" and self._recorder.stopped_early_from == steps
        return checkpoint.step == steps or stopped_early

    def _finish(self, stage: str, step: int, trainer: SampleTrainer | None) -> None:
        """Put a stage's adapter aside, and score it."""
        aside = self._folder.stage_adapter(stage)
        with saving_weights(self._policy, self._folder):
            if trainer and is_sharded(self._plan.settings):
                trainer.save_model(str(aside))
            elif is_main_process():
                self._policy.model.save_pretrained(aside, selected_adapters=["default"])

        with trainer.gathered_weights() if trainer else nullcontext():
            self._recorder.evaluate(step, stage)

    def _keep_best(self, last: str) -> str:
        """Make the best stage's adapter the run's own and the policy's, and return that stage."""
        run_and_share_errors(lambda: None)  # All wait until the main process has saved.
        earlier = list(STAGES)[: list(STAGES).index(last)]
        candidates = [stage for stage in earlier if self._folder.stage_adapter(stage).is_dir()]
        best_earlier = self._recorder.best_stage(candidates)
        kept = self._recorder.best_stage([*candidates, last]) or last

        aside = self._folder.stage_adapter(kept)
        if kept != last and not is_sharded(self._plan.settings):
            self._policy.model.load_adapter(str(aside), "default", is_trainable=True)
            self._policy.engine.reset()
        run_and_share_errors(lambda: None)  # All have loaded it before anything is removed.
        if not is_main_process():
            return kept

        with saving(self._folder.path):
            for name in ADAPTER_FILES:
                with replacing(self._folder.path / name) as file:
                    shutil.copyfile(aside / name, file)
            self._policy.codec.save(self._folder.path)
        # If the run is resumed, its last stage goes on and must again beat the best before it.
        for stage in (*candidates, last):
            if stage != best_earlier:
                shutil.rmtree(self._folder.stage_adapter(stage))
        return kept
