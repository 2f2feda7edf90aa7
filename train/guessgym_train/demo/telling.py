"""Telling a person how a game is played, and how an episode of it ended."""

import inspect
from collections.abc import Sequence

import gymnasium

from guessgym.game import Game
from guessgym.play import openings
from guessgym.rollouts import Rollout, headline_metric, record
from guessgym.types import Case, Episode


def rules_of(game: Game) -> str:
    """Return how the env's author describes it, from the docstrings of its file and its class."""
    if game.task:
        return _first_paragraph(type(game.task))
    if game.origin.foreign:  # Its docstrings are about a library's adapter.
        return ""
    [episode] = openings(game, [Case("eval", 0)])
    env_class = type(episode.env.unwrapped)
    described: list[object] = [env_class]

    module = inspect.getmodule(env_class)
    if module:
        classes = [found for _, found in inspect.getmembers(module, inspect.isclass)]
        if [found for found in classes if issubclass(found, gymnasium.Env)] == [env_class]:
            described.insert(0, module)  # The file is about this game alone.
    return " ".join(_first_paragraph(each) for each in described).strip()


def can_be_drawn(rollouts: Sequence[Rollout]) -> bool:
    """Return whether these episodes are of a game that pays 1 for a win and -1 for a loss."""
    rewards = {rollout.reward for rollout in rollouts}
    return -1 in rewards and rewards <= {-1, 0, 1}


def outcome_of(game: Game, episode: Episode, player: str, has_draws: bool) -> str:
    """Say how an episode ended. `player` is "You" or "The model"."""
    rollout = record(game, episode)
    is_graded = headline_metric(game.success_metric, [rollout]) == "reward"
    if episode.illegal:
        ending = f"{player} made a move that is not allowed."
    elif not is_graded and rollout.metrics[game.success_metric] >= 1:
        ending = f"{player} won." if has_draws else f"{player} solved it."
    elif not episode.terminated:
        ending = f"{player} ran out of turns."
    elif is_graded:
        ending = "The game is over."
    elif not has_draws:
        ending = f"{player} did not solve it."
    elif rollout.reward < 0:
        ending = f"{player} lost."
    else:
        ending = "It is a draw."

    answer = f" The answer is {rollout.answer}." if rollout.answer else ""
    return f"{ending} The reward is {round(rollout.reward, 2):zg}.{answer}"


def _first_paragraph(described: object) -> str:
    """Return the start of an object's own docstring, as one line."""
    first, _, _ = inspect.cleandoc(described.__doc__ or "").partition("\n\n")
    return " ".join(first.split())
