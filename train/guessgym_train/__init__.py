"""Fast GRPO: a drop-in for TRL's trainer, and whole runs on any environment."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from guessgym_train.grpo.trainer import GRPOTrainer
    from guessgym_train.predict.agent import Agent
    from guessgym_train.predict.guesser import Guesser
    from guessgym_train.recipe.pipeline import train
    from guessgym_train.settings.config import TrainConfig

__all__ = ["Agent", "GRPOTrainer", "Guesser", "TrainConfig", "train"]

_MODULES = {
    "Agent": "predict.agent",
    "Guesser": "predict.guesser",
    "GRPOTrainer": "grpo.trainer",
    "TrainConfig": "settings.config",
    "train": "recipe.pipeline",
}


def __getattr__(name: str) -> object:
    """Import a public name when it is first used, so that reading a run folder needs no torch."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
