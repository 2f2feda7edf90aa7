"""The sources of the stages before GRPO: random valid replies, demos, and the true labels."""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any

from guessgym.demos import Demo
from guessgym.episode import latest, openings, play, random_replies, replying
from guessgym.game import Game
from guessgym.task import Messages
from guessgym.types import Episode
from guessgym_train.engine.base import Pair
from guessgym_train.engine.tree.trie import shared_length
from guessgym_train.grpo.samples import Row, SampleTrainer
from guessgym_train.models.codec import ChatCodec
from guessgym_train.recipe.copying import CopiedValues
from guessgym_train.recipe.rules import Trajectory, imitation
from guessgym_train.recipe.schedule import Schedule

_WARMUP_REPLIES = range(8, 33)  # a step, at least and about at most
_WHOLE_REPLY_EVERY = 4  # rows
_DEMOS_A_STEP, _DEMO_STEPS, _DEMO_EPOCHS = 16, range(24, 201), 2
_COPYING_STEPS = 64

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


class WorkedExamples:
    """A teacher, whose schedule is of places in `demos`."""

    def __init__(self, demos: Sequence[Demo], game: Game, codec: ChatCodec) -> None:
        self._demos, self._codec = demos, codec
        self._seen = latest if game.history == "last" else list
        self._copied = CopiedValues([demo.messages for demo in demos], codec.tokenizer)
        self.turns = [self._turns(demo, demo.messages) for demo in demos]

    def steps(self) -> int:
        """It takes steps to learn a form, and more to learn to copy."""
        least = _COPYING_STEPS if self._copied.fields else _DEMO_STEPS.start
        wanted = math.ceil(_DEMO_EPOCHS * len(self._demos) / _DEMOS_A_STEP)
        return min(max(wanted, least), _DEMO_STEPS[-1]) if self._demos else 0

    def __call__(self, schedule: Schedule, rng: random.Random) -> list[Pair]:
        drawn = [
            self._demos[c.position] for c in schedule.take(min(len(self._demos), _DEMOS_A_STEP))
        ]
        return [
            turn for d in drawn for turn in self._turns(d, self._copied.varied(d.messages, rng))
        ]

    def _turns(self, demo: Demo, chat: Messages) -> list[Pair]:
        own = [n for n in range(len(demo.prompt), len(chat)) if chat[n]["role"] == "assistant"]
        return [self._codec.turn([*self._seen(chat[:n]), chat[n]], demo.tools) for n in own]


def true_labels(game: Game, codec: ChatCodec, rows: int) -> Teacher:
    # How every reply closes is soon learned, so only some rows pay for it.
    endings = sorted(
        codec.reply(r)[::-1] for r in game.choices.answers[: len(game.choices.candidates)]
    )
    closing = max(shared_length(endings[0], endings[-1]) - 1, 0) if len(endings) > 1 else 0

    def teach(schedule: Schedule, rng: random.Random) -> list[Pair]:
        pairs = []
        for episode in openings(game, schedule.take(rows)):
            assert game.labels
            reply = codec.reply(game.labels.gold_reply(episode.example))
            length = len(reply) - closing * bool(episode.row % _WHOLE_REPLY_EVERY)
            pairs.append((codec.prompt(episode.messages), reply[:length]))
        return pairs

    return teach
