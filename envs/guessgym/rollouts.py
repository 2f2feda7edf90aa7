"""A finished episode as plain data, for statistics, reports and files."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from guessgym.calls import shown
from guessgym.data.images import image_urls, thumbnail
from guessgym.episode import Episode, play, random_replies, replying
from guessgym.game import Case, Game
from guessgym.task import text_of

_BATCH, _JUDGED_BATCH = 16, 256  # episodes at once, each of which holds an env


@dataclass(frozen=True, slots=True)
class Rollout:
    """Saved evaluations and run folders store these fields."""

    id: str
    cluster: str
    level: str
    text: str
    reply: str  # the last one
    guess: str
    answer: str
    reward: float
    metrics: dict[str, float]
    repeat: int = 0
    transcript: list[dict[str, Any]] = field(default_factory=list)  # if the above is not all of it
    cut_off: bool = False
    refused: bool = False
    truncated: bool = False
    thumbnail: str = ""  # of the photo, as a data URL, if the guess was wrong
    extra: dict[str, str] = field(default_factory=dict)  # what a reward function logged beside it

    def value(self, name: str) -> float:
        return self.reward if name == "reward" else self.metrics[name]

    def has(self, name: str) -> bool:
        return name == "reward" or name in self.metrics

    @property
    def dialogue(self) -> str:
        return "\n".join(f"{turn['role']}: {shown(turn)}" for turn in self.transcript)


def record(game: Game, episode: Episode) -> Rollout:
    example, info, turns = episode.example, episode.info, episode.turns
    reply = turns[-1].reply.text if turns else ""
    opening = turns[0].messages if turns else episode.messages
    metrics = game.metrics(info, episode.reward, len(turns))
    metrics |= {"illegal_reply": float(episode.illegal)} if turns and turns[0].legal else {}
    photos = [] if metrics[game.success_metric] else image_urls(opening)
    return Rollout(
        example.id,
        example.cluster,
        episode.level,
        episode.case.text or example.text or text_of(opening[-1]["content"]),
        reply,
        str(info.get("guess", reply.strip())),
        str(info.get("answer") or example.answer or ""),
        episode.reward,
        metrics,
        episode.case.repeat,
        transcript(episode)
        if len(turns) > 1 or not game.one_turn or (game.judges_batches and len(opening) > 1)
        else [],
        any(turn.reply.cut_off for turn in turns),
        any(turn.reply.refused for turn in turns),
        episode.truncated,
        thumbnail(photos[0]) if photos else "",
        info.get("extra", {}) if game.judges_batches else {},
    )


def success_of(game: Game, episode: Episode) -> float:
    return game.metrics(episode.info, episode.reward, len(episode.turns))[game.success_metric]


def scripted(
    game: Game, cases: Sequence[Case], choose: Callable[[Episode], str | None]
) -> list[Rollout]:
    """The rollouts of a policy that needs no model."""
    size = _JUDGED_BATCH if game.judges_batches else _BATCH
    batches = (cases[start : start + size] for start in range(0, len(cases), size))
    played = (episode for batch in batches for episode in play(game, batch, replying(choose)))
    return [record(game, episode) for episode in played if episode.ended and not episode.unscored]


def seeded_play(game: Game, cases: Sequence[Case]) -> list[Rollout]:
    """Random play whose replies are the same each time, so that only the env can differ."""

    def choose(episode: Episode) -> str:
        rng = random.Random(f"{episode.case}/{len(episode.turns)}")
        return rng.choice(random_replies(game, episode, rng) or ["1"])

    return scripted(game, cases, choose)


def transcript(episode: Episode) -> list[dict[str, Any]]:
    said = [] if episode.turns else list(episode.messages)
    for number, turn in enumerate(episode.turns):
        roles = [message["role"] for message in turn.messages]
        # Only what follows the latest reply is new.
        new = roles[::-1].index("assistant") if number and "assistant" in roles else len(roles)
        said += [
            m
            for m in turn.messages[len(roles) - new :]
            if not (m in said[:1] and m["role"] == "system")
        ]
        own = turn.reply.as_message()
        said.append(own if own.get("tool_calls") else own | {"content": turn.reply.text})
    if episode.last_observation and isinstance(episode.last_observation, str):
        said.append({"role": "user", "content": episode.last_observation})
    kept = ("role", "tool_calls", "tool_call_id", "name")
    return [
        {n: m[n] for n in kept if n in m} | {"content": text_of(m["content"] or "")} for m in said
    ]
