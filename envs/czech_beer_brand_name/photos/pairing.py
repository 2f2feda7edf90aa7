"""Which row of a dataset belongs to which photo."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from czech_beer_brand_name.photos.sources import Photo
from guessgym.data.photos import content_hash, path_key

Record = dict[str, Any]
CONTENT = "image_sha256"


def pair(photos: list[Photo], rows: list[Record], base: Path) -> dict[Path, Record]:
    """By content, and among copies by place. A row that has no hash gains its file's."""
    places = {path_key(photo.path): photo for photo in photos}
    paired: dict[Path, Record] = {}
    moved: dict[str, list[Record]] = defaultdict(list)
    for row in rows:
        if not row.get("image_path"):
            continue
        path = place(row, base)
        if not row.get(CONTENT) and (content := content_hash(path)):
            row[CONTENT] = content
        photo = places.get(path_key(path))
        if photo and photo.content == row.get(CONTENT) and photo.path not in paired:
            paired[photo.path] = row
        elif row.get(CONTENT):
            moved[row[CONTENT]].append(row)
    for photo in photos:
        if photo.path not in paired and moved[photo.content]:
            paired[photo.path] = moved[photo.content].pop(0)
    # A listed photo that cannot be read keeps its row, unless that has followed it elsewhere.
    for row in _unpaired(rows, paired):
        if (photo := places.get(path_key(place(row, base)))) and not photo.content:
            paired.setdefault(photo.path, row)
    return paired


def orphans(
    rows: list[Record], paired: dict[Path, Record], base: Path, folder: Path
) -> list[Record]:
    """Rows whose photo is gone, replaced or no longer listed. Other folders' rows are not."""
    present = {path: row for path, row in paired.items() if path.exists()}
    return [
        row
        for row in _unpaired(rows, present)
        if Path(path_key(place(row, base))).is_relative_to(path_key(folder))
        or content_hash(place(row, base)) != row.get(CONTENT)
    ]


def place(row: Record, base: Path) -> Path:
    return base / str(row["image_path"])


def _unpaired(rows: list[Record], paired: dict[Path, Record]) -> list[Record]:
    taken = set(map(id, paired.values()))
    # A row with no local photo was added by hand.
    local = (row for row in rows if "://" not in str(row.get("image_path") or "://"))
    return [row for row in local if id(row) not in taken]
