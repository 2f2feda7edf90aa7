"""Work out why a call failed, from what the service said.

Services agree on little. The same cause comes with different statuses, sometimes with a code and
sometimes only in words, and a gateway wraps its provider's error in its own. `_SIGNS` lists what
each is known to send.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from guessgym.clients.completions import JsonObject
from guessgym.clients.waits import seconds_to_wait


class Cause(Enum):
    """Why a call failed."""

    # These are outcomes of the episode, and no fault of the service.
    MODERATED = auto()
    CONTEXT_EXCEEDED = auto()
    UNPARSED_TOOL_CALL = auto()
    # No call can succeed after one of these.
    BAD_KEY = auto()
    NO_CREDIT = auto()
    UNKNOWN_MODEL = auto()
    UNSUPPORTED = auto()
    # The same call may succeed later.
    RATE_LIMITED = auto()
    TEMPORARY = auto()
    # Another call may succeed.
    FORBIDDEN = auto()
    BAD_REQUEST = auto()


class _Signs(NamedTuple):
    """The codes, and the patterns in a message, that each show one cause."""

    codes: tuple[str, ...] = ()
    phrases: tuple[str, ...] = ()


_SIGNS = {
    Cause.MODERATED: _Signs(
        codes=("invalid_prompt", "content_filter", "content_policy_violation"),  # OpenAI, Azure
        phrases=(
            "flagged (by|for) moderation|requires moderation|input was flagged",  # OpenRouter
            "flagged as potentially violating",  # OpenAI
            "blocked by content filtering",  # Anthropic
            "PROHIBITED_CONTENT",  # Gemini
            "Content Exists Risk",  # DeepSeek
        ),
    ),
    Cause.CONTEXT_EXCEEDED: _Signs(
        codes=("context_length_exceeded", "exceed_context_size_error"),  # OpenAI, llama.cpp
        phrases=(
            r"maximum (context|prompt) length (is|of) \d",  # OpenAI, OpenRouter, vLLM, xAI
            "exceeds the context window",  # OpenAI
            r"longer than the maximum model length|context length is only \d",  # vLLM
            "longer than the model's context length",  # SGLang
            "exceeds the available context size",  # llama.cpp
            "input length exceeds (the|maximum) context length",  # Ollama
            "greater than the context length",  # LM Studio
            "prompt (is )?too long|exceed context limit",  # Anthropic, Ollama
            r"input token count.{0,20} exceeds the maximum",  # Gemini
            r"too large for model with \d+ maximum context length",  # Mistral
            "reduce the length of the messages",  # Groq
        ),
    ),
    Cause.UNPARSED_TOOL_CALL: _Signs(
        codes=("tool_use_failed",),  # Groq
        phrases=(
            "python-call-list|could not parse region",  # transformers
            "Failed to parse (input|tool)",  # llama.cpp
            "parsing tool call",  # Ollama
            "tool_use_failed",  # Groq, through a gateway
        ),
    ),
    Cause.BAD_KEY: _Signs(
        codes=("invalid_api_key", "account_deactivated", "API_KEY_INVALID"),  # OpenAI, Gemini
        phrases=(
            "API key (not valid|expired|was reported as leaked)|pass a valid API key",  # Gemini
            "Incorrect API key provided",  # OpenAI, xAI
        ),
    ),
    Cause.NO_CREDIT: _Signs(
        codes=("insufficient_quota", "billing_not_active", "billing_hard_limit_reached"),  # OpenAI
        phrases=(
            "Key limit exceeded",  # OpenRouter
            "credit balance is too low|reached your specified .{0,20}usage limits",  # Anthropic
            "Budget has been exceeded",  # LiteLLM
        ),
    ),
    Cause.UNKNOWN_MODEL: _Signs(
        codes=("model_not_found", "model_decommissioned", "invalid_model"),  # OpenAI, Groq, Mistral
        phrases=(
            "not a valid model ID|invalid model (ID|name)",  # OpenRouter, OpenAI, LiteLLM, Ollama
            r"model \S+ (not found|does not exist)",  # Ollama, llama.cpp, vLLM
            "unexpected model name format",  # Gemini
            "Model Not Exist",  # DeepSeek
        ),
    ),
    Cause.UNSUPPORTED: _Signs(
        codes=("unsupported_country_region_territory",),  # OpenAI
        phrases=(
            "location is not supported",  # Gemini
            "does not support (tools|chat)",  # Ollama
            "requires --enable-auto-tool-choice|is not a multimodal model",  # vLLM
            "requires --jinja|image input is not supported",  # llama.cpp
        ),
    ),
}
_CODE_FIELDS = ("code", "type", "reason", "quotaId")
_PER_DAY = re.compile("per.?day", re.IGNORECASE)
_UNSUPPORTED_CODES = {"unsupported_parameter", "unsupported_value", "unknown_parameter"}
_UNSUPPORTED_WORDS = re.compile("unsupported|not support|unrecognized|unknown param", re.IGNORECASE)


@dataclass(frozen=True)
class ErrorReply:
    """A service's error, in one form whatever the service."""

    status: int
    codes: frozenset[str]
    message: str  # followed by that of the provider behind a gateway
    parameter: str | None  # of the request, if the service names one as the cause
    moderated: bool  # whether OpenRouter lists reasons for flagging the input
    wait: float | None  # in seconds

    @classmethod
    def of(
        cls, body: object, headers: Mapping[str, str], status: int | None = None
    ) -> "ErrorReply":
        """Read a response's body. An error inside an HTTP 200 has no `status`, but may name one."""
        error = _unwrapped(body)
        metadata = _object_in(error, "metadata")
        if status is None:
            code = str(error.get("code"))
            status = int(code) if re.fullmatch("[0-9]{3}", code) else 500

        message = str(error.get("message") or error.get("detail") or error)
        codes = set(_codes_in(error))
        if metadata.get("raw"):
            message += f" {metadata['raw']}"
            codes.update(_codes_in(_parsed(metadata["raw"])))

        # OpenRouter puts the headers of its rate limits in the body.
        all_headers = {**headers, **_object_in(metadata, "headers")}
        wait = seconds_to_wait(status, all_headers, f"{message} {error.get('details')}")
        moderated = bool(metadata.get("reasons"))
        return cls(status, frozenset(codes), message, error.get("param"), moderated, wait)

    def cause(self, request: JsonObject) -> Cause:
        """Return why `request` failed. Codes are trusted first, then words, and then the status."""
        if self.moderated:
            return Cause.MODERATED
        possible = dict(_SIGNS)
        if "tools" not in request:
            del possible[Cause.UNPARSED_TOOL_CALL]
        for cause, signs in possible.items():
            if self.codes.intersection(signs.codes):
                return cause
        # An error may quote the messages, whose words say nothing of its cause.
        sent = json.dumps(request["messages"], ensure_ascii=False)
        for cause, signs in possible.items():
            found = re.search("|".join(signs.phrases), self.message, re.IGNORECASE)
            if found and found[0] not in sent and self._allows(cause):
                return cause
        return self._cause_by_status()

    def refuses(self, parameter: str) -> bool:
        """Say whether the model does not take `parameter` at all, whatever its value."""
        if self.status not in (400, 422):
            return False
        # Gateways pass on only the text of this error. A mistake here stops no other call.
        named = self.parameter == parameter if self.parameter else parameter in self.message
        unsupported = self.codes & _UNSUPPORTED_CODES or _UNSUPPORTED_WORDS.search(self.message)
        return named and bool(unsupported)

    def _allows(self, cause: Cause) -> bool:
        """Say whether the status fits `cause`. A rate limit, too, may ask for shorter messages."""
        return not (cause is Cause.CONTEXT_EXCEEDED and self.status == 429)

    def _cause_by_status(self) -> Cause:
        match self.status:
            case 401:
                return Cause.BAD_KEY
            case 402 if self.wait is None:
                return Cause.NO_CREDIT
            case 402:  # OpenRouter's credit is held by calls under way
                return Cause.RATE_LIMITED
            case 403:
                return Cause.FORBIDDEN
            case 404:
                return Cause.UNKNOWN_MODEL
            case 429:
                return self._kind_of_limit()
            case status if status in (408, 409) or status >= 500:
                return Cause.TEMPORARY
        return Cause.BAD_REQUEST

    def _kind_of_limit(self) -> Cause:
        """Tell a passing limit from one that lasts for the day, or that this call never fits."""
        # Gemini asks for a short wait even when the day's quota is spent.
        if any(_PER_DAY.search(code) for code in self.codes):
            return Cause.NO_CREDIT
        if self.wait is None and _PER_DAY.search(self.message):
            return Cause.NO_CREDIT
        if self.message.startswith("Request too large"):  # for OpenAI's tokens per minute
            return Cause.BAD_REQUEST
        return Cause.RATE_LIMITED


def _unwrapped(body: object) -> JsonObject:
    """Return the error itself, which may be in a list, under `error`, or only text."""
    if isinstance(body, list) and body:
        return _unwrapped(body[0])
    if not isinstance(body, dict):
        return {"message": body or "no message"}
    error = body.get("error")
    if isinstance(error, dict):
        return error
    return {"message": error} | body


def _object_in(fields: JsonObject, name: str) -> JsonObject:
    value = fields.get(name)
    return value if isinstance(value, dict) else {}


def _codes_in(value: object) -> Iterator[str]:
    """Yield an error's codes, at any depth."""
    if isinstance(value, list):
        for item in value:
            yield from _codes_in(item)
    elif isinstance(value, dict):
        for name, item in value.items():
            if name in _CODE_FIELDS and isinstance(item, str):
                yield item
            else:
                yield from _codes_in(item)


def _parsed(value: object) -> object:
    """Return the data that `value` holds as JSON, or else `value` itself."""
    try:
        return json.loads(str(value))
    except (ValueError, RecursionError):
        return value
