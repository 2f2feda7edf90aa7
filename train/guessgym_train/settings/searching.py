"""The settings of a job in which most rows have no demo, so that GRPO must find their replies."""

import math

from guessgym.jobs.game import JobGame
from guessgym.rewards.reward import AnswerReward
from guessgym_train.settings.draft import Draft
from guessgym_train.settings.situation import Situation

_TRIES_OF_A_ROW = 4
_MOST_STEPS = 160  # That is about twenty minutes on two cores, for short replies.

# After its demos a policy is so sure of itself that a group would hold one reply, right or wrong.
# The temperature spreads it out, and `min_p` keeps nonsense away.
_WIDE_SEARCH = {
    "objective": "rehearsal",
    "generation_kwargs": {"temperature": 2.0, "min_p": 0.04},
    "num_generations": 16,
    "prompts_per_step": 12,
}
# Whoever gives one of these has their own idea of how to sample, or of how to weigh replies.
_OWN_METHOD = (
    "objective",
    "negative_advantages",
    "scale_rewards",
    "generation_kwargs",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "use_vllm",
)


def rows_without_demos(draft: Draft, situation: Situation) -> None:
    """Each such row is tried a few times, and widely if an answer tells which replies are right."""
    game = situation.game
    request = situation.request
    if not isinstance(game, JobGame) or not situation.demos or request.earlier:
        return
    rows = situation.demos.rows_left
    if rows <= game.size("train") / 2:
        return
    because = f"{rows} rows have no demo"

    has_own_method = any(name in request for name in _OWN_METHOD)
    if _compares_with_answers(game) and not has_own_method:
        draft.fill(_WIDE_SEARCH, because)

    steps = min(math.ceil(_TRIES_OF_A_ROW * rows / draft["prompts_per_step"]), _MOST_STEPS)
    if steps > draft["max_steps"]:
        draft.fill({"max_steps": steps}, because)


def _compares_with_answers(game: JobGame) -> bool:
    """Tell whether a success is surely worth imitating. A user's own reward may be graded."""
    parts = game.rewards.parts if game.rewards else []
    return all(isinstance(part, AnswerReward) for part in parts)
