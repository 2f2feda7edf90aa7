"""Finding what a user names as `file.py:name` or `module:name`."""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

from guessgym.errors import InputError, unknown
from guessgym.game import digest


def located(name: str) -> str:
    """The same name, valid from any folder."""
    place, _, attribute = name.rpartition(":")
    return f"{Path(place).expanduser().resolve()}:{attribute}" if place.endswith(".py") else name


def attribute_of(module: Any, name: str, place: str) -> Any:
    own = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
    if not callable(getattr(module, name, None)):
        raise unknown(f"class or function of {place}", name, own)
    return getattr(module, name)


def import_module(name: str) -> Any:
    if "" not in sys.path:
        sys.path.append("")  # as `python` would, though a console script does not
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise InputError(f"No module {name!r}. For a file, write path/to/file.py:Name.") from None


def import_file(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"{path}: no such file.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # it may import its neighbours
    spec: Any = importlib.util.spec_from_file_location(f"env_{digest(str(path))[:12]}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Not through cached bytecode, which misses an edit within the same second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module
