"""Episodes as moves between states, and cheap ones that never run the model. This is no rule."""

import hashlib
from collections.abc import Sequence

from guessgym.game import Game
from guessgym.play import play, replying
from guessgym.task import Messages
from guessgym.types import Episode
from guessgym_train.recipe.rules import ENDED, ChooseMove, Move, Start


def moves_of(episode: Episode) -> tuple[Move, ...]:
    """Return a move for each turn of the episode."""
    states = [_state(turn.messages) for turn in episode.turns]
    # If only time ran out, the game could have gone on from its last state.
    states.append(ENDED if episode.terminated else _state(episode.messages))
    return tuple(
        Move(states[number], turn.legal, turn.reply.text, turn.reward, states[number + 1])
        for number, turn in enumerate(episode.turns)
    )


def replay(game: Game, starts: Sequence[Start], choose: ChooseMove) -> list[tuple[Move, ...]]:
    """Play each start's first moves, and go on by `choose`.

    The env is reset to the case's seed and played again, since it may not be possible to copy it.
    """

    def next_move(episode: Episode) -> str | None:
        _, first_moves = starts[episode.row]
        turn = len(episode.turns)
        if turn < len(first_moves):
            is_allowed = first_moves[turn] in episode.legal or not episode.legal
            if is_allowed:
                return first_moves[turn]
        if not episode.legal:
            return None
        return choose(_state(episode.messages), episode.legal)

    episodes = play(game, [case for case, _ in starts], replying(next_move))
    return [moves_of(episode) for episode in episodes]


def _state(messages: Messages) -> int:
    """Return a number for what the policy is shown. Unlike `hash`, all processes agree on it."""
    shown = repr([message["content"] for message in messages]).encode(errors="replace")
    digest = hashlib.blake2b(shown, digest_size=7).digest()
    return int.from_bytes(digest) + 1  # It is never ENDED.
