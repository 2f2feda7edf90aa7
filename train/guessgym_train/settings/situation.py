"""The facts from which a run's settings are chosen."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import PretrainedConfig

from guessgym.errors import InputError
from guessgym.game import Game
from guessgym.play import openings
from guessgym.types import Case
from guessgym_train.engine.base import Tokens
from guessgym_train.models import loading
from guessgym_train.models.codec import ChatCodec
from guessgym_train.models.policy import likely_replies
from guessgym_train.settings.config import DEFAULTS
from guessgym_train.settings.request import Request

# It has been trained to call tools, and a job is often about calls or JSON.
MODEL_FOR_JOBS = "ibm-granite/granite-4.0-350m"


@dataclass(frozen=True)
class BaseModel:
    """The model under the adapter, named so that it is found from any folder and at any time."""

    name: str
    revision: str | None
    trust_remote_code: bool

    @classmethod
    def of(cls, request: Request, game: Game) -> "BaseModel":
        """Return the model that was asked for, or else the first adapter's or the game's."""
        name = request.for_game("model_name_or_path", game)
        revision = request["model_revision"]
        if game.judge and "model_name_or_path" not in request:
            name = MODEL_FOR_JOBS
        is_named = "model_name_or_path" in request.chosen and name != DEFAULTS["model_name_or_path"]
        if request["init_adapter"] and not (is_named and request.earlier):
            base_of_adapter = loading.adapter_base(request["init_adapter"])
            if not is_named:
                name, revision = base_of_adapter

        if Path(name, "adapter_config.json").exists():
            raise InputError(f"{name} is an adapter. Pass it as --init_adapter.")
        if Path(name).is_dir():
            name = str(Path(name).resolve())
        return cls(name, loading.resolved_revision(name, revision), request["trust_remote_code"])

    @property
    def hub_options(self) -> dict[str, Any]:
        """Return the options with which transformers finds it."""
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}


@dataclass(frozen=True)
class DemoNeeds:
    """What a run's demos call for."""

    count: int
    must_teach_copying: bool  # They are few, and take values word for word from their prompts.
    tokens_per_step: int
    most_turns: int
    longest_reply: int  # In tokens.
    rows_left: int  # So many rows of train have no demo.


@dataclass(frozen=True)
class Situation:
    """All that a source of settings may look at."""

    request: Request
    game: Game
    base: BaseModel
    model_config: PretrainedConfig
    codec: ChatCodec
    demos: DemoNeeds | None

    @cached_property
    def lists_legal_replies(self) -> bool:
        """Return whether the env says which replies it allows."""
        [first] = openings(self.game, [Case("train", 0)])
        return bool(first.legal)

    @cached_property
    def likely_replies(self) -> list[Tokens]:
        """Return the game's closed set of replies, or else a sample of its well-formed ones."""
        return likely_replies(self.game, self.codec)
