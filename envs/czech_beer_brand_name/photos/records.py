"""A row of the dataset, as `describe` and `levels` write it to a JSONL file."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from guessgym.files import json_line, write_atomically

# Besides our own columns, a row keeps any that the user added.
Record = dict[str, Any]


def write_records(path: Path, records: Iterable[Record]) -> None:
    """Replace the file with these rows, all at once."""
    write_atomically(path, "".join(map(json_line, records)))


def relative_image_path(photo: Path, base: Path) -> str:
    """Return the `image_path` of a photo in a dataset whose file is in the folder `base`."""
    return Path(os.path.relpath(photo, base)).as_posix()
