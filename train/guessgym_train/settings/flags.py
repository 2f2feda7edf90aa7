"""A `TrainConfig` from command-line flags and a YAML file."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

import guessgym_presets
import yaml
from trl import TrlParser

from guessgym.data.decoding import read_text
from guessgym.errors import InputError, unknown
from guessgym.registry import parse_task_arguments
from guessgym.terminal import say
from guessgym_train.models.hardware import checked_device
from guessgym_train.settings.config import (
    DEFAULTS,
    DEFAULTS_WITHOUT_LABELS,
    OWN_SETTINGS,
    ConfigFile,
    TrainConfig,
)

_NAMES = [setting.name for setting in fields(TrainConfig)]
_JSON_SETTINGS = ("env_args", "eval_env_args")
_PRESETS = Path(guessgym_presets.__file__).parent
_ALSO_IN_OUR_HELP = ("output_dir", "resume_from_checkpoint", "seed", "config", "device", "help_trl")


class _Parser(TrlParser):
    def error(self, message: str) -> NoReturn:
        """Raise the message alone. argparse would print two hundred flags first."""
        raise InputError(message)


def new_parser() -> argparse.ArgumentParser:
    """Return a parser with a flag for each setting. Its result has only those given."""
    parser: argparse.ArgumentParser = _Parser(
        TrainConfig, prog="guessgym train", allow_abbrev=False
    )
    parser.add_argument("--config", help="A YAML file of these settings, or a preset's name.")
    parser.add_argument("--device", choices=["cpu", "cuda", "mps"], help="By default the best.")
    parser.add_argument("--help-trl", action="store_true", help="Show the other flags: TRL's.")
    for action in parser._actions:
        action.default = argparse.SUPPRESS
        if action.dest == "resume_from_checkpoint":
            action.nargs = "?"
            action.const = "true"
            action.help = "A run's folder or a checkpoint; with no value, --output_dir."
    return parser


def parse_flags(argv: Sequence[str]) -> TrainConfig:
    """Return the config that the flags ask for. They win over the file that `--config` names."""
    parser = new_parser()
    if {"-h", "--help", "--help-trl"} & set(argv):
        _print_help(parser, of_trl="--help-trl" in argv)

    namespace, unknown_flags = parser.parse_known_args(argv)
    if unknown_flags:
        flag = unknown_flags[0].partition("=")[0]
        raise unknown("flag", flag, [f"--{name}" for name in [*_NAMES, "env"]])
    flags = vars(namespace)

    if "device" in flags:
        flags["use_cpu"] = checked_device(flags.pop("device")).type == "cpu"
    if "config" not in flags:
        return TrainConfig(**flags)

    name = flags.pop("config")
    file = _config_file(name)
    from_file = _read_yaml(file, parser)
    for setting in _JSON_SETTINGS:  # A flag adds to the file's arguments for the env.
        if setting in flags and setting in from_file:
            arguments = parse_task_arguments(from_file[setting], f"--{setting}")
            arguments |= parse_task_arguments(flags[setting], f"--{setting}")
            flags[setting] = json.dumps(arguments)

    config = TrainConfig(**{**from_file, **flags})
    is_preset = file.resolve().parent == _PRESETS.resolve()
    config.file = ConfigFile(name, is_preset, frozenset(from_file.keys() - flags.keys()))
    return config


def _print_help(parser: argparse.ArgumentParser, of_trl: bool) -> NoReturn:
    """Print our flags or TRL's, each with its defaults."""
    say("usage: guessgym train [--flag value ...]")
    say("Defaults are for a task with labels, and after a slash for any other environment.\n")
    for action in parser._actions:
        name = action.dest
        is_of_trl = name not in OWN_SETTINGS and name not in _ALSO_IN_OUR_HELP
        is_negation = action.option_strings[0].startswith("--no_")
        if is_of_trl != of_trl or is_negation or name == "help":
            continue
        # Each flag also has a spelling with dashes, which is left out.
        spellings = [flag for flag in action.option_strings if "-" not in flag[2:]]
        defaults = [table.get(name) for table in (DEFAULTS, DEFAULTS_WITHOUT_LABELS)]
        shown = " / ".join(str(default) for default in defaults if default is not None)
        say(f"{', '.join(spellings or action.option_strings)} {shown}".rstrip())
        explanation = " ".join((action.help or "").split()).replace("%%", "%")
        say(f"    {explanation}")
    sys.exit(0)


def _config_file(name: str) -> Path:
    """Return the file of that name, or else the preset, also when it is named as in a clone."""
    path = Path(name)
    may_be_a_preset = path.parent in (Path(), Path("configs"))
    is_own_file = path.exists() and not path.is_dir()  # A folder "photos" must not hide the preset.
    if is_own_file or not may_be_a_preset:
        return path
    presets = {preset.stem: preset for preset in _PRESETS.glob("*.yaml")}
    if path.stem not in presets:
        raise InputError(f"{name}: no such file. {unknown('preset', path.stem, presets)}")
    return presets[path.stem]


def _read_yaml(path: Path, parser: argparse.ArgumentParser) -> dict[str, Any]:
    """Return the file's settings, each with the type that its flag has."""
    settings = _load_yaml(path)
    if isinstance(settings.get("env"), str):
        settings["env_id"] = settings.pop("env")
    for name in _JSON_SETTINGS:
        if isinstance(settings.get(name), dict):
            settings[name] = json.dumps(settings[name], default=str)

    for name, value in settings.items():
        if name not in _NAMES:
            raise InputError(f"{path}: {unknown('setting', str(name), _NAMES)}")
        if isinstance(value, str | int | float):  # YAML reads 1e-4 as text, for one.
            try:
                settings[name] = getattr(parser.parse_args([f"--{name}={value}"]), name)
            except InputError as error:
                raise InputError(f"{path}: {error}") from None
    return settings


def _load_yaml(path: Path) -> dict[str, Any]:
    try:
        settings = yaml.safe_load(read_text(path)) or {}
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", error)
        raise InputError(f"{path}{line}: broken YAML ({problem}).") from None
    except RecursionError:
        raise InputError(f"{path}: nested too deeply.") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path}: expected lines of `name: value`.")
    return settings
