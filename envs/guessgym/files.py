"""Writing files so that a crash loses nothing."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from guessgym.errors import InputError


def write_atomically(path: Path, content: str | bytes) -> None:
    with replacing(path) as partial, partial.open("wb") as stream:
        stream.write(
            content if isinstance(content, bytes) else content.encode(errors="backslashreplace")
        )
        stream.flush()
        os.fsync(stream.fileno())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path`, and its permissions, once it is whole."""
    path = path.resolve()  # keep a symbolic link
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name[:50]}.{os.getpid()}.partial")  # names have a limit
    try:
        if path.exists():
            partial.touch(0o600)  # the old file may be private
        yield partial
        with suppress(FileNotFoundError):
            with suppress(PermissionError, AttributeError):  # not ours to give, or Windows
                os.chown(partial, path.stat().st_uid, path.stat().st_gid)
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "guessgym"


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def json_line(record: Any) -> str:
    return json.dumps(record, ensure_ascii=False, default=str) + "\n"


def read_versioned(path: Path, supported: int) -> dict[str, Any]:
    """Read one of our own JSON files, refusing a format newer than this release knows."""
    try:
        record: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
        version = record["format_version"]
    except FileNotFoundError:
        raise InputError(f"{path}: no such file.") from None
    except (ValueError, KeyError, TypeError, NotADirectoryError) as error:
        raise InputError(f"{path}: damaged, or not written by guessgym ({error}).") from None
    if version > supported:
        raise InputError(f"{path}: format version {version} needs a newer guessgym.")
    return record


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Refuse to go on while another process writes `path`."""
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
        self._repaired = False

    def read(self) -> list[dict[str, Any]]:
        records = []
        for number, line in enumerate(self._whole_lines().split(b"\n"), 1):
            if line.strip():
                if (record := _parsed(line)) is None:
                    raise InputError(f"{self.path}, line {number}: not a JSON object.")
                records.append(record)
        return records

    def append(self, record: dict[str, Any]) -> None:
        with self.path.open("ab") as stream:
            if not self._repaired:
                whole = self._whole_lines()
                stream.truncate(len(whole))
                stream.write(b"" if whole[-1:] in (b"", b"\n") else b"\n")
                self._repaired = True
            stream.write(json_line(record).encode("utf-8", "backslashreplace"))

    def _whole_lines(self) -> bytes:
        data = self.path.read_bytes() if self.path.exists() else b""
        last = data.rpartition(b"\n")[2]
        return data[: -len(last)] if last.startswith(b"{") and _parsed(last) is None else data


def _parsed(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) else None
