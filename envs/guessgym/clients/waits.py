"""Read how long a service asks a client to wait before it calls again."""

import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime

_NUMBER = r"\d+(?:\.\d+)?"
_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_AMOUNT_AND_UNIT = re.compile(rf"({_NUMBER}) ?(ms|s|m|h)")
# OpenAI and Groq say "try again in 7m12.5s", and Azure "retry after 20 seconds".
# Gemini has a field, `retryDelay`.
_WAIT_IN_WORDS = re.compile(
    rf"(?:try again in |retry (?:in|after) |retryDelay\W+)((?:{_AMOUNT_AND_UNIT.pattern})+)",
    re.IGNORECASE,
)
# A reset is a time in milliseconds, a time in seconds, or a number of seconds from now.
_EARLIEST_TIME_IN_MILLISECONDS = 1e12
_EARLIEST_TIME_IN_SECONDS = 1e9


def seconds_to_wait(status: int, headers: Mapping[str, object], message: str) -> float | None:
    """Return the wait that an error asks for in its headers or its message, if it asks for one."""
    values = {name.lower(): str(value).strip() for name, value in headers.items()}
    wait = _retry_after(values.get("retry-after", ""))
    # Any response may say when its rate limit resets, though that is not why it failed.
    if wait is None and status == 429:
        wait = _until_reset(values.get("x-ratelimit-reset", ""))
    if wait is None and status == 429:
        wait = _wait_in_words(message)
    return wait


def _retry_after(header: str) -> float | None:
    """Read `Retry-After`, which holds seconds or a date."""
    if re.fullmatch(_NUMBER, header):
        return float(header)
    try:
        return max(parsedate_to_datetime(header).timestamp() - time.time(), 0)
    except ValueError:
        return None


def _until_reset(header: str) -> float | None:
    """Read `X-RateLimit-Reset`. A time that has passed, as by a wrong clock, tells nothing."""
    if not re.fullmatch(_NUMBER, header):
        return None
    seconds = float(header)
    if seconds >= _EARLIEST_TIME_IN_MILLISECONDS:
        seconds /= 1000
    if seconds >= _EARLIEST_TIME_IN_SECONDS:
        seconds -= time.time()
    return seconds if seconds > 0 else None


def _wait_in_words(message: str) -> float | None:
    found = _WAIT_IN_WORDS.search(message)
    if not found:
        return None
    parts = _AMOUNT_AND_UNIT.findall(found[1].lower())
    return sum(float(amount) * _SECONDS_IN[unit] for amount, unit in parts)
