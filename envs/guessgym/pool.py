"""The Gymnasium envs on which a game's episodes run."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from guessgym.types import Env


class EnvPool:
    """It lends out envs and uses them again, since making one may be slow."""

    def __init__(self, make: Callable[[str], Env], splits_are_alike: bool = True) -> None:
        """`make` returns a new env for a split. Splits that are alike share their envs."""
        self.make = make
        self.splits_are_alike = splits_are_alike
        self._idle: dict[str, list[Env]] = {"train": [], "eval": []}
        if splits_are_alike:
            self._idle["eval"] = self._idle["train"]
        weakref.finalize(self, _close_all, list(self._idle.values()))

    def add(self, split: str, env: Env) -> None:
        """Take over an env that was made elsewhere."""
        self._idle[split].append(env)

    @contextmanager
    def borrow(self, splits: Sequence[str]) -> Iterator[list[Env]]:
        """Lend one env for each of `splits`."""
        envs: list[Env] = []
        try:
            for split in splits:
                envs.append(self._take(split))
            yield envs
        finally:
            for split, env in zip(splits, envs, strict=False):
                self.add(split, env)

    def close(self) -> None:
        """Close the envs. New ones are made if the pool is used again."""
        _close_all(self._idle.values())

    def _take(self, split: str) -> Env:
        if self._idle[split]:
            return self._idle[split].pop()
        return self.make(split)


def _close_all(lists: Iterable[list[Env]]) -> None:
    for envs in lists:
        while envs:
            # The env's work is done, and a result must not be lost because closing fails.
            with suppress(Exception):
                envs.pop().close()
