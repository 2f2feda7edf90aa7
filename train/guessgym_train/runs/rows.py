"""Which rows a model was trained on, so that no score includes one of them or a trivial copy.

A run stores the fingerprints of its own rows and demos together with those of the model that it
began from, and an export takes them along. So they are known through every round.
"""

import warnings
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from guessgym.demos import read_demos
from guessgym.errors import DataWarning, InputError, warn
from guessgym.game import Game
from guessgym.task import Example, fingerprints_of
from guessgym.types import Case
from guessgym_train.runs.folder import RunFolder
from guessgym_train.runs.record import RunRows
from guessgym_train.runs.reopening import reopen

ROWS = "rows.json"  # It lies in a run folder, or in an export.


def fingerprints(examples: Iterable[Example]) -> set[str]:
    """Return all fingerprints of the examples."""
    return {each for example in examples for each in fingerprints_of(example)}


def trained_on(model: str | Path, trust: bool = False) -> frozenset[str]:
    """Return the fingerprints of all that `model` is known to have been trained on here."""
    run = RunFolder.holding(model)
    folder = run or RunFolder(model)
    if folder.has(ROWS):
        return frozenset(folder.read_as(RunRows, ROWS).trained_on)
    if run:
        return _worked_out(run, trust)
    return frozenset()


def rows_are_told_apart(game: Game) -> bool:
    """Return whether the game has rows that fingerprints can tell apart.

    Some tasks show every example the same text, and keep what differs to themselves.
    """
    if game.rows is None:
        return False
    first = None
    for examples in (game.rows.train, game.rows.eval):
        for example in examples:
            first = first or fingerprints_of(example)
            if fingerprints_of(example) != first:
                return True
    return False


def unseen_cases(game: Game, seen: Collection[str], limit: int) -> list[Case]:
    """Return up to `limit` eval cases that share no fingerprint with `seen`; all if negative."""
    if not seen or not rows_are_told_apart(game):
        return game.held_out(limit)
    assert game.rows
    unseen = [
        position
        for position, example in enumerate(game.rows.eval)
        if not any(each in seen for each in fingerprints_of(example))
    ]
    left_out = len(game.rows.eval) - len(unseen)
    if left_out:
        warn(
            f"{left_out} of {len(game.rows.eval)} eval examples are not scored, since the model "
            "is trained on them or on copies of them."
        )
    return game.sample_among("eval", unseen, limit)


def run_rows(
    game: Game,
    practice: Sequence[int],
    held_back: Sequence[int],
    learned_elsewhere: Collection[str],
) -> RunRows:
    """Return what a run stores. `practice` and `held_back` are positions in train."""
    if not rows_are_told_apart(game):
        return RunRows(trained_on=sorted(learned_elsewhere))
    assert game.rows
    train = game.rows.train
    practised = fingerprints(train[position] for position in practice)
    return RunRows(
        trained_on=sorted({*practised, *learned_elsewhere}),
        held_back=sorted(fingerprints(train[position] for position in held_back)),
        held_out=sorted(fingerprints(game.rows.eval)),
    )


def _worked_out(folder: RunFolder, trust: bool) -> frozenset[str]:
    """Find the rows of a run that has no list of them, by reading its data again."""
    record = folder.read_run()
    try:
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            game = reopen(folder, trust=trust)
            demos = []
            if record.settings.demos and Path(record.settings.demos).exists():
                demos = read_demos(record.settings.demos, game, record.settings.encoding)
    except InputError as error:
        warn(f"It is not known which rows {folder.path} was trained on. {error}")
        return frozenset()

    seen = {each for demo in demos for each in demo.fingerprints}
    if game.rows and rows_are_told_apart(game):
        seen |= fingerprints(game.rows.train)
    game.close()
    first_adapter = record.settings.init_adapter
    if first_adapter and Path(first_adapter).resolve() != folder.path.resolve():
        seen |= trained_on(first_adapter, trust)
    return frozenset(seen)
