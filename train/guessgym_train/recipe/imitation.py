"""The sources of the stages before GRPO: random valid replies, demos, and the true labels."""

import math
import random
from collections.abc import Callable
from typing import Any

from guessgym.episode import Episode, openings, play, random_replies, replying
from guessgym.game import Game
from guessgym_train.engine.base import Pair
from guessgym_train.engine.tree.trie import shared_length
from guessgym_train.grpo.samples import Row, SampleTrainer
from guessgym_train.models.codec import ChatCodec
from guessgym_train.recipe.rules import Trajectory, imitation
from guessgym_train.recipe.schedule import Schedule

_WARMUP_REPLIES = range(8, 33)  # a step, at least and about at most
_WHOLE_REPLY_EVERY = 4  # rows
_DEMOS_A_STEP, _DEMO_STEPS, _DEMO_EPOCHS = 16, range(24, 201), 2

Teacher = Callable[[Schedule, random.Random], list[Pair]]  # gives the turns of one step


class Lessons:
    """Every process draws the same turns, which are then dealt out among TRL's rows."""

    def __init__(self, teacher: Teacher, schedule: Schedule) -> None:
        self._teacher, self._schedule, self._before_step = teacher, schedule, schedule.state()

    def rows(self, trainer: SampleTrainer) -> list[Row]:
        rng = random.Random(f"{trainer.args.seed}/{trainer.state.global_step}")
        [samples] = imitation.samples([[Trajectory(tuple(self._teacher(self._schedule, rng)))]])
        count, self._before_step = trainer.args.generation_batch_size, self._schedule.state()
        return [Row(samples[row::count]) for row in range(count)]

    def state(self) -> dict[str, Any]:
        return self._before_step

    def restore(self, state: Any, batches: int) -> None:
        self._schedule.restore(state["drawn"], state["spreads"])
        self._before_step = self._schedule.state()


def random_play(game: Game, codec: ChatCodec) -> Teacher:
    """It teaches every well-formed reply equally, whatever the solution."""

    def teach(schedule: Schedule, rng: random.Random) -> list[Pair]:
        pairs: list[Pair] = []

        def choose(episode: Episode) -> str | None:
            offered, prompt = random_replies(game, episode, rng), codec.prompt(episode.messages)
            replies = rng.sample(offered, min(len(offered), _WARMUP_REPLIES[-1]))
            pairs.extend((prompt, codec.reply(reply)) for reply in replies)
            return replies[0] if replies else None

        # A task offers many replies to one prompt, and other envs one, so they need more prompts.
        while len(pairs) < _WARMUP_REPLIES.start * (1 if game.has_examples else 2):
            play(game, schedule.take(1), replying(choose))
        return pairs

    return teach


def demo_steps(demos: int) -> int:
    """A few demos are gone through many times, since it takes steps to learn a form."""
    wanted = math.ceil(_DEMO_EPOCHS * demos / _DEMOS_A_STEP)
    return demos and min(max(wanted, _DEMO_STEPS.start), _DEMO_STEPS[-1])


def worked_examples(demos: list[list[Pair]]) -> Teacher:
    """Its schedule is of places in `demos`."""

    def teach(schedule: Schedule, rng: random.Random) -> list[Pair]:
        drawn = schedule.take(min(len(demos), _DEMOS_A_STEP))
        return [turn for case in drawn for turn in demos[case.position]]

    return teach


def true_labels(game: Game, codec: ChatCodec, rows: int) -> Teacher:
    # How every reply closes is soon learned, so only some rows pay for it.
    endings = sorted(codec.reply(r)[::-1] for r in game.answer_replies[: len(game.candidates)])
    closing = max(shared_length(endings[0], endings[-1]) - 1, 0) if len(endings) > 1 else 0

    def teach(schedule: Schedule, rng: random.Random) -> list[Pair]:
        pairs = []
        for episode in openings(game, schedule.take(rows)):
            reply = codec.reply(game.gold_reply(episode.example))
            length = len(reply) - closing * bool(episode.row % _WHOLE_REPLY_EVERY)
            pairs.append((codec.prompt(episode.messages), reply[:length]))
        return pairs

    return teach
