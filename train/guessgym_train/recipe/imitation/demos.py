"""The teacher of the demos stage, which shows the user's worked examples."""

import math
import random
from collections.abc import Sequence

from guessgym.demos import Demo
from guessgym.errors import warn
from guessgym.game import Game
from guessgym.play import latest
from guessgym.task import Messages, fingerprints_of
from guessgym_train.engine.base import Pair
from guessgym_train.models.codec import ChatCodec
from guessgym_train.recipe.imitation.copying import FEW_DEMOS, CopiedValues
from guessgym_train.recipe.imitation.trainer import Teacher
from guessgym_train.recipe.practice.schedule import Schedule
from guessgym_train.settings.situation import DemoNeeds

_DEMOS_PER_STEP = 16
_EPOCHS = 3
_MOST_ROWS_SHOWN = 6400  # That is about fifteen minutes on two cores, for short rows.
_STEPS_TO_LEARN_A_FORM = 24
_STEPS_TO_LEARN_TO_COPY = 64

# A few steps must teach a form, and GRPO's learning rate is too low for that.
_RATE_FACTOR = 4
_HIGHEST_RATE = 3e-3


def worked_examples(demos: Sequence[Demo], game: Game, codec: ChatCodec) -> Teacher:
    """Return a teacher that shows the demos. Its schedule is of positions in `demos`."""
    copied = _copied_values(demos, game, codec)

    def teach(schedule: Schedule, rng: random.Random) -> list[Pair]:
        turns = []
        for case in schedule.take(min(len(demos), _DEMOS_PER_STEP)):
            demo = demos[case.position]
            turns += _turns(demo, copied.varied(demo.messages, rng), codec, game.history)
        return turns

    return teach


def needs_of(demos: Sequence[Demo], game: Game, codec: ChatCodec) -> DemoNeeds | None:
    """Return what the settings must allow for, so that the demos can be learned and followed."""
    if not demos:
        return None
    least_steps = _STEPS_TO_LEARN_A_FORM
    if len(demos) <= FEW_DEMOS and _copied_values(demos, game, codec).fields:
        least_steps = _STEPS_TO_LEARN_TO_COPY
    rows_shown = min(_EPOCHS * len(demos), _MOST_ROWS_SHOWN)
    turns_by_demo = [_turns(demo, demo.messages, codec, "all") for demo in demos]
    return DemoNeeds(
        steps=max(math.ceil(rows_shown / _DEMOS_PER_STEP), least_steps),
        most_turns=max(len(turns) for turns in turns_by_demo),
        longest_reply=max(len(reply) for turns in turns_by_demo for _, reply in turns),
        rows_left=len(without_a_demo(range(game.size("train")), demos, game)),
    )


def without_a_demo(positions: Sequence[int], demos: Sequence[Demo], game: Game) -> list[int]:
    """Return those of the positions in train whose rows no demo answers."""
    if not game.has_examples or not demos:
        return list(positions)
    in_demos = {each for demo in demos for each in demo.fingerprints}
    return [
        position
        for position in positions
        if in_demos.isdisjoint(fingerprints_of(game.example("train", position)))
    ]


def warn_of_untaught_reasoning(demos: Sequence[Demo], codec: ChatCodec) -> None:
    """Say how many turns have reasoning for which the model's chat template has no place."""
    turns = [turn for demo in demos for turn in demo.completion if turn.get("reasoning_content")]
    if turns and not codec.reasons:
        warn(f"This model does not reason, so the reasoning of {len(turns)} turns is left out.")


def _copied_values(demos: Sequence[Demo], game: Game, codec: ChatCodec) -> CopiedValues:
    schemas = [game.reply_form.schema if game.reply_form else None, game.tools]
    if not game.tools:
        schemas += [demo.tools for demo in demos]
    return CopiedValues([demo.messages for demo in demos], codec.tokenizer, schemas)


def demo_learning_rate(rate_of_grpo: float) -> float:
    """Return the learning rate of the demos stage."""
    raised = min(_RATE_FACTOR * rate_of_grpo, _HIGHEST_RATE)
    return max(rate_of_grpo, raised)


def _turns(demo: Demo, chat: Messages, codec: ChatCodec, history: str | None) -> list[Pair]:
    """Return the assistant's turns after the demo's prompt. `chat` may be a variant of it."""
    start = len(demo.prompt)
    chat = [*chat[:start], *codec.as_turns(chat[start:])]
    turns = []
    for place in range(start, len(chat)):
        if chat[place]["role"] == "assistant":
            seen = latest(chat[:place]) if history == "last" else chat[:place]
            turns.append(codec.turn([*seen, chat[place]], demo.tools))
    return turns
