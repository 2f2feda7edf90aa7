"""Decide when a failed call is tried again, and when all calls to a service stop."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress

from guessgym.clients.chat import CallError, Completion, ServiceError
from guessgym.terminal import note

# These are in seconds. Four retries after a rate limit span a minute, as most limits do.
_FIRST_BACKOFF = 0.5
_FIRST_BACKOFF_AFTER_RATE_LIMIT = 4
_LONGEST_BACKOFF = 60
_LONGEST_WAIT = 300
_WAIT_WORTH_TELLING = 10

_FAILURES_BEFORE_STOPPING = 8


class RateLimited(CallError):
    """The service takes no more calls for now."""


class NoAccess(CallError):
    """The server gave no answer or forbade the call, which may or may not be due to its row."""


class Retrier:
    """Runs the calls to one service, and retries each up to `retries` times."""

    def __init__(self, address: str, retries: int) -> None:
        self._address = address
        self._retries = retries
        self._successes = 0
        self._failures_in_a_row = 0
        self._told_of_waiting = False
        self._stopped = asyncio.Event()
        self._reason_for_stopping = ""

    async def run(self, call: Callable[[], Awaitable[Completion]]) -> Completion:
        """Return the result of `call`. After one `ServiceError`, no call is made again."""
        try:
            completion = await self._run_with_retries(call)
        except ServiceError as error:
            self._reason_for_stopping = str(error)
            self._stopped.set()
            raise
        self._successes += 1
        self._failures_in_a_row = 0
        return completion

    async def _run_with_retries(self, call: Callable[[], Awaitable[Completion]]) -> Completion:
        retries_used = 0
        while not self._stopped.is_set():
            successes_before = self._successes
            try:
                return await call()
            except CallError as error:
                if error.wait is not None and error.wait > _LONGEST_WAIT:
                    raise ServiceError(f"Asked to wait {error.wait:.0f} s: {error}") from None
                if not error.retry or retries_used == self._retries:
                    self._count_failure(error)
                    raise
                await self._sleep(_delay(error, retries_used), error)
                # While other calls get through a rate limit, this one only waits for its turn.
                is_queueing = isinstance(error, RateLimited) and self._successes > successes_before
                if not is_queueing:
                    retries_used += 1
        raise ServiceError(self._reason_for_stopping)

    def _count_failure(self, error: CallError) -> None:
        """Stop all calls once enough have failed for a reason that their rows do not explain."""
        never_worked = isinstance(error, NoAccess) and not self._successes
        if isinstance(error, RateLimited) or never_worked:
            self._failures_in_a_row += 1
        else:
            self._failures_in_a_row = 0
        if self._failures_in_a_row >= _FAILURES_BEFORE_STOPPING:
            raise ServiceError(f"{self._address} does not answer: {error}") from None

    async def _sleep(self, seconds: float, error: CallError) -> None:
        """Wait for `seconds`, or until all calls are stopped."""
        if seconds >= _WAIT_WORTH_TELLING and not self._told_of_waiting:
            self._told_of_waiting = True
            note(f"Waiting {seconds:.0f} s to call again, after {error}")
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stopped.wait(), seconds)


def _delay(error: CallError, retries_used: int) -> float:
    """Return the seconds until the next try: what the service asks for, or a growing backoff."""
    first = _FIRST_BACKOFF
    if isinstance(error, RateLimited) and error.wait is None:
        first = _FIRST_BACKOFF_AFTER_RATE_LIMIT
    backoff = min(first * 2**retries_used, _LONGEST_BACKOFF)
    # Jitter spreads the calls out. It must not draw from the generator that a run has seeded.
    jitter = random.SystemRandom().uniform(1, 1.25)
    return max(backoff * jitter, error.wait or 0)
