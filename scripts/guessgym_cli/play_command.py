"""Play in the terminal. Type the bare answer or a whole reply; Ctrl-D ends the game."""

import random
from collections.abc import Sequence
from functools import partial

from guessgym.episode import legal_move, play, replying
from guessgym.errors import InputError
from guessgym.game import Game
from guessgym.replies import listing
from guessgym.rollouts import record
from guessgym.task import SPLITS, text_of
from guessgym.terminal import say
from guessgym.types import Case, Episode, Reply
from guessgym_cli import options


def run(argv: Sequence[str]) -> None:
    parser = options.new_parser("play", __doc__)
    options.add_env(parser)
    parser.add_argument("-n", "--num-examples", type=options.at_least(1), default=10, metavar="N")
    parser.add_argument("--split", choices=SPLITS, default="train")
    parser.add_argument("--seed", type=int, help="for the same questions each time")
    args = parser.parse_args(argv)
    game = options.game(args)
    if not (size := game.size(args.split)):
        raise InputError(f"The {args.split} split has no examples.")
    rounds, played = min(args.num_examples, size), []
    noun = "Question" if game.has_examples else "Episode"
    for number, position in enumerate(random.Random(args.seed).sample(range(size), rounds), 1):
        person = replying(partial(_ask, game, f"{noun} {number} of {rounds}"))
        [episode] = play(game, [Case(args.split, position)], person)
        if not episode.ended:
            break
        if episode.unscored:
            say("No reward applies to this one.")
            continue
        played.append(rollout := record(game, episode))
        if isinstance(episode.last_observation, str) and episode.last_observation:
            say(episode.last_observation)
        verdict = f"The answer is {rollout.answer}" if rollout.answer else "Not solved"
        verdict = "Right" if rollout.metrics[game.success_metric] == 1 else verdict
        say(f"{'Out of turns. ' * rollout.truncated}{verdict}. Reward {rollout.reward:.2f}.")
    solved = sum(rollout.metrics[game.success_metric] for rollout in played)
    earned = sum(rollout.reward for rollout in played)
    say(f"\nYou scored {solved:.3g} of {len(played)}, for a reward of {earned:.2f}.")


def _ask(game: Game, title: str, episode: Episode) -> str | Reply | None:
    own = [n for n, message in enumerate(episode.messages) if message["role"] == "assistant"]
    shown = episode.messages[own[-1] + 1 :] if episode.turns and own else episode.messages
    if not episode.turns:
        say(f"\n{title}" + f" (level: {episode.level})" * (episode.level != "all"))
        for function in (tool["function"] for tool in episode.tools):
            names = ", ".join(function["parameters"].get("properties", ()))
            say(f"You can call {function['name']}({names}): {function['description']}")
    say("\n\n".join(text_of(message["content"]) for message in shown))
    if episode.legal:
        say(listing(episode.legal))
    try:
        typed = input("> ")
        while episode.legal and legal_move(episode, typed) is None:
            typed = input("That is no legal reply. Try again.\n> ")
        return game.typed(typed)
    except (EOFError, KeyboardInterrupt):
        return None
