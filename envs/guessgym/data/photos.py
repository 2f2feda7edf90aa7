"""Finding the photos of a folder, and those that a table of labels names."""

import hashlib
import os
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path

from guessgym.data.tables import Row, read_table
from guessgym.errors import InputError, first_few, warn

_SUFFIXES = ".jpg .jpeg .jfif .png .webp .heic .heif .avif .gif .bmp .tif .tiff".split()  # noqa: SIM905


def path_key(path: Path) -> str:
    """Return a key that is equal for two spellings of a path. macOS decomposes accents in names."""
    return unicodedata.normalize("NFC", os.path.realpath(path))


def content_hash(path: Path) -> str:
    """Return the file's SHA-256, or "" if it cannot be read."""
    try:
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError:
        return ""


def name_in(folder: Path, path: Path) -> str:
    """Return the path relative to the folder, spelt the same on every system."""
    relative = Path(os.path.relpath(path, folder))
    return unicodedata.normalize("NFC", relative.as_posix())


def photo_files(folder: Path) -> list[Path]:
    """Return the folder's photos at any depth, in one order on every system."""
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder.")
    files = [path for path in folder.rglob("*") if _is_photo(folder, path)]
    if not files:
        raise InputError(f"{folder}: no images ({', '.join(_SUFFIXES)}).")
    return sorted(files, key=lambda path: name_in(folder, path).split("/"))


def _is_photo(folder: Path, path: Path) -> bool:
    """Tell a photo from other files. Hidden ones, such as the sidecars of macOS, are none."""
    if path.suffix.lower() not in _SUFFIXES or not path.is_file():
        return False
    return not any(part.startswith(".") for part in path.relative_to(folder).parts)


def listed_photos(
    folders: Sequence[Path],
    table: Path,
    label_columns: Sequence[str],
    encoding: str | None = None,
) -> list[tuple[Path, Row]]:
    """Return each photo that `table` names, with its row, and warn of those that it leaves out.

    A name is relative to the table, or to one of the folders.
    """
    on_disk = {path_key(path): path for folder in folders for path in photo_files(folder)}
    listed: dict[str, tuple[Path, Row]] = {}
    for row in read_table(table, ["image_path", label_columns], encoding=encoding):
        name = row.required("image_path").replace("\\", "/")
        label = row.required(*label_columns)
        path = _find_photo(name, [table.parent, *folders], on_disk)
        _, first_row = listed.setdefault(path_key(path), (path, row))
        first_label = first_row.required(*label_columns)
        if first_label != label:
            raise InputError(f"{row.where}: {name} is both {first_label!r} and {label!r}.")

    unlisted = [name_in(folders[0], path) for key, path in on_disk.items() if key not in listed]
    if unlisted:
        warn(f"Left out {len(unlisted)} images not listed in {table}: {first_few(unlisted, 3)}.")
    return list(listed.values())


def _find_photo(name: str, bases: Sequence[Path], on_disk: Mapping[str, Path]) -> Path:
    """Return the first file of that name under `bases`, or else where the first would have it."""
    for base in bases:
        path = on_disk.get(path_key(base / name), base / name)
        if path.is_file():
            return path
    return bases[0] / name
