"""The readable photos of a task, each with its label."""

from pathlib import Path
from typing import NamedTuple

from guessgym.data.images import ImageTooLarge, read_photo
from guessgym.data.photos import content_hash, listed_photos, name_in, photo_files
from guessgym.errors import InputError, first_few, warn

_LABEL_COLUMNS = ["label", "brand"]
_SPLIT_FOLDERS = {"train", "eval", "test", "val", "valid", "validation"}


class Photo(NamedTuple):
    """A photo that can be opened."""

    path: Path
    label: str
    content: str  # a hash of the file
    position: int  # in its folder or table, counted from 1


def read_photos(
    folder: Path, eval_folder: Path | None, table: Path | None, encoding: str | None
) -> tuple[list[Photo], list[Photo]]:
    """Return the photos of both folders. A listed photo that lies in neither is for training."""
    if table:
        folders = [folder, eval_folder] if eval_folder else [folder]
        rows = listed_photos(folders, table, _LABEL_COLUMNS, encoding)
        labelled = [(path, row.required(*_LABEL_COLUMNS)) for path, row in rows]
    else:
        labelled = _by_folder(folder)
    for_eval = []
    if eval_folder and table:
        for_eval = [pair for pair in labelled if pair[0].resolve().is_relative_to(eval_folder)]
    if eval_folder and not for_eval:
        for_eval = _by_folder(eval_folder)
    eval_paths = {path for path, _ in for_eval}  # its folder may lie inside the other
    for_train = [(path, label) for path, label in labelled if path not in eval_paths]

    train, broken_in_train = _open_all(for_train)
    held_out, broken_in_eval = _open_all(for_eval)
    broken = broken_in_train + broken_in_eval
    if broken:
        warn(f"Skipped {len(broken)} broken files: {first_few(broken, 10)}")
    if not train:
        raise InputError(f"{folder}: no readable photo to train on.")
    return train, held_out


def _by_folder(folder: Path) -> list[tuple[Path, str]]:
    """Return each photo with its label, which is the name of its top folder."""
    places = {path: name_in(folder, path).split("/") for path in photo_files(folder)}
    if all(len(parts) > 2 and parts[0].lower() in _SPLIT_FOLDERS for parts in places.values()):
        raise InputError(
            f"{folder} holds splits, not labels. Give its train folder as images_dir, and the "
            "other as eval_images_dir."
        )
    loose = [parts[0] for parts in places.values() if len(parts) == 1]
    if len(loose) == len(places):
        raise InputError(f"{folder}: put each label's photos in a folder, or give labels_path.")
    if loose:
        warn(f"Left out {len(loose)} photos in no label's folder: {first_few(loose, 3)}.")
    return [(path, parts[0].strip()) for path, parts in places.items() if len(parts) > 1]


def _open_all(labelled: list[tuple[Path, str]]) -> tuple[list[Photo], list[str]]:
    """Return the photos that open, and the error of each that does not."""
    photos = []
    errors = []
    for position, (path, label) in enumerate(labelled, 1):
        try:
            read_photo(path, 32)
        except ImageTooLarge:
            raise
        except InputError as error:
            errors.append(str(error))
        else:
            photos.append(Photo(path.resolve(), label, content_hash(path), position))
    return photos, errors
