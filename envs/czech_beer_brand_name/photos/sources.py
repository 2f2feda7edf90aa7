"""Finding the photos of a folder and the brand of each."""

from dataclasses import dataclass
from pathlib import Path

from czech_beer_brand_name.photos.names import brands_from_names
from guessgym.data.photos import content_hash, listed_photos, name_in, photo_files

FROM_FILE_NAME = "file name"


@dataclass(frozen=True)
class Photo:
    path: Path
    name: str  # relative to the images folder
    content: str  # a hash; empty if the file cannot be read
    brand: str  # empty if nothing tells it
    aliases: tuple[str, ...] = ()
    brand_method: str = FROM_FILE_NAME


def find_photos(folder: Path, labels: Path | None) -> list[Photo]:
    if labels:
        return [
            Photo(
                path,
                name_in(folder, path),
                content_hash(path),
                row.required("brand"),
                tuple(row.items("aliases")),
                row.text("label_method") or "labels file",
            )
            for path, row in listed_photos([folder], labels, ["brand"])
        ]
    files = photo_files(folder)
    names = [name_in(folder, path) for path in files]
    return list(map(Photo, files, names, map(content_hash, files), brands_from_names(names)))
