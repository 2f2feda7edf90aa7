"""The teacher of the supervised stage, which shows each row's true label."""

import random

from guessgym.game import Game
from guessgym.play import openings
from guessgym_train.engine.base import Pair
from guessgym_train.engine.tree.trie import shared_length
from guessgym_train.models.codec import ChatCodec
from guessgym_train.recipe.imitation.trainer import Teacher
from guessgym_train.recipe.practice.schedule import Schedule

# How every reply closes is soon learned, so only one row in so many pays for those tokens.
_WHOLE_REPLY_EVERY = 4


def true_labels(game: Game, codec: ChatCodec, rows_per_step: int) -> Teacher:
    """Return a teacher that shows the gold replies of so many rows in each step."""
    assert game.labels, "The settings allow this stage only with labels."
    gold_reply = game.labels.gold_reply
    closing_tokens = _closing_tokens(game, codec)

    def teach(schedule: Schedule, rng: random.Random) -> list[Pair]:
        turns = []
        for episode in openings(game, schedule.take(rows_per_step)):
            reply = codec.reply(gold_reply(episode.example))
            if episode.row % _WHOLE_REPLY_EVERY != 0:
                reply = reply[: len(reply) - closing_tokens]
            turns.append((codec.prompt(episode.messages), reply))
        return turns

    return teach


def _closing_tokens(game: Game, codec: ChatCodec) -> int:
    """Count the tokens that end every label's reply, except the first, which ends the label."""
    replies = game.choices.answers[: len(game.choices.candidates)]
    if len(replies) < 2:
        return 0
    # What all of them share is what the first and the last share, once they are sorted.
    backwards = sorted(codec.reply(reply)[::-1] for reply in replies)
    return max(shared_length(backwards[0], backwards[-1]) - 1, 0)
