"""Find the photos of a folder, and the brand of each."""

from dataclasses import dataclass
from pathlib import Path

from czech_beer_brand_name.photos.names import brands_from_names
from guessgym.data.photos import content_hash, listed_photos, name_in, photo_files

FROM_FILE_NAME = "file name"


@dataclass(frozen=True)
class Photo:
    """A photo's file and its label."""

    path: Path
    name: str  # relative to the images folder
    content: str  # a hash; empty if the file cannot be read
    brand: str  # empty if nothing tells it
    aliases: tuple[str, ...] = ()
    brand_method: str = FROM_FILE_NAME  # how the brand is known


def find_photos(folder: Path, labels: Path | None, encoding: str | None = None) -> list[Photo]:
    """Return the photos that `labels` lists or, without it, all, with brands from their names."""
    if labels:
        return _photos_in_labels_file(folder, labels, encoding)
    paths = photo_files(folder)
    names = [name_in(folder, path) for path in paths]
    brands = brands_from_names(names)
    return [
        Photo(path, name, content_hash(path), brand)
        for path, name, brand in zip(paths, names, brands, strict=True)
    ]


def _photos_in_labels_file(folder: Path, labels: Path, encoding: str | None) -> list[Photo]:
    return [
        Photo(
            path=path,
            name=name_in(folder, path),
            content=content_hash(path),
            brand=row.required("brand"),
            aliases=tuple(row.items("aliases")),
            brand_method=row.text("label_method") or "labels file",
        )
        for path, row in listed_photos([folder], labels, ["brand"], encoding)
    ]
