"""Which rows of train are practised, and which are held back from that."""

import heapq
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from guessgym.data.splits import grouped, hold_out, in_bulk
from guessgym.errors import InputError, warn
from guessgym.game import Game
from guessgym.play import openings
from guessgym.task import SPLITS, fingerprints_of
from guessgym.types import Case
from guessgym_train.models.codec import ChatCodec
from guessgym_train.models.policy import check_fits
from guessgym_train.runs.rows import rows_are_told_apart

# Prompts are tried from the longest down, until so many have fitted the model's context.
_TEXTS_CHECKED = 200
_OTHER_PROMPTS_CHECKED = 8


@dataclass(frozen=True)
class TrainRows:
    """Positions in the train split."""

    practice: list[int]
    validation: list[int]
    calibration: list[int]

    @property
    def held_back(self) -> list[int]:
        """Return the positions that are not trained on, though they are in train."""
        return [*self.validation, *self.calibration]


@in_bulk()
def hold_back(
    game: Game, size: int, flag: str, taken: Collection[int], seen: Collection[str]
) -> list[int]:
    """Return the positions of `size` rows of train, which are the same for every `--seed`.

    They are none of those `taken` already, and none that the model has `seen` in an earlier round.
    """
    if not size:
        return []
    has_fingerprints = rows_are_told_apart(game)

    def fingerprints(row: Sequence[int]) -> Sequence[str]:
        example = game.example("train", row[0])
        return fingerprints_of(example) if has_fingerprints else [example.id]

    def label(row: Sequence[int]) -> str:
        return game.example("train", row[0]).answer if game.choices.candidates else ""

    # A row may give several examples, one for each level.
    positions = sorted(set(range(game.size("train"))) - set(taken))
    rows = grouped(positions, lambda position: game.example("train", position).cluster)
    if size >= len(rows):
        raise InputError(f"{flag} {size} leaves none of train's {len(rows)} rows.")
    unseen = [row for row in rows if not any(each in seen for each in fingerprints(row))]

    _, held_back = hold_out(unseen, size, 0, fingerprints, label)
    if len(unseen) < len(rows) and len(held_back) < size:
        warn(
            f"{flag} gets {len(held_back)} rows in place of {size}, since the model has been "
            "trained on the others."
        )
    return [position for row in held_back for position in row]


def too_long(game: Game, codec: ChatCodec, reply_tokens: int, context: int | None) -> set[Case]:
    """Return the cases to skip for the model's context. That is only done in someone else's env.

    A user can shorten their own prompts, so there one that is too long is refused.
    """
    skipped = set()
    for split in SPLITS:
        skipped.update(_too_long_in(split, game, codec, reply_tokens, context))
    if skipped:
        warn(f"{len(skipped)} prompts are too long for the model, and are left out.")
    return skipped


def _too_long_in(
    split: str, game: Game, codec: ChatCodec, reply_tokens: int, context: int | None
) -> list[Case]:
    size = game.size(split)
    has_texts = game.has_examples and not game.shows_photos
    enough = _TEXTS_CHECKED if has_texts else _OTHER_PROMPTS_CHECKED

    def length(position: int) -> int:
        return len(game.example(split, position).text.encode(errors="replace"))

    skipped: list[Case] = []
    longest_first = heapq.nlargest(size if game.origin.foreign else enough, range(size), key=length)
    for tried, position in enumerate(longest_first):
        if tried - len(skipped) == enough:
            break
        [episode] = openings(game, [Case(split, position)])
        name = episode.example.where or episode.example.id
        prompt = codec.prompt(episode.messages, episode.tools)
        try:
            check_fits(name, prompt, reply_tokens, context, "--max_completion_length")
        except InputError:
            if not game.origin.foreign or tried >= size / 2:
                raise
            skipped.append(episode.case)
    return skipped
