"""The one loop that plays a batch of episodes against a player."""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from guessgym.errors import ENV_FAILED, InputError
from guessgym.game import Case, Env, Game
from guessgym.replies import split_reasoning
from guessgym.task import Example, Messages, continued


class Reply(NamedTuple):
    text: str
    cut_off: bool = False
    refused: bool = False
    sampled: Any = None  # a local model's token ids
    message: dict[str, Any] | None = None  # without its reasoning, and with its tool calls

    def as_message(self) -> dict[str, Any]:
        return self.message or {"role": "assistant", "content": self.text}


class Turn(NamedTuple):
    messages: Messages  # all that the player saw
    reply: Reply
    reward: float
    legal: tuple[str, ...] = ()


@dataclass(eq=False, slots=True)
class Episode:
    row: int  # its place in the batch
    case: Case
    example: Example
    env: Env
    messages: Messages = field(default_factory=list)  # what the player sees next
    env_chat: Messages | None = None  # the latest that the env gave
    tools: Sequence[dict[str, Any]] = ()  # the schemas of those that it may call
    legal: tuple[str, ...] = ()  # the replies that it may give now, if the env lists them
    turns: list[Turn] = field(default_factory=list)
    info: dict[str, Any] = field(default_factory=dict)  # of the latest step
    level: str = "all"
    last_observation: Any = ""
    ended: bool = False
    terminated: bool = False  # by the game's own rules, and not for time
    illegal: bool = False  # ended by a reply that was not listed
    truncated: bool = False  # ended by us, at the limit on turns or of the model's context
    unscored: bool = False  # no reward applies to it, so it is left out

    @property
    def reward(self) -> float:
        return math.fsum([turn.reward for turn in self.turns])


# A player answers the waiting episodes in any order. None says that it can take no more of one,
# LATER that it is to be asked again, and an episode that it leaves unanswered is given up.
LATER = Reply("")
Answer = Callable[[Episode, Reply | None], None]
Player = Callable[[Sequence[Episode], Answer], None]


def play(
    game: Game,
    cases: Sequence[Case],
    player: Player,
    on_end: Callable[[Episode], None] = lambda episode: None,
) -> list[Episode]:
    """An episode for each case, all advancing a turn at a time."""
    with game.envs(cases) as envs:
        episodes = [_begin(game, row, *pair) for row, pair in enumerate(zip(cases, envs))]  # noqa: B905
        waiting, stepping = list(episodes), list[tuple[Episode, Reply, Future[Any]]]()

        def answer(episode: Episode, reply: Reply | None) -> None:
            if reply is LATER:
                return waiting.append(episode)
            if reply is not None and (move := _as_listed(episode, reply)):
                with _naming(episode):
                    result = game.step(episode.env, move)
                if isinstance(result, Future):
                    return stepping.append((episode, move, result))
                _take(episode, move, lambda: result)
            go_on(episode, reply is None)

        def go_on(episode: Episode, given_up: bool) -> None:
            if not episode.ended and (given_up or len(episode.turns) >= game.max_turns):
                episode.ended = episode.truncated = True
            cut_short = episode.legal and episode.ended and not episode.terminated
            if cut_short and isinstance(episode.last_observation, str):
                _observe(game, episode)  # so that a rule knows where time ran out
            if not episode.ended:
                waiting.append(episode)
            elif not game.judges_batches:
                on_end(episode)

        try:
            while waiting:
                asked = sorted(waiting, key=lambda episode: episode.row)
                waiting.clear()
                for episode in asked:  # only now, so that their tools have run side by side
                    _observe(game, episode)
                player(asked, answer)
                for episode, move, running in stepping:
                    _take(episode, move, running.result)
                    go_on(episode, False)
                stepping.clear()
        finally:  # also after an error, since the replies may have been paid for
            ended = [episode for episode in episodes if episode.ended and episode.turns]
            if ended and game.judges_batches:
                game.judge(ended)
                for episode in ended:
                    on_end(episode)
    return episodes


def replying(choose: Callable[[Episode], str | Reply | None]) -> Player:
    """A player that takes one episode at a time. `choose` gives one up with None."""

    def player(episodes: Sequence[Episode], answer: Answer) -> None:
        for episode in episodes:
            if (said := choose(episode)) is not None:
                answer(episode, said if isinstance(said, Reply) else Reply(said))

    return player


def openings(game: Game, cases: Sequence[Case]) -> list[Episode]:
    """Episodes as they begin."""
    return play(game, cases, lambda episodes, answer: None)


def random_replies(game: Game, episode: Episode, rng: random.Random) -> Sequence[str]:
    """Well-formed replies to the episode as it stands, chosen without the solution."""
    return episode.legal or game.random_replies(episode.env, rng)


