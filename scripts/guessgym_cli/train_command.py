"""Train a LoRA policy with GRPO."""

from collections.abc import Sequence

from guessgym_train import train
from guessgym_train.settings.flags import parse_flags


def run(argv: Sequence[str]) -> None:
    """Run the command."""
    train(parse_flags(argv))
