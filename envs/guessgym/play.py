"""The one loop that plays a batch of episodes against a player."""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from guessgym.errors import ENV_FAILED, InputError
from guessgym.game import Game
from guessgym.replies import split_reasoning
from guessgym.task import Messages, continued
from guessgym.types import (
    LATER,
    Answer,
    Case,
    Env,
    Episode,
    Info,
    Player,
    Reply,
    TrainerState,
    Turn,
)

_RESET_RETURNS = ("observation", "info")
_STEP_RETURNS = ("observation", "reward", "terminated", "truncated", "info")
# An update computes in float32, and squares what it gets.
_LARGEST_REWARD = 1e15


def play(
    game: Game,
    cases: Sequence[Case],
    player: Player,
    on_end: Callable[[Episode], None] = lambda episode: None,
    trainer_state: TrainerState | None = None,
) -> list[Episode]:
    """Play an episode for each case. All of them advance together, a turn at a time.

    `on_end` is called for each episode as soon as its reward is known.
    """
    with game.envs.borrow([case.split for case in cases]) as envs:
        episodes = [_begin(game, row, case, envs[row]) for row, case in enumerate(cases)]
        batch = _Batch(game, episodes, on_end)
        try:
            while batch.waiting:
                batch.play_turn(player)
        finally:  # Also after an error, since the replies may have been paid for.
            batch.judge(trainer_state)
    return episodes


class _Batch:
    """The episodes that are played side by side, and which of them wait for the player."""

    def __init__(
        self, game: Game, episodes: list[Episode], on_end: Callable[[Episode], None]
    ) -> None:
        self._game = game
        self._episodes = episodes
        self._on_end = on_end
        self.waiting = list(episodes)
        self._stepping: list[tuple[Episode, Reply, Future[object]]] = []

    def play_turn(self, player: Player) -> None:
        """Ask the player about every waiting episode, and step each env with its reply."""
        asked = sorted(self.waiting, key=lambda episode: episode.row)
        self.waiting = []
        # Observing waits for an episode's tools. It is done only now, so all have run side by side.
        for episode in asked:
            _observe(self._game, episode)

        player(asked, self._answer)

        for episode, reply, running in self._stepping:
            with _naming(episode):
                _record_step(episode, reply, running.result())
            self._go_on(episode)
        self._stepping.clear()

    def judge(self, trainer_state: TrainerState | None) -> None:
        """Score the episodes that have ended, if the game scores whole batches."""
        ended = [episode for episode in self._episodes if episode.ended and episode.turns]
        if self._game.judge and ended:
            self._game.judge(ended, trainer_state)
            for episode in ended:
                self._on_end(episode)

    def _answer(self, episode: Episode, reply: Reply | None) -> None:
        """Take the player's answer to one episode."""
        if reply is LATER:
            self.waiting.append(episode)
            return
        if reply is None:
            _truncate(episode)
            self._go_on(episode)
            return

        listed = _as_listed(episode, reply)
        if listed is None:
            _end_for_illegal_reply(episode, reply)
            self._go_on(episode)
            return

        with _naming(episode):
            result = self._game.step(episode.env, listed)
            if isinstance(result, Future):  # The env is on a thread of its own.
                self._stepping.append((episode, listed, result))
                return
            _record_step(episode, listed, result)
        self._go_on(episode)

    def _go_on(self, episode: Episode) -> None:
        """Let the episode wait for its next turn, or else report its end."""
        if len(episode.turns) >= self._game.max_turns:
            _truncate(episode)
        if not episode.ended:
            self.waiting.append(episode)
            return

        ran_out_of_time = episode.legal and not episode.terminated
        if ran_out_of_time and isinstance(episode.last_observation, str):
            _observe(self._game, episode)  # A rule needs to know in which state that was.
        if not self._game.judge or not episode.turns:  # A judge is shown only those with a reply.
            self._on_end(episode)


def replying(choose: Callable[[Episode], str | Reply | None]) -> Player:
    """Return a player that takes one episode at a time. `choose` gives one up with None."""

    def player(episodes: Sequence[Episode], answer: Answer) -> None:
        for episode in episodes:
            said = choose(episode)
            if isinstance(said, str):
                answer(episode, Reply(said))
            elif said is not None:
                answer(episode, said)

    return player


def openings(game: Game, cases: Sequence[Case]) -> list[Episode]:
    """Return the episodes of `cases` as they begin, before any reply."""
    return play(game, cases, lambda episodes, answer: None)


def random_replies(game: Game, episode: Episode, rng: random.Random) -> Sequence[str]:
    """Return well-formed replies to the episode as it stands, chosen without the solution."""
    return episode.legal or game.random_replies(episode.env, rng)


def latest(messages: Messages) -> Messages:
    """Return what `--history last` shows: the system messages and the latest message."""
    system = [message for message in messages[:-1] if message["role"] == "system"]
    return [*system, *messages[-1:]]


def legal_move(episode: Episode, text: str) -> str | None:
    """Return the listed reply that `text` means, apart from reasoning, case and outer spaces."""
    visible, *_ = split_reasoning(text)
    meant = visible.strip()
    if meant in episode.legal:
        return meant
    for move in episode.legal:
        if move.strip().casefold() == meant.casefold():
            return move
    return None


