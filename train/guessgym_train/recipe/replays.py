"""Episodes as moves between states, and cheap ones that never run the model."""

import hashlib
from collections.abc import Callable, Sequence

from guessgym.episode import play, replying
from guessgym.game import Game
from guessgym.task import Messages
from guessgym.types import Case, Episode
from guessgym_train.recipe.rules import ENDED, Move


def moves_of(episode: Episode) -> tuple[Move, ...]:
    states = [_state(turn.messages) for turn in episode.turns]
    states.append(ENDED if episode.terminated else _state(episode.messages))  # else time ran out
    turns = zip(episode.turns, states, states[1:], strict=False)
    return tuple(
        Move(now, turn.legal, turn.reply.text, turn.reward, then) for turn, now, then in turns
    )


def replay(
    game: Game,
    starts: Sequence[tuple[Case, Sequence[str]]],
    choose: Callable[[int, Sequence[str]], str],
) -> list[tuple[Move, ...]]:
    """Each start is a case and its first moves. The env is reset to its seed, and never copied."""

    def reply(episode: Episode) -> str | None:
        script = starts[episode.row][1][len(episode.turns) :]
        if script and (script[0] in episode.legal or not episode.legal):
            return script[0]
        return choose(_state(episode.messages), episode.legal) if episode.legal else None

    return list(map(moves_of, play(game, [case for case, _ in starts], replying(reply))))


def _state(messages: Messages) -> int:
    """The same in every process, unlike `hash`."""
    shown = repr([message["content"] for message in messages]).encode(errors="replace")
    return int.from_bytes(hashlib.blake2b(shown, digest_size=7).digest()) + 1
