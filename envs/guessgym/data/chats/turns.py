"""Which of the assistant's turns in a written chat are there to be learned."""

from collections.abc import Sequence

from guessgym.calls import calls_of
from guessgym.errors import InputError, first_few, warn
from guessgym.task import Messages


def answering_turns(chat: Messages, start: int, where: str) -> tuple[list[int], list[int]]:
    """Return the places, from `start` on, of the turns to learn and of the invented ones.

    A turn is invented if it goes on from a call whose result the chat lacks. A turn with weight 0
    is only context, and so is a greeting that comes before the user's first message.
    """
    roles = [message["role"] for message in chat]
    first_user = roles.index("user") if "user" in roles else 0
    sound = []
    invented = []
    results_due = 0
    for place, message in enumerate(chat):
        if message["role"] == "tool":
            results_due -= 1
            continue
        is_context = place < start or place <= first_user or message.get("weight") == 0
        if message["role"] == "assistant" and not is_context:
            if results_due:
                invented.append(place)
            else:
                _check_turn(chat, place, where)
                sound.append(place)
        results_due = len(calls_of(message))
    return sound, invented


def warn_of_invented(places: Sequence[str]) -> None:
    """Count the invented turns, each of which is given by its file and line."""
    if places:
        warn(
            f"Left out {len(places)} of the assistant's turns, which follow a call that has no "
            f"result: {first_few(dict.fromkeys(places), 3)}."
        )


def _check_turn(chat: Messages, place: int, where: str) -> None:
    turn = chat[place]
    if not turn["content"].strip() and not calls_of(turn):
        raise InputError(f"{where}: a turn of the assistant has neither text nor a call.")
    if chat[place - 1]["role"] == "assistant":
        raise InputError(f"{where}: the assistant has two turns in a row. Join them.")
