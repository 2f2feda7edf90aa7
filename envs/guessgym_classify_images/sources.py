"""The readable photos of a task, each with its label."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from guessgym.data.images import ImageTooLarge, read_photo
from guessgym.data.photos import content_hash, listed_photos, name_in, photo_files
from guessgym.errors import InputError, first_few, warn

_SPLIT_FOLDERS = {"train", "eval", "test", "val", "valid", "validation"}


class Photo(NamedTuple):
    path: Path
    label: str
    content: str  # a hash of the file


def read_photos(folders: Sequence[Path], table: Path | None) -> list[list[Photo]]:
    """Those of each folder. A listed photo that lies in none counts as the first's."""
    if table:
        names = ["label", "brand"]
        listed = [(p, row.required(*names)) for p, row in listed_photos(folders, table, names)]
        other = [
            pair for pair in listed if folders[1:] and pair[0].resolve().is_relative_to(folders[1])
        ]
        labelled = [listed, other or (_by_folder(folders[1]) if folders[1:] else [])]
    else:
        labelled = [_by_folder(folders[0]), _by_folder(folders[1]) if folders[1:] else []]
    in_eval = {path for path, _ in labelled[1]}  # its folder may lie inside the other
    labelled[0] = [pair for pair in labelled[0] if pair[0] not in in_eval]
    broken: list[str] = []
    photos = [[p for pair in pairs if (p := _opened(*pair, broken))] for pairs in labelled]
    if broken:
        warn(f"Skipped {len(broken)} broken files: {first_few(broken, 10)}")
    if not photos[0]:
        raise InputError(f"{folders[0]}: no readable photo to train on.")
    return photos


def _by_folder(folder: Path) -> list[tuple[Path, str]]:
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


def _opened(path: Path, label: str, broken: list[str]) -> Photo | None:
    try:
        read_photo(path, 32)
    except ImageTooLarge:
        raise
    except InputError as error:
        broken.append(str(error))
        return None
    return Photo(path.resolve(), label, content_hash(path))
