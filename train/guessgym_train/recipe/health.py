"""Noticing a run that cannot learn, and naming the setting to change."""

from collections import deque
from collections.abc import Sequence

from guessgym.errors import warn
from guessgym.game import Game
from guessgym.rollouts import Rollout

_PATIENCE = 5  # steps
_SOLVED = 0.95


class HealthCheck:
    def __init__(self, game: Game, max_completion_length: int, has_demos: bool = False) -> None:
        self._more_imitation = "--demo_steps" if has_demos else "--format_warmup_steps"
        self._game, self._max_completion_length = game, max_completion_length
        self._recent: deque[tuple[Sequence[Rollout], bool]] = deque(maxlen=_PATIENCE)
        self._warned: set[str] = set()

    def observe(self, rollouts: Sequence[Rollout], had_advantage: bool) -> None:
        if any(rollout.truncated for rollout in rollouts):
            self._warn_once(
                f"Some episodes were ended at --max_turns {self._game.max_turns}, or at the end of "
                "the model's context. The curve train/truncated counts them."
            )
        if sum(rollout.cut_off for rollout in rollouts) > len(rollouts) / 2:
            self._warn_once(
                "Most replies are cut off before they end. Raise --max_completion_length "
                f"(now {self._max_completion_length}) or {self._more_imitation}."
            )
        self._recent.append((rollouts, had_advantage))
        recent = [rollout for batch, _ in self._recent for rollout in batch]
        success = sum(r.metrics[self._game.success_metric] for r in recent) / len(recent)
        if len(self._recent) < _PATIENCE or success >= _SOLVED:
            return
        if not any(advantage for _, advantage in self._recent):
            self._warn_once(
                f"No group has had any advantage for {_PATIENCE} steps, so nothing is learned. "
                f"Raise {self._more_imitation}, --num_generations or --temperature."
            )
        asked, sampled = {r.answer for r in recent}, {r.guess for r in recent} - {""}
        # Amounts are nearly all different, so without candidates only a constant answer is suspect.
        too_few = len(asked) // 2 if self._game.choices.candidates else min(len(asked) // 2, 1)
        if 0 < len(sampled) <= too_few:
            self._warn_once(
                "The policy has collapsed: it samples at most half as many distinct answers as it "
                "is asked for. Lower --learning_rate, or raise --num_generations or --temperature."
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)
