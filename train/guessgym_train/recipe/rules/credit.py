"""weight = √(visits · spread) · π(move) w(move) / Σ π w, on each state that the policy has met.

That is the gradient of log Σ π w, where w = exp((Q − max Q) / τ) and spread = max Q − min Q. So the
policy may pick whichever good move it finds easiest. τ is the standard error of max Q, within a
range of the spread. Q comes from `ActionValues`, and most of its counts from cheap episodes, which
replay part of the policy's and go on without it.

This is policy iteration on sampled rewards more than it is GRPO. It assumes that the env lists its
legal replies, that what the policy is shown is the whole state, and that later play will be good.
"""

import math
import random
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from scipy.special import softmax

from guessgym.types import Case
from guessgym_train.engine.base import Sample, Tokens
from guessgym_train.recipe.rules import Group, Move, Start, Step, Trajectory
from guessgym_train.recipe.rules.action_values import ActionValues

RANDOM_MOVES = (
    0.05  # This share of the policy's moves is random, so it meets states off its habits.
)

_LOWEST_TAU = 0.01  # These two are shares of the spread.
_HIGHEST_TAU = 0.05
_NEGLIGIBLE_SHARE = 0.01

# The cheap episodes.
_ROUNDS = 8
_EPISODES_PER_ROUND = 120
_DETOURS = 0.15  # This share of their moves is random, once all moves of a state have been tried.
_PROMISING_DEPARTURES = 0.8  # The others leave the policy's line by a random move.
_OTHER_SEEDS = 0.5  # This share begins from another seed, if the game's states recur.


class _Lesson(NamedTuple):
    """What one state has to teach."""

    row: int  # The first episode that met it.
    prompt: Tokens
    weight: float
    good_moves: dict[Tokens, float]  # Each with its log w.


def samples(groups: Sequence[Group], step: Step) -> list[list[Sample]]:
    """Update the table of action values, and teach the good moves of each state that was met."""
    episodes = [episode for group in groups for episode in group]
    table = ActionValues(step.memory)
    states_recur = all(group[0].moves[0].state in table for group in groups if group[0].moves)

    table.count((episode.case, episode.moves) for episode in episodes)
    _explore(table, [episode for episode in episodes if episode.moves], states_recur, step)
    table.settle()
    lessons = _lessons(table, episodes, step)
    table.forget_oldest()

    # A move's probability matters only where it has a rival.
    rivals = []
    for lesson in lessons:
        if len(lesson.good_moves) > 1:
            rivals += [(lesson.prompt, reply) for reply in lesson.good_moves]
    logprobs = dict(zip(rivals, step.score(rivals), strict=True))

    result: list[list[Sample]] = [[] for _ in episodes]
    for row, prompt, weight, good_moves in lessons:
        scores = [log_w + logprobs.get((prompt, reply), 0) for reply, log_w in good_moves.items()]
        for reply, share in zip(good_moves, softmax(scores).tolist(), strict=True):
            if share >= _NEGLIGIBLE_SHARE:
                result[row].append(Sample(prompt, reply, weight * share))
    return result


def _lessons(table: ActionValues, episodes: Sequence[Trajectory], step: Step) -> list[_Lesson]:
    """Return a lesson for each distinct state in which some moves are better than others."""
    visits = Counter(move.state for episode in episodes for move in episode.moves)
    lessons = []
    for row, episode in enumerate(episodes):
        for (prompt, _), move in zip(episode.turns, episode.moves, strict=False):
            if move.state not in visits:
                continue
            count = visits.pop(move.state)
            spread, good_moves = _good_moves(table, move)
            if good_moves:
                as_tokens = {step.reply(text): log_w for text, log_w in good_moves.items()}
                lessons.append(_Lesson(row, prompt, math.sqrt(count * spread), as_tokens))
    return lessons


def _good_moves(table: ActionValues, turn: Move) -> tuple[float, dict[str, float]]:
    """Return the spread, and log w of the moves that count. None do if all are worth the same."""
    values = table.lower(turn.state, turn.legal)
    spread = max(values.values(), default=0) - min(values.values(), default=0)
    if spread < 1e-9:
        return 0.0, {}

    best = max(values, key=lambda move: values[move])
    tau = table.standard_error(turn.state, best)
    tau = min(max(tau, _LOWEST_TAU * spread), _HIGHEST_TAU * spread)
    good_moves = {}
    for move, value in values.items():
        log_w = (value - values[best]) / tau
        if log_w > math.log(_NEGLIGIBLE_SHARE):
            good_moves[move] = log_w
    return spread, good_moves


def _explore(
    table: ActionValues, episodes: Sequence[Trajectory], states_recur: bool, step: Step
) -> None:
    """Count cheap episodes, each of which leaves one of the policy's at a random turn."""
    if not episodes:
        return
    rng = random.Random(str([episode.case for episode in episodes]))

    def choose(state: int, legal: Sequence[str]) -> str:
        """Take an untried move if there is one, and else mostly the most promising."""
        values = table.upper(state, legal)
        untried = [move for move in legal if move not in values]
        if untried:
            return rng.choice(untried)
        if rng.random() < _DETOURS:
            return rng.choice(legal)
        return max(values, key=lambda move: values[move])

    def depart_from(episode: Trajectory) -> Start:
        departure = rng.randrange(len(episode.moves))
        turn = episode.moves[departure]
        first_moves = [earlier.move for earlier in episode.moves[:departure]]

        others = [move for move in turn.legal if move != turn.move] or turn.legal
        is_promising = rng.random() < _PROMISING_DEPARTURES
        if others and is_promising:
            first_moves.append(choose(turn.state, others))
        elif others:
            first_moves.append(rng.choice(others))

        # Where a game's states come again, other seeds tell of them too, at no cost to the model.
        case: Case = episode.case
        if states_recur and rng.random() < _OTHER_SEEDS:
            case = step.draw(rng)
        return case, first_moves

    for _ in range(_ROUNDS):
        starts = [depart_from(episode) for episode in rng.choices(episodes, k=_EPISODES_PER_ROUND)]
        cases = [case for case, _ in starts]
        table.count(zip(cases, step.replay(starts, choose), strict=True))
