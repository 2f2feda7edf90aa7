"""The teacher of the demos stage, which shows the user's worked examples."""

import random
from collections.abc import Sequence

from guessgym.calls import calls_of
from guessgym.demos import Demo
from guessgym.errors import InputError, first_few, warn
from guessgym.game import Game
from guessgym.play import latest
from guessgym.replies import split_reasoning
from guessgym.task import Messages, fingerprints_of
from guessgym_train.engine.base import Pair
from guessgym_train.engine.constraints.grammar import GrammarError, fitting_texts
from guessgym_train.engine.tree.trie import count_nodes
from guessgym_train.models.codec import ChatCodec
from guessgym_train.recipe.imitation.copying import CopiedValues
from guessgym_train.recipe.imitation.trainer import Teacher
from guessgym_train.recipe.practice.schedule import Schedule
from guessgym_train.settings.imitation import DEMOS_PER_STEP, FEW_DEMOS
from guessgym_train.settings.situation import DemoNeeds


def worked_examples(demos: Sequence[Demo], game: Game, codec: ChatCodec) -> Teacher:
    """Return a teacher that shows the demos. Its schedule is of positions in `demos`."""
    copied = _copied_values(demos, game, codec)

    def teach(schedule: Schedule, rng: random.Random) -> list[Pair]:
        turns = []
        for case in schedule.take(min(len(demos), DEMOS_PER_STEP)):
            demo = demos[case.position]
            turns += _turns(demo, copied.varied(demo.messages, rng), codec, game.history)
        return turns

    return teach


def needs_of(demos: Sequence[Demo], game: Game, codec: ChatCodec) -> DemoNeeds | None:
    """Return what the settings must allow for, so that the demos can be learned and followed."""
    if not demos:
        return None
    turns_by_demo = [_turns(demo, demo.messages, codec, "all") for demo in demos]
    one_step = random.Random(0).sample(turns_by_demo, min(len(demos), DEMOS_PER_STEP))
    sequences = [prompt + reply for turns in one_step for prompt, reply in turns]
    is_few = len(demos) <= FEW_DEMOS
    return DemoNeeds(
        count=len(demos),
        must_teach_copying=is_few and bool(_copied_values(demos, game, codec).fields),
        tokens_per_step=count_nodes(sorted(sequences)),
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


def within_grammar(demos: Sequence[Demo], game: Game) -> list[Demo]:
    """Return the demos whose replies follow `--grammar`. The policy could not give the others."""
    if not game.reply_form or not game.reply_form.grammar:
        return list(demos)
    replies = {reply for demo in demos for reply in _answers_in(demo)}
    try:
        fitting = fitting_texts(game.reply_form.grammar, replies)
    except GrammarError:  # It may name the model's own tokens. If it is broken, sampling says so.
        return list(demos)

    kept = [demo for demo in demos if _answers_in(demo) <= fitting]
    misfits = [demo.where for demo in demos if not _answers_in(demo) <= fitting]
    if misfits and not kept:
        raise InputError(f"No demo's reply follows --grammar: {first_few(misfits, 3)}.")
    if misfits:
        warn(f"{len(misfits)} demos break --grammar, and are not taught: {first_few(misfits, 3)}.")
    return kept


def _answers_in(demo: Demo) -> set[str]:
    """Return the demo's replies that call no tool, without their reasoning."""
    turns = [turn for turn in demo.completion if turn["role"] == "assistant" and not calls_of(turn)]
    return {split_reasoning(turn["content"])[0].strip() for turn in turns}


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
