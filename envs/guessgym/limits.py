"""The sizes past which input is refused. docs/data.md lists them for users."""

from pathlib import Path

from guessgym.errors import InputError

MAX_FILE_BYTES = 2**30
MAX_PARQUET_ROWS = 20_000_000
MAX_JSON_DEPTH = 100
MAX_ROW_CHARS = 1_000_000
MAX_LABEL_CHARS = 1_000
MAX_IMAGE_PIXELS = 400_000_000
MAX_REPLY_CHARS = 8_000_000

_FILE_LIMIT = f"the limit of {MAX_FILE_BYTES // 2**20:,} MiB"


def checked_file(path: str | Path) -> Path:
    """Return the path of a file that exists and is small enough to read."""
    file = Path(path).expanduser()
    if file.is_dir():
        raise InputError(f"{file}: a folder, not a file.")
    if not file.is_file():
        raise InputError(f"{file}: no such file.")
    if file.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{file}: larger than {_FILE_LIMIT}.")
    return file


def check_unpacked_size(file: Path, size: int) -> None:
    """Refuse a compressed file whose content, of `size` bytes, is too large to read."""
    if size > MAX_FILE_BYTES:
        raise InputError(f"{file}: unpacks to over {_FILE_LIMIT}.")
