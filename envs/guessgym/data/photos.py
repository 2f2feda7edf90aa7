"""Finding the photos of a folder, and those that a table of labels names."""

import hashlib
import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from guessgym.data.tables import Row, read_table
from guessgym.errors import InputError, first_few, warn

_SUFFIXES = ".jpg .jpeg .jfif .png .webp .heic .heif .avif .gif .bmp .tif .tiff".split()  # noqa: SIM905


def path_key(path: Path) -> str:
    """Equal for two spellings of one path; macOS decomposes the accents in file names."""
    return unicodedata.normalize("NFC", os.path.realpath(path))


def content_hash(path: Path) -> str:
    """The file's SHA-256, or "" if it cannot be read."""
    try:
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError:
        return ""


def name_in(folder: Path, path: Path) -> str:
    return unicodedata.normalize("NFC", Path(os.path.relpath(path, folder)).as_posix())


def photo_files(folder: Path) -> list[Path]:
    """At any depth, in one order on every system. Hidden and sidecar files are passed over."""
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder.")
    files = [
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in _SUFFIXES
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    if not files:
        raise InputError(f"{folder}: no images ({', '.join(_SUFFIXES)}).")
    return sorted(files, key=lambda path: name_in(folder, path).split("/"))


def listed_photos(
    folders: Sequence[Path], table: Path, label_columns: Sequence[str]
) -> list[tuple[Path, Row]]:
    """Each photo that `table` names, relative to itself or to one of the folders, and its row."""
    on_disk = {path_key(path): path for folder in folders for path in photo_files(folder)}
    listed: dict[str, tuple[Path, Row]] = {}
    for row in read_table(table, ["image_path", label_columns]):
        written, label = row.required("image_path").replace("\\", "/"), row.required(*label_columns)
        guesses = [base / written for base in (table.parent, *folders)]
        places = [on_disk.get(path_key(guess), guess) for guess in guesses]
        path = next((place for place in places if place.is_file()), places[0])
        _, first = listed.setdefault(path_key(path), (path, row))
        if (other := first.required(*label_columns)) != label:
            raise InputError(f"{row.where}: {written} is both {other!r} and {label!r}.")
    if unlisted := [
        name_in(folders[0], path) for key, path in on_disk.items() if key not in listed
    ]:
        warn(f"Left out {len(unlisted)} images not listed in {table}: {first_few(unlisted, 3)}.")
    return list(listed.values())
