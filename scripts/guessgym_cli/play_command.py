"""Play in the terminal. Type the bare answer or a whole reply; Ctrl-D ends the game."""

import argparse
import random
from collections.abc import Sequence
from contextlib import closing
from functools import partial

from guessgym.errors import InputError
from guessgym.game import Game
from guessgym.play import legal_move, play, replying
from guessgym.replies import listing
from guessgym.rollouts import Rollout, headline_metric, record
from guessgym.task import SPLITS, Messages, text_of
from guessgym.terminal import say
from guessgym.types import Case, Episode, Reply
from guessgym_cli import options


def run(argv: Sequence[str]) -> None:
    """Run `guessgym play`."""
    args = _parse(argv)
    with closing(options.game(args)) as game:
        size = game.size(args.split)
        if size == 0:
            raise InputError(f"The {args.split} split has no examples.")
        positions = random.Random(args.seed).sample(range(size), min(args.num_examples, size))
        played = _play_all(game, [Case(args.split, position) for position in positions])
        say(f"\n{_total(game, played)}")


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = options.new_parser("play", __doc__)
    options.add_env(parser)
    parser.add_argument("-n", "--num-examples", type=options.at_least(1), default=10, metavar="N")
    parser.add_argument("--split", choices=SPLITS, default="train")
    parser.add_argument("--seed", type=int, help="for the same questions each time")
    return parser.parse_args(argv)


def _play_all(game: Game, cases: Sequence[Case]) -> list[Rollout]:
    """Let the person play the cases one by one, until they give up."""
    noun = "Question" if game.has_examples else "Episode"
    played = []
    for number, case in enumerate(cases, start=1):
        person = replying(partial(_ask, game, f"{noun} {number} of {len(cases)}"))
        [episode] = play(game, [case], person)
        if not episode.ended:
            break
        if episode.unscored:
            say("No reward applies to this one.")
            continue
        if isinstance(episode.last_observation, str) and episode.last_observation:
            say(episode.last_observation)
        played.append(record(game, episode))
        say(_verdict(played[-1], headline_metric(game.success_metric, played)))
    return played


def _verdict(rollout: Rollout, headline: str) -> str:
    """Say how an episode went. A graded reward makes it neither right nor wrong."""
    is_graded = headline == "reward"
    sentences = []
    if rollout.truncated:
        sentences.append("Out of turns.")
    if not is_graded and rollout.value(headline) == 1:
        sentences.append("Right.")
    elif rollout.answer:
        sentences.append(f"The answer is {rollout.answer}.")
    elif not is_graded:
        sentences.append("Not solved.")
    sentences.append(f"Reward {rollout.reward:.2f}.")
    return " ".join(sentences)


def _total(game: Game, played: Sequence[Rollout]) -> str:
    """Say how all the episodes went."""
    earned = sum(rollout.reward for rollout in played)
    if headline_metric(game.success_metric, played) == "reward":
        return f"You played {len(played)}, for a mean reward of {earned / len(played):.3f}."
    solved = sum(rollout.value(game.success_metric) for rollout in played)
    return f"You scored {solved:.3g} of {len(played)}, for a reward of {earned:.2f}."


def _ask(game: Game, title: str, episode: Episode) -> str | Reply | None:
    """Show what is new in the episode, and return the person's reply, or None if they give up."""
    if not episode.turns:
        _introduce(title, episode)
    say("\n\n".join(text_of(message["content"]) for message in _unseen(episode)))
    if episode.legal:
        say(listing(episode.legal))
    try:
        typed = input("> ")
        while episode.legal and legal_move(episode, typed) is None:
            typed = input("That is no legal reply. Try again.\n> ")
    except (EOFError, KeyboardInterrupt):
        return None
    return game.typed(typed)


def _introduce(title: str, episode: Episode) -> None:
    """Show the episode's title, its level and its tools."""
    if episode.level != "all":
        title = f"{title} (level: {episode.level})"
    say(f"\n{title}")
    for tool in episode.tools:
        function = tool["function"]
        parameters = ", ".join(function.get("parameters", {}).get("properties", ()))
        say(f"You can call {function['name']}({parameters}): {function.get('description', '')}")


def _unseen(episode: Episode) -> Messages:
    """Return the messages since the person's last reply, or all of them in the first turn."""
    if episode.turns:
        for place in reversed(range(len(episode.messages))):
            if episode.messages[place]["role"] == "assistant":
                return episode.messages[place + 1 :]
    return episode.messages