def _begin(game: Game, row: int, case: Case, env: Env) -> Episode:
    """Reset `env` to `case`, and return the new episode."""
    episode = Episode(row, case, game.example(case.split, case.position), env)
    with _naming(episode):
        observation, info = _checked(game.reset(env, case), "reset", _RESET_RETURNS)
        episode.env_chat = game.messages(env, observation, info)
        episode.messages = episode.env_chat or [{"role": "user", "content": _text(observation)}]
        episode.legal = _legal_replies(info)
    episode.tools = game.tools_in(info)
    episode.level = str(info.get("level", episode.example.level))
    return episode


def _as_listed(episode: Episode, reply: Reply) -> Reply | None:
    """Return the reply as the env spells it, or None if the env does not allow it."""
    if not episode.legal or reply.text in episode.legal:
        return reply
    move = legal_move(episode, reply.text)
    if move is None:
        return None
    return reply._replace(message={"role": "assistant", "content": move})


def _end_for_illegal_reply(episode: Episode, reply: Reply) -> None:
    """End the episode as lost. The env never sees the reply."""
    episode.turns.append(Turn(episode.messages, reply, 0.0, episode.legal))
    episode.ended = True
    episode.terminated = True
    episode.illegal = True
    episode.info = {"is_success": False}
    episode.last_observation = "That is no legal reply."


def _truncate(episode: Episode) -> None:
    """End the episode from outside, unless it has ended already."""
    if not episode.ended:
        episode.ended = True
        episode.truncated = True


def _record_step(episode: Episode, reply: Reply, result: object) -> None:
    """Add a turn to the episode, from what the env's `step` returned."""
    observation, reward, terminated, truncated, info = _checked(result, "step", _STEP_RETURNS)
    if not (hasattr(reward, "__float__") and math.isfinite(reward)):
        raise InputError(f"The environment gave the reward {reward!r}. It must be a number.")
    if abs(reward) > _LARGEST_REWARD:
        raise InputError(
            f"The environment gave the reward {reward!r}. It must be within ±{_LARGEST_REWARD:g}."
        )
    episode.turns.append(Turn(episode.messages, reply, float(reward), episode.legal))
    episode.last_observation = observation
    episode.info = info
    episode.terminated = bool(terminated)
    episode.ended = bool(terminated or truncated)


def _checked(result: object, method: str, parts: Sequence[str]) -> Sequence[Any]:
    """Return what an env's `method` returned, if that has Gymnasium's form."""
    if isinstance(result, tuple | list):
        has_all_parts = len(result) == len(parts)
        if has_all_parts and isinstance(result[-1], Mapping):
            return result
    raise InputError(
        f"As in Gymnasium, {method} must return ({', '.join(parts)}), with a dict as info. "
        f"It gave {result!r:.80}."
    )


def _observe(game: Game, episode: Episode) -> None:
    """Bring what the player sees up to date with the episode's latest step."""
    is_behind = episode.turns and episode.messages is episode.turns[-1].messages
    if not is_behind:
        return
    with _naming(episode):
        episode.messages = _next_chat(game, episode)
        if _shows_only_latest(game, episode):
            episode.messages = latest(episode.messages)
        episode.legal = () if episode.ended else _legal_replies(episode.info)


def _next_chat(game: Game, episode: Episode) -> Messages:
    """Return the env's own chat if it keeps one, and else add the last turn to ours."""
    observation = episode.last_observation
    earlier_chat = episode.env_chat
    chat = game.messages(episode.env, observation, episode.info)
    episode.env_chat = chat
    if chat:
        # Some envs give the first chat at every step, and say what is new in the observation.
        is_stale = chat == earlier_chat and observation and observation != chat[-1]["content"]
        if not is_stale:
            return chat
    said = game.text_for_env(episode.turns[-1].reply)
    return continued(episode.messages, said, _text(observation))


def _shows_only_latest(game: Game, episode: Episode) -> bool:
    if game.history is None:
        return bool(episode.turns[0].legal)
    return game.history == "last"


def _legal_replies(info: Info) -> tuple[str, ...]:
    """Return the distinct replies that the env lists, or none if it lists none."""
    listed = info.get("legal_replies")
    if listed is None:
        return ()
    if isinstance(listed, str) or not all(isinstance(move, str) for move in listed):
        raise InputError(f'info["legal_replies"] must be a list of texts, not {listed!r:.80}.')
    if len(listed) == 0:
        raise InputError('info["legal_replies"] is empty, though the episode has not ended.')
    return tuple(dict.fromkeys(str(move) for move in listed))


def _text(observation: object) -> str:
    if not isinstance(observation, str):
        raise InputError(f"An observation must be a str, not {type(observation).__name__}.")
    return observation


@contextmanager
def _naming(episode: Episode) -> Iterator[None]:
    """Add to an env's own error the episode in which it can be met again."""
    try:
        yield
    except BaseException as error:
        turns = len(episode.turns)
        where = f"{episode.case.split} episode {episode.example.id}, after {turns} turns"
        if isinstance(error, SystemExit):  # Otherwise a run would seem to have ended well.
            refusal = InputError(f"The environment called sys.exit({error.code!r}).")
            refusal.add_note(f"{ENV_FAILED} in {where}.")
            raise refusal from None
        if isinstance(error, KeyboardInterrupt):
            error.add_note(f"The environment was running in {where}.")
        else:
            error.add_note(f"{ENV_FAILED} in {where}.")
        raise
