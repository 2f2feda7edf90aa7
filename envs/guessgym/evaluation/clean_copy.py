"""A task's two splits as files, without the train rows that nearly copy one in eval."""

from pathlib import Path
from typing import Any

from guessgym.errors import InputError
from guessgym.evaluation.classical import MAX_TRAIN_EXAMPLES, near_duplicates
from guessgym.evaluation.similar_photos import similar_photos
from guessgym.files import json_line, write_atomically
from guessgym.game import Game


def write_clean_copy(game: Game, folder: Path) -> dict[str, Any]:
    """Eval stays whole, so that scores on it remain comparable."""
    if not (task := game.task) or not game.labels:
        raise InputError("--write-clean needs a task with labels.")
    files = {split: folder / f"{split}.jsonl" for split in ("train", "eval")}
    if taken := next((file for file in files.values() if file.exists()), None):
        raise InputError(f"{taken} exists. Choose another folder.")
    train, held_out = task.examples("train"), task.examples("eval")
    find = similar_photos if task.shows_photos else near_duplicates
    copies = {example.text for example in held_out}
    for start in range(0, len(held_out), MAX_TRAIN_EXAMPLES):  # sides swapped, to find every copy
        copies |= {copy.text for copy, _ in find(held_out[start:], train)}
    kept = [example for example in train if example.text not in copies]
    text = "image_path" if task.shows_photos else "text"
    for file, examples in zip(files.values(), (kept, held_out), strict=True):
        rows = ({text: e.text, "label": e.answer, "level": e.level} for e in examples)
        write_atomically(file, "".join(map(json_line, rows)))
    return {
        **{split: str(file) for split, file in files.items()},
        "removed": len(train) - len(kept),
    }
