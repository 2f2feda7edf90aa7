"""A finished episode as plain data, for statistics, reports and files."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from guessgym.batching import batched
from guessgym.calls import shown
from guessgym.data.images import image_urls, thumbnail
from guessgym.game import Game
from guessgym.metrics import GRADED
from guessgym.play import play, random_replies, replying
from guessgym.task import Messages, text_of
from guessgym.types import Case, Episode

_BATCH = 16  # So many episodes are played at once, and each of them holds an env.
_JUDGED_BATCH = 256  # A judge may take as long for a few episodes as for many.
_KEPT_OF_A_MESSAGE = ("role", "tool_calls", "tool_call_id", "name")


@dataclass(frozen=True, slots=True)
class Rollout:
    """Saved evaluations and run folders store these fields."""

    id: str
    cluster: str  # Rollouts of one cluster come from one row, and are not independent.
    level: str
    text: str
    reply: str  # The last one.
    guess: str
    answer: str
    reward: float
    metrics: dict[str, float]
    repeat: int = 0
    transcript: list[dict[str, Any]] = field(default_factory=list)  # If the above is not all.
    cut_off: bool = False
    refused: bool = False
    truncated: bool = False
    thumbnail: str = ""  # The photo as a data URL, if the guess was wrong.
    extra: dict[str, str] = field(default_factory=dict)  # What a reward function logged.

    def value(self, name: str) -> float:
        """Return a metric, or the reward."""
        return self.reward if name == "reward" else self.metrics[name]

    def has(self, name: str) -> bool:
        """Return whether `value` knows `name`."""
        return name == "reward" or name in self.metrics

    @property
    def dialogue(self) -> str:
        """Return the transcript as text, with a line for each message."""
        return "\n".join(f"{message['role']}: {shown(message)}" for message in self.transcript)


def record(game: Game, episode: Episode) -> Rollout:
    """Return the rollout of an episode that has ended."""
    example = episode.example
    turns = episode.turns
    opening = turns[0].messages if turns else episode.messages
    reply = turns[-1].reply.text if turns else ""

    metrics = game.metrics(episode.info, episode.reward, len(turns))
    if turns and turns[0].legal:
        metrics["illegal_reply"] = float(episode.illegal)

    photos = [] if metrics[game.success_metric] else image_urls(opening)
    begins_with_a_chat = game.judge is not None and len(opening) > 1
    needs_transcript = len(turns) > 1 or not game.one_turn or begins_with_a_chat
    return Rollout(
        id=example.id,
        cluster=example.cluster,
        level=episode.level,
        text=episode.case.text or example.text or text_of(opening[-1]["content"]),
        reply=reply,
        guess=str(episode.info.get("guess", reply.strip())),
        answer=str(episode.info.get("answer") or example.answer or ""),
        reward=episode.reward,
        metrics=metrics,
        repeat=episode.case.repeat,
        transcript=transcript(episode) if needs_transcript else [],
        cut_off=any(turn.reply.cut_off for turn in turns),
        refused=any(turn.reply.refused for turn in turns),
        truncated=episode.truncated,
        thumbnail=thumbnail(photos[0]) if photos else "",
        extra=episode.info.get("extra", {}) if game.judge else {},
    )


def success_of(game: Game, episode: Episode) -> float:
    """Return how well the episode went, from 0 to 1."""
    metrics = game.metrics(episode.info, episode.reward, len(episode.turns))
    return metrics[game.success_metric]


def headline_metric(success_metric: str, rollouts: Sequence[Rollout]) -> str:
    """Return the metric that a score leads with: the reward if that is graded, and else success."""
    # An env may say what success is only at its own end, which a truncated episode never reaches.
    whole = [rollout for rollout in rollouts if not rollout.truncated]
    if any(GRADED in rollout.metrics for rollout in whole or rollouts):
        return "reward"
    return success_metric


def as_scored(rollouts: Sequence[Rollout], headline: str) -> list[Rollout]:
    """Return the rollouts with the metrics that a score shows, given its headline.

    Beside a graded reward, success is not defined, so it is left out.
    """
    scored = []
    for rollout in rollouts:
        metrics = dict(rollout.metrics)
        metrics.pop(GRADED, None)
        if headline == "reward":
            metrics.pop("success", None)
        scored.append(replace(rollout, metrics=metrics))
    return scored


def scripted(
    game: Game, cases: Sequence[Case], choose: Callable[[Episode], str | None]
) -> list[Rollout]:
    """Return the rollouts of a policy that needs no model."""
    rollouts = []
    for batch in batched(cases, _JUDGED_BATCH if game.judge else _BATCH):
        for episode in play(game, batch, replying(choose)):
            if episode.ended and not episode.unscored:
                rollouts.append(record(game, episode))
    return rollouts


def seeded_play(game: Game, cases: Sequence[Case]) -> list[Rollout]:
    """Play at random with the same replies each time, so that only the env can differ."""

    def choose(episode: Episode) -> str:
        rng = random.Random(f"{episode.case}/{len(episode.turns)}")
        return rng.choice(random_replies(game, episode, rng) or ["1"])

    return scripted(game, cases, choose)


def transcript(episode: Episode) -> Messages:
    """Return all that was said in the episode, with each message once and as text."""
    said: Messages = [] if episode.turns else list(episode.messages)
    for number, turn in enumerate(episode.turns):
        new = turn.messages if number == 0 else _since_last_reply(turn.messages)
        for message in new:
            repeats_system_message = message["role"] == "system" and message in said[:1]
            if not repeats_system_message:
                said.append(message)
        reply = turn.reply.as_message()
        if not reply.get("tool_calls"):
            reply = reply | {"content": turn.reply.text}  # A transcript keeps the reasoning.
        said.append(reply)

    if isinstance(episode.last_observation, str) and episode.last_observation:
        said.append({"role": "user", "content": episode.last_observation})
    return [_as_text(message) for message in said]


def _since_last_reply(messages: Messages) -> Messages:
    for place in reversed(range(len(messages))):
        if messages[place]["role"] == "assistant":
            return messages[place + 1 :]
    return messages


def _as_text(message: dict[str, Any]) -> dict[str, Any]:
    kept = {name: message[name] for name in _KEPT_OF_A_MESSAGE if name in message}
    return kept | {"content": text_of(message["content"] or "")}
