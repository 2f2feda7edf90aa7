"""Rank a trained adapter's answers for a text or a photo. For a run on texts, a vision model
describes the photo first."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from czech_beer_brand_name.mentions import mask
from czech_beer_brand_name.photos.vision import describe_photo
from guessgym.clients.api import CallError, run_concurrently
from guessgym.errors import InputError
from guessgym.terminal import note, say
from guessgym_cli import options, writers


def run(argv: Sequence[str]) -> None:
    """Print the likeliest answers and, if the run is calibrated, the first one's confidence."""
    args = _parse(argv)

    # This imports PyTorch, for which `--help` should not wait.
    from guessgym_train.predict.guesser import UNCALIBRATED, Guesser, labelled_card

    card = labelled_card(args.adapter)
    if args.image and not card.takes_photos:
        text = _describe(args, list(card.candidates))
    else:
        text = str(args.image or args.text).strip()
    if not text:
        raise InputError("The text is empty.")

    guesser = Guesser.load(args.adapter, args.device)
    [guess] = guesser.guesses([text])
    if guess.problem:
        raise InputError(guess.problem)
    probabilities = zip(guesser.labels, guess.probabilities.tolist(), strict=True)
    ranking = sorted(probabilities, key=lambda pair: -pair[1])[: args.top]

    if args.json:
        _print_json(text, ranking, guess.confidence)
        return
    for answer, probability in ranking:
        say(f"{probability:6.1%}  {answer}")
    if guess.confidence is None:
        note(f"These are shares among the labels, also for a text that fits none. {UNCALIBRATED}")
    else:
        note(f"Confidence: {guess.confidence:.0%}.")


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = options.new_parser("guess", __doc__)
    parser.add_argument("--adapter", required=True, metavar="RUN_DIR")
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("text", nargs="?")
    subject.add_argument("--image", type=Path, metavar="PHOTO")
    parser.add_argument("--top", type=options.at_least(1), default=5, metavar="N")
    options.add_json(parser)
    writers.add_writer(parser, vision=True)
    return parser.parse_args(argv)


def _print_json(text: str, ranking: Sequence[tuple[str, float]], confidence: float | None) -> None:
    guesses = [{"answer": answer, "probability": probability} for answer, probability in ranking]
    result = {"text": text, "guesses": guesses, "calibrated": confidence is not None}
    if confidence is not None:
        result["confidence"] = confidence
    options.print_json(result)


def _describe(args: argparse.Namespace, labels: list[str]) -> str:
    """Have a vision model describe the photo. As in training, labels in its text are masked."""
    if not args.image.is_file():
        raise InputError(f"{args.image}: no such file.")
    chat, max_tokens = writers.open_writer(args, vision=True)
    descriptions = []

    async def describe(path: Path) -> None:
        descriptions.append(await describe_photo(chat, path, max_tokens))

    try:
        run_concurrently(chat, [args.image], describe)
    except CallError as error:
        raise InputError(f"{args.image}: {error}") from None
    [description] = descriptions
    if not args.keep_brand_names:
        description, _ = mask(description, labels)
    note(f"Description: {description}")
    return description
