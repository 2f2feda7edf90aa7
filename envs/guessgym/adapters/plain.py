"""A plain Gymnasium env, whose observations and actions are text, as a game."""

import random
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from gymnasium import spaces

from guessgym.adapters.threads import OnItsOwnThread
from guessgym.errors import InputError, unknown
from guessgym.game import HISTORIES, Case, Env, Game, digest, file_arguments
from guessgym.task import Example

_EVAL_EPISODES = 200
_TRAIN_EPISODES = 100_000
_FIRST_SEED = {"eval": 0, "train": 1_000_000}
_NOT_TEXT = (
    *(spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete),
    *(spaces.Dict, spaces.Tuple, spaces.Sequence, spaces.Graph),
)


class PlainGame(Game):
    def __init__(self, make: Callable[[str], Env], alike: bool = True, spare: Any = None) -> None:
        """If the splits' envs are `alike`, they share them. `spare` is only to be closed."""
        super().__init__(make)
        self._plain_make = make
        if alike:
            self._idle["eval"] = self._idle["train"]
        weakref.finalize(self, _close, [*self._idle.values(), [spare] if spare else []])
        with self.envs([Case("train", 0), Case("eval", 0)]) as envs:
            self._kind = type(envs[0].unwrapped).__name__
            self.history = (envs[0].metadata or {}).get("history")
            if self.history not in (None, *HISTORIES):
                raise unknown(f'metadata["history"] of {self._kind}', str(self.history), HISTORIES)
            for part in ("observation", "action"):
                space = getattr(envs[0], f"{part}_space", None)
                if isinstance(space, _NOT_TEXT):
                    raise InputError(
                        f"{self._kind} has a {type(space).__name__} {part} space. A language "
                        "model needs observations and actions that are text (str)."
                    )

    def use_threads(self, wanted: bool) -> None:
        self.close()
        make = self._plain_make
        self._make = (lambda split: OnItsOwnThread(partial(make, split))) if wanted else make

    def close(self) -> None:
        _close(self._idle.values())

    def size(self, split: str) -> int:
        return _TRAIN_EPISODES if split == "train" else _EVAL_EPISODES

    def held_out(self, limit: int) -> list[Case]:
        count = _EVAL_EPISODES if limit < 0 else min(limit, _FIRST_SEED["train"])
        return [Case("eval", position) for position in range(count)]

    def example(self, split: str, position: int) -> Example:
        return Example(f"seed={_FIRST_SEED[split] + position}", "")

    def reset(self, env: Env, case: Case) -> tuple[Any, dict[str, Any]]:
        return env.reset(seed=_FIRST_SEED[case.split] + case.position)

    def data_hash(self) -> str:
        given = (self.arguments, self.eval_arguments)
        return digest([self._kind, *({**each, **file_arguments(each)} for each in given)])

    def random_replies(self, env: Env, rng: random.Random) -> Sequence[str]:
        if not env.has_wrapper_attr("blind_reply"):
            return ()
        reply = env.get_wrapper_attr("blind_reply")(rng)
        if not isinstance(reply, str):
            raise InputError(f"blind_reply must return a str, not {type(reply).__name__}.")
        return [reply]


def _close(pools: Iterable[list[Env]]) -> None:
    for pool in pools:
        while pool:
            with suppress(Exception):  # its work is done, and a result must not be lost for this
                pool.pop().close()
