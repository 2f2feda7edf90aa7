"""Finding what a user names as `file.py:name` or `module:name`."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from guessgym.errors import InputError, unknown
from guessgym.exits import exit_as_error
from guessgym.hashes import digest


def located(name: str) -> str:
    """Return `file.py:name` with an absolute path, so that it holds from any folder."""
    place, _, attribute = name.rpartition(":")
    if not place.endswith(".py"):
        return name
    return f"{Path(place).expanduser().resolve()}:{attribute}"


def attribute_of(module: ModuleType, name: str, place: str) -> Callable[..., Any]:
    """Return a module's class or function. `place` is what the user called the module."""
    attribute = getattr(module, name, None)
    if callable(attribute):
        return attribute
    public = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
    raise unknown(f"class or function of {place}", name, public)


def import_module(name: str) -> ModuleType:
    """Import a module that is installed, or lies in the working folder."""
    if "" not in sys.path:
        sys.path.append("")  # as `python` would, though a console script does not
    try:
        with exit_as_error(f"On import, the module {name}"):
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        is_itself_missing = f"{name}.".startswith(f"{error.name}.")
        if not is_itself_missing:
            raise
        raise InputError(f"No module {name!r}. For a file, write path/to/file.py:Name.") from None


def import_file(path: Path) -> ModuleType:
    """Run a Python file as a new module."""
    if not path.is_file():
        raise InputError(f"{path}: no such file.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # it may import its neighbours
    name = f"env_{digest(str(path))[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None:
        raise InputError(f"{path}: not a Python file.")
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    # Cached bytecode would miss an edit that was made within the same second.
    code = compile(path.read_bytes(), path, "exec")
    with exit_as_error(f"On import, {path}"):
        exec(code, vars(module))
    return module
