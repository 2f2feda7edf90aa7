"""What the user asked for: flags or arguments, a `--config` file, and a run that is resumed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from guessgym.errors import InputError
from guessgym.game import Game
from guessgym.jobs.game import JOB
from guessgym_train.runs.folder import RunFolder
from guessgym_train.runs.resuming import inherited_settings, run_to_resume
from guessgym_train.settings.config import DEFAULTS, JOB_SETTINGS, TrainConfig

GIVEN = "you gave it"
RESUMED = "the resumed run had it"


class Choice(NamedTuple):
    """A setting's value, and where that came from."""

    value: Any
    source: str  # It completes the sentence "It has this value because…".


@dataclass(frozen=True)
class Request:
    """The values that were asked for. A value of None counts as not given."""

    chosen: Mapping[str, Choice]  # By the user. Nothing overrides these.
    preset: Mapping[str, Choice]  # By one of our presets, which was tuned for the usual case.
    earlier: RunFolder | None  # The run that is resumed.

    @classmethod
    def of(cls, config: TrainConfig) -> "Request":
        """Put the config over the settings of the run that it resumes, if it resumes one."""
        given = {name: value for name, value in config.given.items() if value is not None}
        chosen = {name: Choice(value, GIVEN) for name, value in given.items()}

        preset = {}
        if config.file:
            for name in config.file.settings & given.keys():
                choice = Choice(given[name], f"--config {config.file.name} has it")
                if config.file.is_preset:
                    preset[name] = choice
                    del chosen[name]
                else:
                    chosen[name] = choice

        earlier = run_to_resume(given)
        if earlier:
            for name, value in inherited_settings(earlier, given).items():
                has_secrets_filled_in = name in ("env_args", "eval_env_args")
                if has_secrets_filled_in or (name not in given and name in DEFAULTS):
                    chosen[name] = Choice(value, RESUMED)

        request = cls(chosen, preset, earlier)
        request._check_job()
        return request

    def __contains__(self, name: str) -> bool:
        return name in self.chosen or name in self.preset

    def __getitem__(self, name: str) -> Any:
        """Return the value that was asked for, or else the setting's plain default."""
        if name in self.chosen:
            return self.chosen[name].value
        if name in self.preset:
            return self.preset[name].value
        return DEFAULTS[name]

    def gives_now(self, name: str) -> bool:
        """Return whether the user gave the setting in this command, and not to an earlier run."""
        return name in self.chosen and self.chosen[name].source != RESUMED

    def for_game(self, name: str, game: Game) -> Any:
        """Return the value that was asked for, or else the one that suits the game."""
        if name in self:
            return self[name]
        return game.training.settings.get(name, DEFAULTS[name])

    def _check_job(self) -> None:
        """Refuse a mix of an environment's settings and a job's, before either is opened."""
        if self["dataset"]:
            if "env_id" in self and self["env_id"] != JOB:
                raise InputError("Give --env or --dataset, not both.")
            return
        for name in JOB_SETTINGS:
            if self[name] and not (name == "encoding" and self["demos"]):
                raise InputError(f"--{name} needs --dataset, a table of prompts.")
