"""A plain Gymnasium env, whose observations and actions are text, as a game."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from gymnasium import spaces

from guessgym.adapters.threads import OnItsOwnThread
from guessgym.errors import InputError, unknown
from guessgym.game import HISTORIES, Game
from guessgym.hashes import digest
from guessgym.origin import file_arguments
from guessgym.pool import EnvPool
from guessgym.task import SPLITS, Example, Messages
from guessgym.types import Case, Env, Info

_EPISODES = {"train": 100_000, "eval": 200}
_FIRST_SEED = {"train": 1_000_000, "eval": 0}  # So the splits never share a seed.
_NOT_TEXT = (
    spaces.Box,
    spaces.Dict,
    spaces.Discrete,
    spaces.Graph,
    spaces.MultiBinary,
    spaces.MultiDiscrete,
    spaces.Sequence,
    spaces.Tuple,
)


def plain_game(envs: EnvPool) -> "PlainGame":
    """Return the game of the envs in a pool, once they are seen to speak text."""
    try:
        # Making an env of each split shows at once if either split's arguments are wrong.
        with envs.borrow(SPLITS) as (env, _):
            env_class = type(env.unwrapped).__name__
            _require_text(env, env_class)
            return PlainGame(envs=envs, history=_history(env, env_class), env_class=env_class)
    except BaseException:
        envs.close()
        raise


def _history(env: Env, env_class: str) -> str | None:
    """Return how much of an episode the env wants its player to see, if it says."""
    history: str | None = (env.metadata or {}).get("history")
    if history not in (None, *HISTORIES):
        raise unknown(f'metadata["history"] of {env_class}', str(history), HISTORIES)
    return history


def _require_text(env: Env, env_class: str) -> None:
    """Refuse an env whose observations or actions are numbers, and say how to wrap it."""
    for part in ("observation", "action"):
        space = getattr(env, f"{part}_space", None)
        if isinstance(space, _NOT_TEXT):
            raise InputError(
                f"{env_class} has a {type(space).__name__} {part} space. A language "
                "model needs observations and actions that are text (str). Wrap it in "
                "guessgym_examples.toy_text.AsText, as docs/games.md shows. Gymnasium's Taxi and "
                "FrozenLake come wrapped, as guessgym_examples.toy_text:taxi and "
                "guessgym_examples.toy_text:frozen_lake."
            )


@dataclass(frozen=True, kw_only=True, eq=False)
class PlainGame(Game):
    """A plain game has no rows: each of its cases is a seed."""

    env_class: str

    def on_threads(self) -> Self:
        """Return the game with each env on a thread of its own, so that steps wait side by side."""
        make = self.envs.make

        def make_on_thread(split: str) -> Env:
            return OnItsOwnThread(partial(make, split))

        return replace(self, envs=EnvPool(make_on_thread, self.envs.splits_are_alike))

    def size(self, split: str) -> int:
        """Return how many seeds `split` has by default."""
        return _EPISODES[split]

    def example(self, split: str, position: int) -> Example:
        """Return an example that is only a name, since the env makes the prompt."""
        return Example(f"seed={_FIRST_SEED[split] + position}", "")

    def sample(self, split: str, limit: int) -> list[Case]:
        """Return the first seeds, which are as random as any. There may be more than `size`."""
        count = self.size(split) if limit < 0 else min(limit, _FIRST_SEED["train"])
        return [Case(split, position) for position in range(count)]

    def data_hash(self) -> str:
        """Return a hash of the env's class, of its arguments, and of the files that these name."""
        train = self.origin.arguments
        held_out = self.origin.eval_arguments
        return digest(
            [
                self.env_class,
                {**train, **file_arguments(train)},
                {**held_out, **file_arguments(held_out)},
            ]
        )

    def reset(self, env: Env, case: Case) -> tuple[object, dict[str, Any]]:
        """Reset `env` with the case's seed."""
        return env.reset(seed=_FIRST_SEED[case.split] + case.position)

    def messages(self, env: Env, observation: object, info: Info) -> Messages | None:
        """Return the env's own chat, if it keeps one. Refuse an `info` that a model can't obey."""
        if info.get("action_mask") is not None and info.get("legal_replies") is None:
            raise InputError(
                f'{self.env_class} gives info["action_mask"], but nothing says which reply each '
                'of its entries stands for. List the allowed replies in info["legal_replies"], '
                "as guessgym_examples.toy_text.AsText does."
            )
        return super().messages(env, observation, info)

    def random_replies(self, env: Env, rng: random.Random) -> Sequence[str]:
        """Return one reply from the env's `blind_reply`, if it has that method."""
        if not env.has_wrapper_attr("blind_reply"):
            return ()
        reply = env.get_wrapper_attr("blind_reply")(rng)
        if not isinstance(reply, str):
            raise InputError(f"blind_reply must return a str, not {type(reply).__name__}.")
        return [reply]
