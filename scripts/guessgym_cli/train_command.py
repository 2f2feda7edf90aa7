"""Train a LoRA policy with GRPO."""

from collections.abc import Sequence

from guessgym_train import train
from guessgym_train.flags import parse_flags


def run(argv: Sequence[str]) -> None:
    train(parse_flags(argv))
