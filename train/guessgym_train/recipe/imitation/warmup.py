"""The warm-up's teacher, which shows the form of a reply and nothing of the solution."""

import random

from guessgym.game import Game
from guessgym.play import play, random_replies, replying
from guessgym.types import Episode
from guessgym_train.engine.base import Pair
from guessgym_train.models.codec import ChatCodec
from guessgym_train.recipe.imitation.trainer import Teacher
from guessgym_train.recipe.practice.schedule import Schedule

_MOST_REPLIES_TO_A_PROMPT = 32
_TURNS_OF_A_TASK = 8  # A step has at least so many. A task offers many replies to one prompt.
_TURNS_OF_AN_ENV = 16  # Other envs offer one, so they need more prompts.


def random_play(game: Game, codec: ChatCodec) -> Teacher:
    """Return a teacher that shows every well-formed reply equally, whatever the prompt."""
    least_turns = _TURNS_OF_A_TASK if game.has_examples else _TURNS_OF_AN_ENV

    def teach(schedule: Schedule, rng: random.Random) -> list[Pair]:
        turns: list[Pair] = []

        def show_replies(episode: Episode) -> str | None:
            """Teach several replies to this prompt, and go on with the first of them."""
            offered = random_replies(game, episode, rng)
            replies = rng.sample(offered, min(len(offered), _MOST_REPLIES_TO_A_PROMPT))
            prompt = codec.prompt(episode.messages)
            turns.extend((prompt, codec.reply(reply)) for reply in replies)
            return replies[0] if replies else None

        while len(turns) < least_turns:
            play(game, schedule.take(1), replying(show_replies))
        return turns

    return teach
