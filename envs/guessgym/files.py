"""Reading and writing our own files, so that a crash loses nothing."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from guessgym.errors import InputError

JsonObject = dict[str, Any]

_LONGEST_NAME_KEPT = 50  # in the name of a partial file, since names have a limit


def write_atomically(path: Path, content: str | bytes) -> None:
    """Write a file whole or not at all. Text is written as UTF-8."""
    if isinstance(content, str):
        content = content.encode(errors="backslashreplace")
    with replacing(path) as partial, partial.open("wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a file to write. Once it is whole, it takes the place and permissions of `path`."""
    path = path.resolve()  # so that a symbolic link stays one
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name[:_LONGEST_NAME_KEPT]}.{os.getpid()}.partial")
    try:
        if path.exists():
            partial.touch(0o600)  # the old file may be private
        yield partial
        with suppress(FileNotFoundError):
            _copy_permissions(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _copy_permissions(source: Path, target: Path) -> None:
    status = source.stat()
    with suppress(PermissionError, AttributeError):  # not ours to give, or on Windows
        os.chown(target, status.st_uid, status.st_gid)
    shutil.copymode(source, target)


def cache_folder() -> Path:
    """Return the folder for what can be computed again. It may not exist yet."""
    caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(caches) / "guessgym"


def write_json(path: Path, value: object) -> None:
    """Write an indented JSON file, whole or not at all."""
    write_atomically(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def json_line(record: object) -> str:
    """Return a line of a JSONL file. What JSON cannot hold is written as text."""
    return json.dumps(record, ensure_ascii=False, default=str) + "\n"


def read_versioned(path: Path, supported: int) -> JsonObject:
    """Read one of our own JSON files, and refuse a format that is newer than `supported`."""
    try:
        record: JsonObject = json.loads(path.read_text(encoding="utf-8"))
        version = record["format_version"]
        is_too_new = version > supported
    except FileNotFoundError:
        raise InputError(f"{path}: no such file.") from None
    except (ValueError, KeyError, TypeError, NotADirectoryError) as error:
        raise InputError(f"{path}: damaged, or not written by guessgym ({error}).") from None
    if is_too_new:
        raise InputError(f"{path}: format version {version} needs a newer guessgym.")
    return record


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Hold a lock on `path`, and refuse to go on if another process has it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_name(f".{path.name}.lock"), timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"{path}: another command is writing it.") from None
    try:
        yield
    finally:
        lock.release()


class Journal:
    """An append-only JSONL file, in which a line cut short by a crash does not count."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._is_repaired = False

    def read(self) -> list[JsonObject]:
        """Return all the records. A file that does not exist has none."""
        records = []
        for number, line in enumerate(self._whole_lines().split(b"\n"), 1):
            if not line.strip():
                continue
            record = _parse_object(line)
            if record is None:
                raise InputError(f"{self.path}, line {number}: not a JSON object.")
            records.append(record)
        return records

    def append(self, record: JsonObject) -> None:
        """Add a record at the end of the file."""
        if not self._is_repaired:
            self._repair()
        with self.path.open("ab") as stream:
            stream.write(json_line(record).encode(errors="backslashreplace"))

    def _repair(self) -> None:
        """Remove a line that was cut short, and end the last whole one."""
        whole = self._whole_lines()
        with self.path.open("ab") as stream:
            stream.truncate(len(whole))
            if whole and not whole.endswith(b"\n"):
                stream.write(b"\n")
        self._is_repaired = True

    def _whole_lines(self) -> bytes:
        """Return the file's content, without a last line that was cut short."""
        if not self.path.exists():
            return b""
        data = self.path.read_bytes()
        last_line = data.rpartition(b"\n")[2]
        if last_line.startswith(b"{") and _parse_object(last_line) is None:
            return data.removesuffix(last_line)
        return data


def _parse_object(line: bytes) -> JsonObject | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) else None
