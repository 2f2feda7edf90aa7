"""The brands that the names of photos and their folders tell."""

import re
from collections import Counter
from pathlib import PurePosixPath

from guessgym.data.labels import label_key
from guessgym.errors import first_few
from guessgym.terminal import note

_COUNTER = re.compile(r"(?:[\s\d()_-]|(?<=[\s_-])copy)+$", re.IGNORECASE)
_CAMERA_NAME = re.compile(
    r"|p|front|back|label|cap|(img|dsc[nf]?|pxl|image|photo|foto|screenshot|whatsapp)\b.*",
    re.IGNORECASE,
)
_SORTING_FOLDER = re.compile(
    r"((my|new|old|untitled|beer) )?("
    r"(image|img|photo|picture|pic|bottle|can|cap|label|logo|beer|download|upload|scan|batch|set"
    r"|part|day|folder|sub|subfolder|other|original)s?|new|old|all|misc|raw|data|dataset|unsorted"
    r"|train|training|test|eval|val|valid|validation|dcim|camera|camera roll|phone|fotky|piv[oa]"
    r"|\d{3}[a-z]+|[\W\d]*)",  # 100CANON, and dates
    re.IGNORECASE,
)


def brands_from_names(names: list[str]) -> list[str]:
    """The brand of each relative path, or "", with a note of what was read."""
    brands, overruled = [], []
    for name in names:
        own, brand = _brand(PurePosixPath(name).stem), brand_from_name(name)
        if own and label_key(own) != label_key(brand):
            overruled.append(f"{name} is {brand}")
        brands.append(brand)
    counts = Counter(filter(None, brands))
    note(f"Brands from file names: {first_few((f'{b} ({n})' for b, n in counts.items()), 40)}")
    if overruled:
        note(
            f"The folder gives the brand of {len(overruled)} photos whose names say otherwise: "
            f"{first_few(overruled, 3)}. If that is wrong, use --labels-jsonl."
        )
    return brands


def brand_from_name(name: str) -> str:
    """A brand's folder wins over the file's own name."""
    path = PurePosixPath(name)
    own = _brand(path.stem)
    return _folder_brand(path, own) or own


def _folder_brand(path: PurePosixPath, own: str) -> str:
    """The innermost folder that the file's name starts with, or else that may be a brand."""
    folders = [_brand(part) for part in reversed(path.parts[:-1])]
    brands = [name for name in folders if not _SORTING_FOLDER.fullmatch(name)]
    agreeing = [brand for brand in brands if label_key(own).startswith(label_key(brand))]
    return next(iter(agreeing + brands), "")


def _brand(written: str) -> str:
    """`pilsner_urquell_01` is Pilsner Urquell, and `IMG_0042` is none."""
    words = re.split(r"[\s_-]+", _COUNTER.sub("", written))
    brand = " ".join(word[0].upper() + word[1:].lower() for word in words if word)
    return "" if _CAMERA_NAME.fullmatch(brand) else brand
