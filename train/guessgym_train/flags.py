"""A `TrainConfig` from command-line flags and a YAML file."""

import argparse
import json
import sys
from collections import ChainMap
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
from guessgym_train.config import TrainConfig, defaults
from guessgym_train.models.hardware import checked_device
from guessgym_train.runs.resuming import with_resumed_settings

_JSON_SETTINGS = ("env_args", "eval_env_args")
_PRESETS = Path(guessgym_presets.__file__).parent
_ALWAYS_SHOWN = ("output_dir", "resume_from_checkpoint", "seed", "config", "device", "help_trl")


class _Parser(TrlParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)  # argparse would print two hundred flags first


def new_parser() -> Any:
    parser = _Parser(TrainConfig, prog="guessgym train", allow_abbrev=False)
    parser.add_argument("--config", help="A YAML file of these settings, or a preset's name.")
    parser.add_argument("--device", choices=["cpu", "cuda", "mps"], help="By default the best.")
    parser.add_argument("--help-trl", action="store_true", help="Show the other flags: TRL's.")
    for action in parser._actions:
        action.default = argparse.SUPPRESS
        if action.dest == "resume_from_checkpoint":
            action.nargs, action.const = "?", "true"
            action.help = "A run's folder or a checkpoint; with no value, --output_dir."
    return parser


def parse_flags(argv: Sequence[str]) -> TrainConfig:
    """Flags win over `--config`, which wins over the settings of a run being resumed."""
    parser = new_parser()
    if {"-h", "--help", "--help-trl"} & set(argv):
        _print_help(parser, of_trl="--help-trl" in argv)
    namespace, rest = parser.parse_known_args(argv)
    names = [field.name for field in fields(TrainConfig)]
    if rest:
        raise unknown("flag", rest[0].partition("=")[0], [f"--{name}" for name in [*names, "env"]])
    given = vars(namespace)
    if device := given.pop("device", None):
        given["use_cpu"] = checked_device(device).type == "cpu"
    if "config" in given:
        preset = _read_yaml(file := _preset_file(given.pop("config")), parser, names)
        shipped = file.resolve().parent == _PRESETS.resolve()
        if shipped and (given.get("init_adapter") or given.get("demos")):
            preset.pop("format_warmup_steps", None)  # that one is for a base model
        if shipped and not given.get("demos"):
            preset.pop("demo_steps", None)
        for name in preset.keys() & given.keys() & set(_JSON_SETTINGS):
            layers = (parse_task_arguments(s[name], f"--{name}") for s in (given, preset))
            given[name] = json.dumps(dict(ChainMap(*layers)))
        given = {**preset, **given}
    if "num_train_epochs" in given:
        given.setdefault("max_steps", -1)
    return TrainConfig(**with_resumed_settings(given))


def _print_help(parser: Any, of_trl: bool) -> NoReturn:
    labelled, plain = defaults(True), defaults(False)
    say("usage: guessgym train [--flag value ...]")
    say("Defaults are for a task with labels, and after a slash for any other environment.\n")
    for action in parser._actions:
        name, flags = action.dest, [f for f in action.option_strings if "-" not in f[2:]]
        ours = name in TrainConfig.__annotations__ or name in _ALWAYS_SHOWN
        if ours != of_trl and name != "help" and not action.option_strings[0].startswith("--no_"):
            usual = dict.fromkeys(
                str(t[name]) for t in (labelled, plain) if t.get(name) is not None
            )
            say(f"{', '.join(flags or action.option_strings)} {' / '.join(usual)}".rstrip())
            say(f"    {' '.join(action.help.split()).replace('%%', '%')}")
    sys.exit(0)


def _preset_file(name: str) -> Path:
    """A file, or else one of the presets that are installed, also when given as in a clone."""
    path = Path(name)
    if path.exists() or path.parent not in (Path(), Path("configs")):
        return path
    known = {preset.stem: preset for preset in _PRESETS.glob("*.yaml")}
    if path.stem not in known:
        raise InputError(f"{name}: no such file. {unknown('preset', path.stem, known)}")
    return known[path.stem]


def _read_yaml(path: Path, parser: Any, names: list[str]) -> dict[str, Any]:
    try:
        settings = yaml.safe_load(read_text(path)) or {}
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        raise InputError(
            f"{path}{line}: broken YAML ({getattr(error, 'problem', error)})."
        ) from None
    except RecursionError:
        raise InputError(f"{path}: nested too deeply.") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path}: expected lines of `name: value`.")
    if isinstance(settings.get("env"), str):
        settings["env_id"] = settings.pop("env")
    for name in _JSON_SETTINGS:
        if isinstance(settings.get(name), dict):
            settings[name] = json.dumps(settings[name], default=str)
    for name, value in settings.items():
        if name not in names:
            raise InputError(f"{path}: {unknown('setting', str(name), names)}")
        if isinstance(value, str | int | float):  # typed as the flag is: YAML reads 1e-4 as text
            try:
                settings[name] = getattr(parser.parse_args([f"--{name}={value}"]), name)
            except InputError as error:
                raise InputError(f"{path}: {error}") from None
    return settings
