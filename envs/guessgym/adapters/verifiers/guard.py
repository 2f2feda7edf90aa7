"""Keeping someone else's environment from paying for a judge, or running a reply on this host.

Its code may do either at any turn, so the calls themselves are watched, within our episodes only.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

from openai._base_client import BaseClient

from guessgym.errors import InputError

SANDBOX = "a sandbox, since it may run what the model wrote"
_EPISODE: ContextVar[tuple[Any, list[str]]] = ContextVar("episode")  # arguments, and unmet needs


def refusal(env_id: str, need: str) -> InputError:
    return InputError(f"verifiers/{env_id} cannot run here: it needs {need}.")


def judge_need(client: Any, arguments: Any) -> str | None:
    """None if the user has named the client's address among the env's arguments."""
    address = str(client.base_url).rstrip("/")
    if isinstance(arguments, str) and "://" in arguments:
        if f"{address}/".startswith(f"{arguments.rstrip('/')}/"):
            return None
    elif isinstance(arguments, dict | list):
        parts = arguments.values() if isinstance(arguments, dict) else arguments
        if any(judge_need(client, part) is None for part in parts):
            return None
    return "a judge model. To pay for one, name its URL in the environment's own arguments"


@contextmanager
def guarded(env_id: str, arguments: Any) -> Iterator[None]:
    """Around an episode. It is refused also if the env has caught the error."""
    watch(BaseClient, "_build_request", judge_need)
    token = _EPISODE.set((arguments, needs := list[str]()))
    try:
        yield
    finally:
        _EPISODE.reset(token)
        if needs:
            raise refusal(env_id, needs[0]) from None


@cache
def watch(kind: type, name: str, need_of: Callable[[Any, Any], str | None] | None = None) -> None:
    method = getattr(kind, name)

    @wraps(method)
    def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
        episode = _EPISODE.get(None)
        if episode and (need := need_of(self, episode[0]) if need_of else SANDBOX):
            episode[1].append(need)
            raise InputError(need)
        return method(self, *args, **kwargs)

    setattr(kind, name, checked)
