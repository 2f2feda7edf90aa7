"""Hashes that tell whether a file or a value has changed."""

import hashlib
import json
from pathlib import Path


def file_hash(file: Path) -> str:
    """Return the SHA-256 of the file's bytes."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def digest(value: object) -> str:
    """Return the SHA-256 of the value as JSON, whatever the order of its keys."""
    written = json.dumps(value, sort_keys=True, default=str)
    return hashlib.sha256(written.encode()).hexdigest()
