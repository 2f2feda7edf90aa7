"""Read brands from the names of photos and their folders."""

import re
from collections import Counter
from pathlib import PurePosixPath

from guessgym.data.labels import label_key
from guessgym.errors import first_few
from guessgym.terminal import note

# What numbers the photos of one brand, as in "kozel_01" and "kozel copy (2)".
_COUNTER = re.compile(r"(?:[\s\d()_-]|(?<=[\s_-])copy)+$", re.IGNORECASE)
# Names that tell no brand, the empty one included.
_CAMERA_NAME = re.compile(
    r"|p|front|back|label|cap|(img|dsc[nf]?|pxl|image|photo|foto|screenshot|whatsapp)\b.*",
    re.IGNORECASE,
)
# Folders that sort photos by something other than their brand.
_SORTING_FOLDER = re.compile(
    r"((my|new|old|untitled|beer) )?("
    r"(image|img|photo|picture|pic|bottle|can|cap|label|logo|beer|download|upload|scan|batch|set"
    r"|part|day|folder|sub|subfolder|other|original)s?|new|old|all|misc|raw|data|dataset|unsorted"
    r"|train|training|test|eval|val|valid|validation|dcim|camera|camera roll|phone|fotky|piv[oa]"
    r"|\d{3}[a-z]+|[\W\d]*)",  # 100CANON, and dates
    re.IGNORECASE,
)


def brands_from_names(names: list[str]) -> list[str]:
    """Return the brand of each relative path, or "" for none, and print what was read."""
    brands = [brand_from_name(name) for name in names]
    counts = Counter(brand for brand in brands if brand)
    listed = [f"{brand} ({count})" for brand, count in counts.items()]
    note(f"Brands from file names: {first_few(listed, 40)}")

    overruled = []
    for name, brand in zip(names, brands, strict=True):
        file_brand = _as_brand(PurePosixPath(name).stem)
        if file_brand and label_key(file_brand) != label_key(brand):
            overruled.append(f"{name} is {brand}")
    if overruled:
        note(
            f"The folder gives the brand of {len(overruled)} photos whose names say otherwise: "
            f"{first_few(overruled, 3)}. If that is wrong, use --labels-jsonl."
        )
    return brands


def brand_from_name(name: str) -> str:
    """Return the brand of a relative path, or "". A brand's folder wins over the file's name."""
    path = PurePosixPath(name)
    file_brand = _as_brand(path.stem)
    return _folder_brand(path, file_brand) or file_brand


def _folder_brand(path: PurePosixPath, file_brand: str) -> str:
    """Return the innermost folder that the file's name starts with, or else that may be a brand."""
    innermost_first = [_as_brand(part) for part in reversed(path.parts[:-1])]
    brands = [name for name in innermost_first if not _SORTING_FOLDER.fullmatch(name)]
    for brand in brands:
        if label_key(file_brand).startswith(label_key(brand)):
            return brand
    return brands[0] if brands else ""


def _as_brand(written: str) -> str:
    """Read `pilsner_urquell_01` as Pilsner Urquell, and `IMG_0042` as no brand."""
    words = re.split(r"[\s_-]+", _COUNTER.sub("", written))
    brand = " ".join(word[0].upper() + word[1:].lower() for word in words if word)
    return "" if _CAMERA_NAME.fullmatch(brand) else brand