def latest(messages: Messages) -> Messages:
    """What `--history last` shows."""
    return [*(m for m in messages[:-1] if m["role"] == "system"), *messages[-1:]]


def _begin(game: Game, row: int, case: Case, env: Env) -> Episode:
    episode = Episode(row, case, game.example(case.split, case.position), env)
    with _naming(episode):
        observation, info = _returned(game.reset(env, case), "reset", "observation, info")
        chat = episode.env_chat = game.messages(env, observation, info)
        episode.messages = chat or [{"role": "user", "content": _text(observation)}]
        episode.legal = _legal(game, info)
    episode.tools = game.tools_in(info)
    episode.level = str(info.get("level", episode.example.level))
    return episode


def legal_move(episode: Episode, text: str) -> str | None:
    """The listed reply that `text` means, without its reasoning, case or outer spaces."""
    meant = split_reasoning(text)[0].strip()
    alike = [move for move in episode.legal if move.strip().casefold() == meant.casefold()]
    return meant if meant in alike else next(iter(alike), None)


def _as_listed(episode: Episode, reply: Reply) -> Reply | None:
    """None for an unlisted reply, which ends the episode unseen by the env."""
    if not episode.legal or reply.text in episode.legal:
        return reply
    if (move := legal_move(episode, reply.text)) is not None:
        return reply._replace(message={"role": "assistant", "content": move})
    episode.turns.append(Turn(episode.messages, reply, 0.0, episode.legal))
    episode.ended = episode.terminated = episode.illegal = True
    episode.info, episode.last_observation = {"is_success": False}, "That is no legal reply."
    return None


def _take(episode: Episode, reply: Reply, result: Callable[[], Any]) -> None:
    with _naming(episode):
        parts = _returned(result(), "step", "observation, reward, terminated, truncated, info")
        observation, reward, terminated, truncated, episode.info = parts
        if not (hasattr(reward, "__float__") and math.isfinite(reward)):
            raise InputError(f"The environment gave the reward {reward!r}. It must be a number.")
        episode.turns.append(Turn(episode.messages, reply, float(reward), episode.legal))
        episode.terminated = bool(terminated)
        episode.ended, episode.last_observation = bool(terminated or truncated), observation


def _returned(result: Any, method: str, parts: str) -> Any:
    fits = isinstance(result, tuple | list) and len(result) == parts.count(",") + 1
    if not (fits and isinstance(result[-1], Mapping)):
        raise InputError(
            f"As in Gymnasium, {method} must return ({parts}), with a dict as info. "
            f"It gave {result!r:.80}."
        )
    return result


def _observe(game: Game, episode: Episode) -> None:
    if episode.turns and episode.messages is episode.turns[-1].messages:
        with _naming(episode):
            reply, observation = episode.turns[-1].reply, episode.last_observation
            said = reply.as_message()["content"] if game.hides_reasoning else reply.text
            chat, before = game.messages(episode.env, observation, episode.info), episode.env_chat
            episode.env_chat = chat
            if chat and chat == before and observation and observation != chat[-1]["content"]:
                chat = None  # the env does not keep it up to date
            episode.messages = chat or continued(episode.messages, said, _text(observation))
            if (game.history or ("last" if episode.turns[0].legal else "all")) == "last":
                episode.messages = latest(episode.messages)
            episode.legal = () if episode.ended else _legal(game, episode.info)


def _legal(game: Game, info: dict[str, Any]) -> tuple[str, ...]:
    if (listed := info.get("legal_replies")) is None or game.ignores_legal_replies:
        return ()
    if isinstance(listed, str) or not all(isinstance(move, str) for move in listed):
        raise InputError(f'info["legal_replies"] must be a list of texts, not {listed!r:.80}.')
    if not len(listed):
        raise InputError('info["legal_replies"] is empty, though the episode has not ended.')
    return tuple(dict.fromkeys(map(str, listed)))


def _text(observation: Any) -> str:
    if not isinstance(observation, str):
        raise InputError(f"An observation must be a str, not {type(observation).__name__}.")
    return observation


@contextmanager
def _naming(episode: Episode) -> Iterator[None]:
    """The env's own error goes on, and says how to meet it again."""
    try:
        yield
    except BaseException as error:
        where = (
            f"{episode.case.split} episode {episode.example.id}, after {len(episode.turns)} turns"
        )
        if isinstance(error, SystemExit):  # else a run would seem to have ended well
            refusal = InputError(f"The environment called sys.exit({error.code!r}).")
            refusal.add_note(f"{ENV_FAILED} in {where}.")
            raise refusal from None
        stopped = isinstance(error, KeyboardInterrupt)
        error.add_note(f"{'The environment was running' if stopped else ENV_FAILED} in {where}.")
        raise
