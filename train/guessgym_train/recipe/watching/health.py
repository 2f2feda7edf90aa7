"""Noticing a run that cannot learn, and naming the setting to change."""

from collections import deque
from collections.abc import Sequence
from statistics import fmean

from guessgym.errors import warn
from guessgym.game import Game
from guessgym.rollouts import Rollout

_PATIENCE = 5  # A lack of progress is reported after so many steps.
_SOLVED = 0.95  # At this success, a lack of advantage is no fault.


class HealthCheck:
    """It watches GRPO's batches, and gives each warning once."""

    def __init__(self, game: Game, max_completion_length: int, has_demos: bool = False) -> None:
        self._game = game
        self._max_completion_length = max_completion_length
        self._imitation_flag = "--demo_steps" if has_demos else "--format_warmup_steps"
        self._recent_batches: deque[Sequence[Rollout]] = deque(maxlen=_PATIENCE)
        self._recent_advantages: deque[bool] = deque(maxlen=_PATIENCE)
        self._warned: set[str] = set()

    def observe(self, rollouts: Sequence[Rollout], had_advantage: bool) -> None:
        """Look at one batch. `had_advantage` says whether any group gave a gradient."""
        self._check_limits(rollouts)

        self._recent_batches.append(rollouts)
        self._recent_advantages.append(had_advantage)
        if len(self._recent_batches) < _PATIENCE:
            return
        recent = [rollout for batch in self._recent_batches for rollout in batch]
        if fmean(rollout.metrics[self._game.success_metric] for rollout in recent) >= _SOLVED:
            return

        if not any(self._recent_advantages):
            self._warn_once(
                f"No group has had any advantage for {_PATIENCE} steps, so nothing is learned. "
                f"Raise {self._imitation_flag}, --num_generations or --temperature."
            )
        if self._has_collapsed(recent):
            self._warn_once(
                "The policy has collapsed: it samples at most half as many distinct answers as it "
                "is asked for. Lower --learning_rate, or raise --num_generations or --temperature."
            )

    def _check_limits(self, rollouts: Sequence[Rollout]) -> None:
        if any(rollout.truncated for rollout in rollouts):
            self._warn_once(
                f"Some episodes were ended at --max_turns {self._game.max_turns}, or at the end of "
                "the model's context. The curve train/truncated counts them."
            )
        if fmean(rollout.cut_off for rollout in rollouts) > 0.5:
            self._warn_once(
                "Most replies are cut off before they end. Raise --max_completion_length "
                f"(now {self._max_completion_length}) or {self._imitation_flag}."
            )

    def _has_collapsed(self, rollouts: Sequence[Rollout]) -> bool:
        asked = {rollout.answer for rollout in rollouts}
        sampled = {rollout.guess for rollout in rollouts} - {""}
        too_few = len(asked) // 2
        if not self._game.choices.candidates:
            # Amounts are nearly all different, so only a constant answer is suspect.
            too_few = min(too_few, 1)
        return 0 < len(sampled) <= too_few

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)
