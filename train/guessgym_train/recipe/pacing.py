"""The size of a step in a game with legal replies, so that any game takes about as long."""

import random

from guessgym.episode import play, replying
from guessgym.game import Game
from guessgym.types import Case
from guessgym_train.engine.tree.trie import count_nodes
from guessgym_train.models.codec import ChatCodec

_TOKENS = 900  # of a step at the start; play that has settled meets fewer states
_SEEDS, _SEEDS_TRIED = range(2, 17), 6


def seeds_a_step(game: Game, codec: ChatCodec, group: int) -> int:
    """By the distinct tokens that random play would show the model."""
    rng, cases = random.Random(0), [Case("train", n) for n in range(_SEEDS_TRIED)]
    played = play(game, cases * group, replying(lambda e: rng.choice(e.legal) if e.legal else None))
    prompts = {codec.prompt(turn.messages) for episode in played for turn in episode.turns}
    wanted = round(_TOKENS * _SEEDS_TRIED / count_nodes(sorted(prompts)))
    return min(max(wanted, _SEEDS.start), _SEEDS[-1])
