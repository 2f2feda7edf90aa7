"""GRPO training of a LoRA policy on a guessgym environment."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from guessgym_train.config import TrainConfig
    from guessgym_train.pipeline import train

__all__ = ["TrainConfig", "train"]

_MODULES = {"TrainConfig": "config", "train": "pipeline"}


def __getattr__(name: str) -> Any:
    # Lazy, so that reading a run folder needs no torch.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
