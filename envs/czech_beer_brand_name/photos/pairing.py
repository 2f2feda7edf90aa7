"""Work out which row of a dataset belongs to which photo, also after photos were renamed.

`base` is the folder of the dataset's file, to which a row's `image_path` is relative.
"""

from collections import defaultdict
from pathlib import Path

from czech_beer_brand_name.photos.records import Record
from czech_beer_brand_name.photos.sources import Photo
from guessgym.data.photos import content_hash, path_key

HASH_COLUMN = "image_sha256"


def pair(photos: list[Photo], rows: list[Record], base: Path) -> dict[Path, Record]:
    """Return the row of each photo that has one, by the photo's path.

    Photos are known by their content, and copies are told apart by their paths. A row that has no
    hash is given its file's.
    """
    photo_at = {path_key(photo.path): photo for photo in photos}
    paired: dict[Path, Record] = {}
    moved: dict[str, list[Record]] = defaultdict(list)  # by content

    # Most photos are where their row says, and unchanged.
    for row in rows:
        if not row.get("image_path"):
            continue
        path = photo_path(row, base)
        _add_missing_hash(row, path)
        photo = photo_at.get(path_key(path))
        if photo and photo.content == row.get(HASH_COLUMN) and photo.path not in paired:
            paired[photo.path] = row
        elif row.get(HASH_COLUMN):
            moved[row[HASH_COLUMN]].append(row)

    # A photo that was renamed or moved takes a row of the same content.
    for photo in photos:
        if photo.path not in paired and moved[photo.content]:
            paired[photo.path] = moved[photo.content].pop(0)

    # A listed photo that cannot be read keeps its row, unless that has followed it elsewhere.
    for row in _unpaired(rows, paired):
        photo = photo_at.get(path_key(photo_path(row, base)))
        if photo and not photo.content:
            paired.setdefault(photo.path, row)
    return paired


def orphans(
    rows: list[Record], paired: dict[Path, Record], base: Path, folder: Path
) -> list[Record]:
    """Return the rows whose photo is gone, was replaced, or is no longer listed.

    A row whose photo lies unchanged outside `folder` is of another batch, and is no orphan.
    """
    present = {path: row for path, row in paired.items() if path.exists()}
    found = []
    for row in _unpaired(rows, present):
        path = photo_path(row, base)
        in_folder = Path(path_key(path)).is_relative_to(path_key(folder))
        if in_folder or content_hash(path) != row.get(HASH_COLUMN):
            found.append(row)
    return found


def photo_path(row: Record, base: Path) -> Path:
    """Return where the row says that its photo is."""
    return base / str(row["image_path"])


def _add_missing_hash(row: Record, path: Path) -> None:
    if not row.get(HASH_COLUMN):
        content = content_hash(path)
        if content:
            row[HASH_COLUMN] = content


def _unpaired(rows: list[Record], paired: dict[Path, Record]) -> list[Record]:
    """Return the rows that are not paired, except those added by hand with no local photo."""
    taken = set(map(id, paired.values()))
    return [row for row in rows if _has_local_photo(row) and id(row) not in taken]


def _has_local_photo(row: Record) -> bool:
    return bool(row.get("image_path")) and "://" not in str(row["image_path"])
