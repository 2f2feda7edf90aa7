"""Evaluating the policy, and keeping a run's curves."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from accelerate.utils import gather_object

from guessgym.episode import play
from guessgym.errors import warn
from guessgym.evaluation.statistics import curve_point
from guessgym.game import Game
from guessgym.rollouts import Rollout, record
from guessgym.terminal import note
from guessgym.types import Answer, Case, Episode, Player, Reply
from guessgym_train.models.hardware import return_freed_memory
from guessgym_train.models.policy import Policy
from guessgym_train.recipe.processes import together
from guessgym_train.runs.dashboards.wandb_log import WandbLog
from guessgym_train.runs.folder import STAGES, RunFolder, saving

_AT_ONCE = 60  # episodes; evaluating more would set the peak of memory


@dataclass(frozen=True)
class RecorderSettings:
    max_eval_examples: int
    max_completion_length: int
    keep_best: bool
    process_index: int
    world_size: int


class Recorder:
    """Every process calls it alike; only the main one writes and logs."""

    def __init__(
        self,
        policy: Policy,
        game: Game,
        validation: Sequence[int],
        settings: RecorderSettings,
        folder: RunFolder,
        started: float,
    ) -> None:
        self.game, self.folder, self._settings = game, folder, settings
        self.is_main = settings.process_index == 0
        self.wandb = WandbLog(game)
        self.held_out = game.held_out(settings.max_eval_examples)
        self._validation = [Case("train", position) for position in validation]
        self._policy, self._started = policy, started
        self._greedy = partial(policy.player, settings.max_completion_length)
        self.trainer_state: Any = None
        self.history: list[dict[str, float]] = []
        self.step_seconds: list[float] = []
        self.best: dict[str, float] | None = None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def progress(self) -> dict[str, Any]:
        return {
            "history": self.history,
            "step_seconds": self.step_seconds,
            "best": self.best,
            "seconds": self.seconds,
        }

    def restore(self, progress: dict[str, Any]) -> None:
        self.history, self.step_seconds = progress["history"], progress["step_seconds"]
        self.best = progress["best"]
        self._started -= progress["seconds"]

    def record(self, step: int, point: dict[str, float]) -> None:
        point = {"step": step, **point}
        if (
            self.history[-1:]
            and self.history[-1].keys() == point.keys()
            and self.history[-1]["step"] == step
        ):
            self.history.pop()  # a finished run is scored again when it is resumed
        self.history.append(point)
        self.wandb.log(point)

    def evaluate(self, step: int, stage: str | None = None) -> None:
        """Score eval and validation greedily. A `stage`'s replies are kept."""
        held_out = self._play(self.held_out, self._greedy())
        validation = self._play(self._validation, self._greedy())
        point: dict[str, float] = {}
        said = []
        for split, rollouts in (("eval", held_out), ("validation", validation)):
            if rollouts:
                point |= curve_point(split, rollouts)
                said.append(f"{split} {point[f'{split}/{self.game.success_metric}']:.3f}")
        if not self.is_main:
            return
        if stage:
            self.folder.write_stage(stage, held_out)
        if point:
            self.record(step, point)
            self.wandb.log_evaluation(
                step, "eval" if held_out else "validation", held_out or validation
            )
            when = STAGES[stage] if stage else f"step {step}"
            note(f"{self.game.success_metric}, {when}: {', '.join(said)}")
        if self._settings.keep_best and validation:
            score = point[f"validation/{self.game.success_metric}"]
            if self.best is None or score > self.best["validation"]:
                self.best = {"step": step, "validation": score}
                with saving(best := self.folder.path / "best"):
                    self._policy.model.save_pretrained(best, selected_adapters=["default"])

    def fixed_openings(self) -> dict[str, list[Rollout]]:
        """The same model, with its first replies made for it and its answer begun for it."""
        answering = self._greedy(opening=self.game.choices.answer_opening)
        return {
            f"model, {name}": self._play(self.held_out, partial(_opened, replies, answering))
            for name, replies in self.game.choices.fixed_openings.items()
        }

    def _play(self, cases: Sequence[Case], player: Player) -> list[Rollout]:
        # Equal shares, since processes with sharded weights must generate in step.
        processes = self._settings.world_size
        padded = [*cases, *list(cases[:1]) * (-len(cases) % processes)]
        share = padded[self._settings.process_index :: processes]
        batches = [share[n : n + _AT_ONCE] for n in range(0, len(share), _AT_ONCE)]

        def own_share() -> list[tuple[Case, Rollout]]:
            played = []
            for batch in batches:
                self._policy.engine.reset()
                return_freed_memory()
                played += [
                    (e.case, record(self.game, e))
                    for e in play(self.game, batch, player, trainer_state=self.trainer_state)
                    if not e.unscored
                ]
            return played

        self._policy.model.eval()
        rollouts = dict(gather_object(together(own_share)))
        self._policy.model.train()
        self._policy.engine.reset()
        return_freed_memory()
        if unscored := len(cases) - len(rollouts):
            warn(f"{unscored} of {len(cases)} held-out episodes got no reward, and are left out.")
        return [rollouts[case] for case in cases if case in rollouts]


def _opened(
    replies: Sequence[str], then: Player, episodes: Sequence[Episode], answer: Answer
) -> None:
    if (turn := len(episodes[0].turns)) >= len(replies):
        return then(episodes, answer)
    for episode in episodes:
        answer(episode, Reply(replies[turn]))
