"""How long and how fast the demos are imitated."""

import math

from guessgym_train.settings.draft import Draft
from guessgym_train.settings.situation import DemoNeeds, Situation

DEMOS_PER_STEP = 16
FEW_DEMOS = 64  # So many show a form. More are data, from which the task itself is learned.

_STEPS_TO_LEARN_A_FORM = 24
_STEPS_TO_LEARN_TO_COPY = 64
_MOST_STEPS = 500
_TOKEN_BUDGET = 400_000  # That is about twenty minutes on two cores.
_HIGHEST_RATE = 3e-3

# A few steps must teach a form, and GRPO's learning rate is too low for that.
_EPOCHS = 3
_RATE_FACTOR = 4
# At that rate a model forgets what it knew of words and numbers, which a job's data relies on.
_EPOCHS_OF_DATA = 6
_RATE_FACTOR_OF_DATA = 1.6


def steps_and_rate(draft: Draft, situation: Situation) -> None:
    """A few demos are learned quickly. A job that has many gets more epochs, and a lower rate."""
    demos = situation.demos
    if demos is None:
        draft.choose({"demo_steps": 0}, "there are no demos")
        return

    epochs: int = _EPOCHS
    factor: float = _RATE_FACTOR
    if situation.game.judge and demos.count > FEW_DEMOS:
        epochs = _EPOCHS_OF_DATA
        factor = _RATE_FACTOR_OF_DATA

    rate_of_grpo = draft["learning_rate"]
    rate = max(min(factor * rate_of_grpo, _HIGHEST_RATE), rate_of_grpo)
    values = {"demo_steps": _steps(demos, epochs), "demo_learning_rate": rate}
    draft.fill(values, f"there are {demos.count} demos")


def _steps(demos: DemoNeeds, epochs: int) -> int:
    """Return the steps for so many epochs. Long demos get fewer, but are each shown once."""
    steps_per_epoch = demos.count / DEMOS_PER_STEP
    affordable = max(_TOKEN_BUDGET / demos.tokens_per_step, steps_per_epoch)
    steps = math.ceil(min(epochs * steps_per_epoch, affordable, _MOST_STEPS))
    if demos.must_teach_copying:
        return max(steps, _STEPS_TO_LEARN_TO_COPY)
    return max(steps, _STEPS_TO_LEARN_A_FORM)
