"""Where a game came from, which is what a run stores in order to open it again."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from guessgym.hashes import file_hash

Arguments = Mapping[str, Any]

_NAMES_A_PATH = re.compile("path|dir|file|folder|root")


@dataclass(frozen=True)
class Origin:
    """The name and the arguments with which a game was opened, and the files that it reads."""

    name: str = ""
    arguments: Arguments = field(default_factory=dict)
    default_arguments: Arguments = field(default_factory=dict)  # As far as they are known.
    eval_arguments: Arguments = field(default_factory=dict)  # They win over `arguments` in eval.
    source: Path | None = None  # The file of code that defines the env.
    files: Sequence[Path] = ()  # A run should notice if one of these changes, too.
    foreign: bool = False  # It is someone else's, so the user cannot shorten its prompts.
    wrapped: bool = False  # It is a task inside the user's own Gymnasium wrappers.

    @property
    def all_arguments(self) -> dict[str, Any]:
        """Return the arguments together with the defaults."""
        return {**self.default_arguments, **self.arguments}

    def source_hash(self) -> str | None:
        """Return the hash of the file that defines the env, if there is one."""
        if self.source is None:
            return None
        return file_hash(self.source)


def file_arguments(arguments: Arguments) -> dict[str, str]:
    """Return the arguments that name a file or a folder, each as an absolute path."""
    paths = {}
    for name, value in arguments.items():
        if not isinstance(value, str):
            continue
        path = os.path.expanduser(value)
        # A plain word, such as a level's name, may by chance also be the name of a folder.
        meant_as_path = _NAMES_A_PATH.search(name) or Path(path).suffix
        if meant_as_path and os.path.exists(path):
            paths[name] = os.path.abspath(path)
    return paths
