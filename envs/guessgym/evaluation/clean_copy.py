"""Write a task's two splits as files, without the train rows that copy one in eval."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from guessgym.batching import batched
from guessgym.data.copies import fingerprint
from guessgym.errors import InputError
from guessgym.evaluation.classical import MAX_TRAIN_EXAMPLES, near_duplicates
from guessgym.evaluation.similar_photos import similar_photos
from guessgym.files import json_line, write_atomically
from guessgym.game import Game
from guessgym.task import Example


class CleanCopy(TypedDict):
    """The two files that were written, and how many rows of train were left out."""

    train: str
    eval: str
    removed: int


def write_clean_copy(game: Game, folder: Path) -> CleanCopy:
    """Write both splits to `folder`. Eval stays whole, so that scores on it remain comparable."""
    if not (game.task and game.rows and game.labels):
        raise InputError("--write-clean needs a task with labels.")
    train_file = folder / "train.jsonl"
    eval_file = folder / "eval.jsonl"
    for file in (train_file, eval_file):
        if file.exists():
            raise InputError(f"{file} exists. Choose another folder.")

    train = game.rows.train
    held_out = game.rows.eval
    if game.shows_photos:
        copies = _copied_photos(train, held_out)
        column = "image_path"
    else:
        copies = _copied_texts(train, held_out)
        column = "text"
    kept = [example for example in train if example.text not in copies]

    _write(train_file, kept, column)
    _write(eval_file, held_out, column)
    return {"train": str(train_file), "eval": str(eval_file), "removed": len(train) - len(kept)}


def _copied_photos(train: Sequence[Example], held_out: Sequence[Example]) -> set[str]:
    """Return the paths in train whose photo eval has too, or nearly has."""
    # The sides are swapped, so that every copy in train is found, and not only the nearest.
    return {copy.text for copy, _ in similar_photos(held_out, train)}


def _copied_texts(train: Sequence[Example], held_out: Sequence[Example]) -> set[str]:
    """Return the texts of train that eval has too, or nearly has."""
    in_eval = {fingerprint(example.text) for example in held_out}
    copies = {example.text for example in train if fingerprint(example.text) in in_eval}
    for originals in batched(held_out, MAX_TRAIN_EXAMPLES):
        copies |= {copy.text for copy, _ in near_duplicates(originals, train)}
    return copies


def _write(file: Path, examples: Sequence[Example], column: str) -> None:
    lines = [
        json_line({column: example.text, "label": example.answer, "level": example.level})
        for example in examples
    ]
    write_atomically(file, "".join(lines))
