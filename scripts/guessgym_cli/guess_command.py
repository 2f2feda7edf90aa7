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
    parser = options.new_parser("guess", __doc__)
    parser.add_argument("--adapter", required=True, metavar="RUN_DIR")
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("text", nargs="?")
    subject.add_argument("--image", type=Path, metavar="PHOTO")
    parser.add_argument("--top", type=options.at_least(1), default=5, metavar="N")
    options.add_json(parser)
    writers.add_writer(parser, vision=True)
    args = parser.parse_args(argv)

    from guessgym_train.predict.guesser import UNCALIBRATED, Guesser, labelled_card

    card = labelled_card(args.adapter)
    if args.image and not card.takes_photos:
        text = _describe(args, list(card.candidates))
    elif not (text := str(args.image or args.text).strip()):
        raise InputError("The text is empty.")
    guesser = Guesser.load(args.adapter, args.device)
    [guess] = guesser._stream([text])
    if guess.problem:
        raise InputError(guess.problem)
    probabilities = zip(guesser.labels, guess.probabilities.tolist(), strict=True)
    ranking = sorted(probabilities, key=lambda pair: -pair[1])[: args.top]
    if args.json:
        guesses = [
            {"answer": answer, "probability": probability} for answer, probability in ranking
        ]
        sureness = {"confidence": guess.confidence, "calibrated": bool(card.calibration)}
        options.print_json({"text": text, "guesses": guesses, **sureness})
    else:
        for answer, probability in ranking:
            say(f"{probability:6.1%}  {answer}")
        note(f"Confidence: {guess.confidence:.0%}. {'' if card.calibration else UNCALIBRATED}")


def _describe(args: argparse.Namespace, names: list[str]) -> str:
    if not args.image.is_file():
        raise InputError(f"{args.image}: no such file.")
    chat, max_tokens = writers.open_writer(args, vision=True)
    texts = []

    async def describe(path: Path) -> None:
        texts.append(await describe_photo(chat, path, max_tokens))

    try:
        run_concurrently(chat, [args.image], describe)
    except CallError as error:
        raise InputError(f"{args.image}: {error}") from None
    text = texts[0] if args.keep_brand_names else mask(texts[0], names)[0]  # as in training
    note(f"Description: {text}")
    return text
