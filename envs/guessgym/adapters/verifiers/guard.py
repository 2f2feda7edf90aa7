"""Keep someone else's environment from paying for a judge, or running a reply on this host.

Its code may do either at any turn, so the calls themselves are watched, within our episodes only.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, wraps
from typing import Any, Protocol

from openai._base_client import BaseClient

from guessgym.errors import InputError
from guessgym.origin import Arguments

# A need is what an environment asks for and does not get here, as the end of a sentence.
SANDBOX = "a sandbox, since it may run what the model wrote"
REMOTE_TOOLS = "tools that are not plain functions"
_JUDGE = "a judge model. To pay for one, name its URL in the environment's own arguments"


class Judge(Protocol):
    """A judge's client, or its settings."""

    @property
    def base_url(self) -> object:
        """Return the address at which the judge is called."""


@dataclass
class _GuardedEpisode:
    """The arguments that the user gave to an episode's env, and what the env was refused."""

    arguments: Arguments
    unmet_needs: list[str] = field(default_factory=list)


_EPISODE: ContextVar[_GuardedEpisode] = ContextVar("episode")


def refusal(env_id: str, need: str) -> InputError:
    """Return the error for an environment that has this need."""
    return InputError(f"verifiers/{env_id} cannot run here: it needs {need}.")


def judge_need(judge: Judge, arguments: Arguments) -> str | None:
    """Return the need for a judge, or None if the env's arguments name this judge's address."""
    if _names_address(arguments, str(judge.base_url)):
        return None
    return _JUDGE


def sandbox_need(runtime: object, arguments: Arguments) -> str:
    """Return the need for a sandbox, which no argument meets."""
    return SANDBOX


@contextmanager
def guarded(env_id: str, arguments: Arguments) -> Iterator[None]:
    """Guard an episode. After a watched call it is refused, even if the env caught the error."""
    watch(BaseClient, "_build_request", judge_need)
    episode = _GuardedEpisode(arguments)
    token = _EPISODE.set(episode)
    try:
        yield
    finally:
        _EPISODE.reset(token)
        if episode.unmet_needs:
            raise refusal(env_id, episode.unmet_needs[0]) from None


@cache  # So a method is wrapped only once.
def watch(kind: type, name: str, need_of: Callable[[Any, Arguments], str | None]) -> None:
    """Make a method fail in a guarded episode, if `need_of` finds a need for its instance."""
    method = getattr(kind, name)

    @wraps(method)
    def checked(self: object, *args: object, **kwargs: object) -> object:
        episode = _EPISODE.get(None)
        if episode:
            need = need_of(self, episode.arguments)
            if need:
                episode.unmet_needs.append(need)
                raise InputError(need)
        return method(self, *args, **kwargs)

    setattr(kind, name, checked)


def _names_address(value: object, address: str) -> bool:
    """Say whether `value` holds, at any depth, a URL under which `address` lies."""
    if isinstance(value, str):
        return "://" in value and _with_slash(address).startswith(_with_slash(value))
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list):
        return any(_names_address(part, address) for part in value)
    return False


def _with_slash(url: str) -> str:
    return url.rstrip("/") + "/"
