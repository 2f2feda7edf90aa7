"""The stages of a run in order. Each is a source of samples on the same trainer."""

from dataclasses import replace
from functools import partial

from transformers import PrinterCallback, ProgressCallback, TrainerState

from guessgym.errors import InputError, raised_by_env
from guessgym.game import Game
from guessgym_train.grpo.samples import ImitationTrainer, SampleTrainer, Source
from guessgym_train.models.policy import Policy
from guessgym_train.recipe.callbacks import Curves, Progress
from guessgym_train.recipe.collector import Collector
from guessgym_train.recipe.imitation import Lessons, Teacher, random_play, true_labels
from guessgym_train.recipe.interruptions import Interruptions
from guessgym_train.recipe.muon import Muon
from guessgym_train.recipe.recorder import Recorder
from guessgym_train.recipe.schedule import Schedule, ScheduleSettings
from guessgym_train.recipe.settings import Settings
from guessgym_train.runs.checkpoints import STEPS, Checkpoint, stage_folder
from guessgym_train.runs.folder import RunFolder, saving

_DEMO_RATE_FACTOR, _MOST_DEMO_RATE = 4, 3e-3


def source_of(stage: str, policy: Policy, game: Game, settings: Settings) -> Source:
    positions, order = settings.practice, settings.schedule
    if stage == "grpo":
        return Collector(policy, game, Schedule(game, positions, order), settings.collector)
    teacher: Teacher
    if stage == "warmup":
        teacher, order = random_play(game, policy.codec), replace(order, balance_batches=False)
    elif stage == "demos":
        teacher, order = settings.demos, ScheduleSettings(order.seed)
        positions = list(range(len(settings.demos.turns)))
    else:
        teacher = true_labels(game, policy.codec, settings.collector.prompts_per_generation)
        positions = [position for position in positions if game.example("train", position).answer]
        order = replace(order, seed=order.seed + 1)
    return Lessons(teacher, Schedule(game, positions, order))


def trainer_of(
    stage: str, policy: Policy, source: Source, settings: Settings, folder: RunFolder
) -> SampleTrainer:
    kind, config = SampleTrainer if stage == "grpo" else ImitationTrainer, settings.config
    own = {"max_steps": settings.steps[stage], "output_dir": str(stage_folder(folder, stage))}
    rate = config.learning_rate
    if stage == "demos":  # a few steps must teach a form, and GRPO's rate is too low for that
        rate = own["learning_rate"] = max(rate, min(_DEMO_RATE_FACTOR * rate, _MOST_DEMO_RATE))
    try:
        trainer = kind(
            policy.engine, policy.codec.tokenizer, policy.stop_tokens, source, config, own
        )
        if config.use_muon:
            rates = {"lr": rate, "momentum": config.adam_beta1}
            trainer.optimizer_cls_and_kwargs = (Muon, rates)
        else:
            trainer.get_optimizer_cls_and_kwargs(config, policy.model)
    except (ValueError, ImportError, RuntimeError) as error:
        raise InputError(" ".join(str(error).split())) from None
    trainer.saving = partial(saving, folder.path)
    for callback in (PrinterCallback, ProgressCallback):
        trainer.remove_callback(callback)
    return trainer


class Stages:
    def __init__(self, policy: Policy, recorder: Recorder, settings: Settings) -> None:
        """The trainers are made first, so that TRL refuses a setting before any time is spent."""
        self._policy, self._recorder, self._steps = policy, recorder, settings.steps
        self._trainers = {}
        for stage in filter(self._steps.get, STEPS):
            source = source_of(stage, policy, recorder.game, settings)
            self._trainers[stage] = trainer_of(stage, policy, source, settings, recorder.folder)

    def run(self, resumed: Checkpoint | None, interruptions: Interruptions) -> None:
        policy, recorder, trainer = self._policy, self._recorder, None
        step = self._steps["grpo"] - sum(self._steps.values())  # so that GRPO begins at 0
        recorder.trainer_state = TrainerState(max_steps=max(self._steps["grpo"], 1))
        if not resumed:
            recorder.evaluate(step, "base")
            if recorder.is_main and not self._steps["warmup"]:
                recorder.folder.write_stage("warmup", recorder.folder.read_stages()["base"])
        for stage in list(self._trainers):
            trainer, step = self._trainers.pop(stage), step + self._steps[stage]
            if resumed and resumed.stage != stage:
                continue
            if resumed and resumed.step == self._steps[stage]:
                policy.model.load_adapter(str(resumed.path), "default", is_trainable=True)
            else:
                self._train(stage, trainer, resumed, interruptions)
            with trainer.gathered_weights():
                recorder.evaluate(step, stage)
            resumed = None
        with saving(path := recorder.folder.path):
            if trainer:
                trainer.save_model(str(path))
            if recorder.is_main:
                if not trainer:
                    policy.model.save_pretrained(path)
                policy.codec.save(path)

    def _train(
        self, stage: str, trainer: SampleTrainer, resumed: Checkpoint | None, stop: Interruptions
    ) -> None:
        progress = Progress(stage, trainer, self._recorder)
        curves = [Curves(trainer, self._recorder)] if stage == "grpo" else []
        for callback in (progress, *curves, stop):
            trainer.add_callback(callback)
        try:
            with progress.bar:
                trainer.train(resume_from_checkpoint=resumed and str(resumed.path))
        except Exception as error:
            if raised_by_env(error):
                trainer.save_checkpoint()
            raise
