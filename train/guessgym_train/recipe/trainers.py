"""The trainer of each stage. They differ only in where their samples come from."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from transformers import PrinterCallback, ProgressCallback

from guessgym.errors import InputError
from guessgym_train.grpo.samples import SampleTrainer
from guessgym_train.models.policy import Policy
from guessgym_train.recipe.imitation.demos import worked_examples
from guessgym_train.recipe.imitation.labels import true_labels
from guessgym_train.recipe.imitation.trainer import ImitationTrainer
from guessgym_train.recipe.imitation.warmup import random_play
from guessgym_train.recipe.muon import Muon
from guessgym_train.recipe.practice.schedule import Schedule, Variation
from guessgym_train.recipe.preparation import Plan
from guessgym_train.recipe.step import GrpoTrainer
from guessgym_train.runs.checkpoints import stage_folder
from guessgym_train.runs.folder import RunFolder, saving

_UNDISTRACTED_SHARE = 0.4  # Of GRPO's cases.


def make_trainer(stage: str, policy: Policy, plan: Plan, folder: RunFolder) -> SampleTrainer:
    """Return the trainer of `stage`, which saves its checkpoints into the run's folder."""
    settings = plan.settings
    checkpoints = stage_folder(folder, stage)
    trainer: SampleTrainer
    try:
        if stage == "grpo":
            schedule = _schedule(
                plan, plan.train_rows.practice, settings.seed, settings.cases_of_grpo
            )
            trainer = GrpoTrainer(policy, plan.game, schedule, settings, checkpoints)
        else:
            trainer = _imitation_trainer(stage, policy, plan, checkpoints)

        if settings.use_muon:
            options = {"lr": trainer.args.learning_rate, "momentum": settings.adam_beta1}
            trainer.optimizer_cls_and_kwargs = (Muon, options)
        else:  # This refuses an optimizer whose package is missing.
            trainer.get_optimizer_cls_and_kwargs(trainer.args, policy.model)
    except (ValueError, ImportError, RuntimeError) as error:
        raise InputError(" ".join(str(error).split())) from None

    trainer.around_saving = partial(saving_weights, policy, folder)
    trainer.remove_callback(PrinterCallback)
    trainer.remove_callback(ProgressCallback)
    return trainer


@contextmanager
def saving_weights(policy: Policy, folder: RunFolder) -> Iterator[None]:
    """Wrap the saving of the adapter, which is refused if training has broken it."""
    trained = (weight for weight in policy.model.parameters() if weight.requires_grad)
    if not all(weight.isfinite().all() for weight in trained):
        raise InputError(
            "The adapter's weights are no longer finite, so they are not saved. Lower "
            "--learning_rate, or scale the rewards down."
        )
    with saving(folder.path):
        yield


def _imitation_trainer(stage: str, policy: Policy, plan: Plan, folder: Path) -> ImitationTrainer:
    settings = plan.settings
    game = plan.game
    practice = plan.train_rows.practice
    learning_rate = settings.learning_rate

    if stage == "warmup":
        teacher = random_play(game, policy.codec)
        # Balancing would look at labels, and the warm-up must not.
        schedule = _schedule(plan, practice, settings.seed, cases=0, may_balance=False)
    elif stage == "demos":
        teacher = worked_examples(plan.demos, game, policy.codec)
        schedule = Schedule(game, range(len(plan.demos)), settings.seed)
        learning_rate = settings.demo_learning_rate
    else:
        teacher = true_labels(game, policy.codec, settings.prompts_per_generation)
        labelled = [position for position in practice if game.example("train", position).answer]
        cases = settings.supervised_steps * settings.prompts_per_generation
        schedule = _schedule(plan, labelled, settings.seed + 1, cases)  # Its order is not GRPO's.

    steps = settings.steps[stage]
    return ImitationTrainer(policy, teacher, schedule, settings, folder, steps, learning_rate)


def _schedule(
    plan: Plan, positions: list[int], seed: int, cases: float, may_balance: bool = True
) -> Schedule:
    """Return the schedule of a stage. Word dropout rises during the first of its `cases`."""
    settings = plan.settings
    variation = Variation(
        word_dropout=settings.word_dropout,
        rising_cases=int(settings.word_dropout_ramp * cases),
        distractors=settings.distractors,
        undistracted_cases=int(_UNDISTRACTED_SHARE * settings.cases_of_grpo),
    )
    return Schedule(
        plan.game,
        positions,
        seed,
        shuffled=settings.shuffle_dataset,
        balanced=settings.balance_batches and may_balance,
        variation=variation,
    )
