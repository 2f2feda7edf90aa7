"""A tool that tells a bottle's brand, and a reward for naming it."""

BRANDS = {"goat": "Kozel", "bison": "Zubr"}


def brand(emblem: str) -> str:
    """The brand with an emblem.

    Args:
        emblem: Such as goat.
    """
    return BRANDS[emblem]


def correct(completions, answer, **_):
    finals = [messages[-1]["content"].strip() for messages in completions]
    return [float(final == wanted) for final, wanted in zip(finals, answer, strict=True)]
