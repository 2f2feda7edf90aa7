"""The client for OpenAI-compatible services, shared by evaluation and dataset building."""

import asyncio
import json
import os
import random
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar
from urllib.parse import SplitResult, urlsplit

import httpx
import openai

from guessgym.calls import broken_call, calls_of, for_request, tool_call
from guessgym.clients.error_replies import ErrorReply
from guessgym.errors import InputError, warn

T = TypeVar("T")

OPENAI_URL = "https://api.openai.com/v1"
OPENROUTER_URL = "https://openrouter.ai/api/v1"
_KEY_VARIABLES = {"api.openai.com": "OPENAI_API_KEY", "openrouter.ai": "OPENROUTER_API_KEY"}
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_LONGEST_WAIT = 300
_OTHER_TOKEN_LIMIT = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
_TOKENS = ("prompt_tokens", "completion_tokens")
_THOUGHTS = ("thinking", "reasoning")  # types of content parts
# Servers that answer a model's broken call with an error: transformers, llama.cpp, Ollama and Groq.
_UNPARSED_CALL = re.compile(
    "python-call-list|could not parse region|Failed to parse (input|tool)"
    "|parsing tool call|tool_use_failed"
)
_UNANSWERED_CALLS = 8  # after this many, a server that has never answered is taken to be down


class CallError(Exception):
    """One call failed; others may succeed."""

    def __init__(self, message: str, retry: bool = True, wait: float | None = None) -> None:
        super().__init__(message)
        self.retry, self.wait = retry, wait


class ServiceError(InputError):
    """No call can succeed until the user acts: a bad key, no credit, the wrong model."""


class _ParameterRefused(CallError):
    def __init__(self, message: str, parameter: str) -> None:
        super().__init__(message, retry=False)
        self.parameter = parameter


class Completion(NamedTuple):
    content: str
    reasoning: str = ""
    cut_off: bool = False
    refused: bool = False  # by the model or a content filter; there is then no content
    calling: dict[str, Any] | None = None  # the message's other fields, if it has tool calls


class Chat(Protocol):
    model: str
    concurrency: int

    async def complete(
        self, messages: list[Any], max_tokens: int | None, temperature: float | None
    ) -> Completion: ...

    async def close(self) -> None: ...


class ApiChat:
    def __init__(
        self,
        model: str,
        base_url: str,
        key_variable: str | None,
        usual_key_variable: str,
        concurrency: int,
        timeout: float,
        retries: int,
    ) -> None:
        """Unless the user named a key, one goes only to its own service or to this machine."""
        address = _checked_address(base_url)
        local = address.hostname in _LOOPBACK
        variable = key_variable or _KEY_VARIABLES.get(address.hostname or "")
        self._variable = variable or (usual_key_variable if local else "")
        self._key = os.environ.get(self._variable, "").strip()
        if variable and not self._key and not local:
            # The text is not repeated unless it looks like a name: it may be a pasted key.
            name = (
                variable if variable.isupper() else "The key variable (give its name, not the key)"
            )
            raise InputError(f"{name} is not set. It must hold the key for {address.hostname}.")
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{self._variable} holds characters that no key has.")
        self.model, self.concurrency = model, concurrency
        self.address = f"{address.scheme}://{address.netloc.rpartition('@')[2]}{address.path}"
        at_openai = address.hostname == urlsplit(OPENAI_URL).hostname
        self._token_limit = "max_completion_tokens" if at_openai else "max_tokens"
        self._takes_temperature = True
        self._timeout, self._retries = timeout, retries
        self._answered, self._unanswered = False, 0
        self.usage: Counter[str] = Counter()  # tokens, also of replies that were of no use
        self._client = openai.AsyncOpenAI(
            api_key=self._key or "EMPTY", base_url=base_url, timeout=timeout, max_retries=0
        )

    async def complete(
        self,
        messages: list[Any],
        max_tokens: int | None,
        temperature: float | None,
        tools: Sequence[Any] = (),
    ) -> Completion:
        attempt, chat = (
            0,
            {"messages": list(map(for_request, messages))}
            | ({"tools": list(tools)} if tools else {}),
        )
        while True:
            try:
                return await self._call_as_accepted(chat, max_tokens, temperature)
            except CallError as error:
                if error.wait is not None and error.wait > _LONGEST_WAIT:
                    raise ServiceError(f"Asked to wait {error.wait:.0f} s: {error}") from None
                if not error.retry or attempt == self._retries:
                    self._unanswered += 1
                    if not self._answered and self._unanswered >= _UNANSWERED_CALLS:
                        raise ServiceError(f"{self.address} does not answer: {error}") from None
                    raise
                backoff = min(0.5 * 2**attempt, 30) * random.SystemRandom().uniform(0.75, 1.25)
                await asyncio.sleep(max(backoff, error.wait or 0))
                attempt += 1

    async def close(self) -> None:
        await self._client.close()

    async def _call_as_accepted(
        self, chat: dict[str, Any], max_tokens: int | None, temperature: float | None
    ) -> Completion:
        """Reasoning models take no temperature, and their token limit under another name."""
        refused = set()
        while True:
            options = {
                self._token_limit: max_tokens,
                "temperature": temperature if self._takes_temperature else None,
            }
            request = {name: value for name, value in options.items() if value is not None}
            try:
                return await self._call({"model": self.model, **chat, **request})
            except _ParameterRefused as error:
                if error.parameter in refused:
                    raise
                refused.add(error.parameter)
                if error.parameter in _OTHER_TOKEN_LIMIT:
                    self._token_limit = _OTHER_TOKEN_LIMIT[error.parameter]
                elif self._takes_temperature:
                    self._takes_temperature = False
                    warn(f"{self.model} refuses temperature {temperature}, so it uses its own.")

    async def _call(self, request: dict[str, Any]) -> Completion:
        try:
            # The client's own timeout restarts with each byte of a slow reply.
            async with asyncio.timeout(self._timeout):
                response = await self._client.chat.completions.with_raw_response.create(**request)
        except openai.APIStatusError as error:
            self._answered = True
            reply = ErrorReply.of(error.body, error.response.headers, error.status_code)
            return self._refusal_or_raise(reply, request)
        except (TimeoutError, openai.APITimeoutError):
            raise CallError(f"no reply within {self._timeout:g} s") from None
        except openai.APIConnectionError:
            raise CallError(f"could not connect to {self.address}") from None
        self._answered = True
        try:
            body = response.http_response.json()
            used = body.get("usage") or {}
            self.usage.update(
                {name: used[name] for name in _TOKENS if isinstance(used.get(name), int)}
            )
            if not (problem := body.get("error") or body["choices"][0].get("error")):
                return self._read(body["choices"][0], len(request["messages"]))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise CallError(f"not a chat completion: {self._safe(response.text)}") from None
        return self._refusal_or_raise(ErrorReply.of(problem, response.headers), request)

    def _read(self, choice: Any, place: int) -> Completion:
        message, finish = choice["message"], choice.get("finish_reason")
        parts = message.get("content") or []
        if isinstance(parts, str):
            parts = [{"text": parts}]
        content = "".join(_text(part) for part in parts if part.get("type") not in _THOUGHTS)
        thoughts = "".join(_text(part) for part in parts if part.get("type") in _THOUGHTS)
        reasoning = message.get("reasoning_content") or message.get("reasoning") or thoughts
        if finish == "content_filter" or any(part.get("refusal") for part in (message, *parts)):
            return Completion("", self._hidden(reasoning), refused=True)
        if (calls := calls_of(message)) and finish != "error":
            for number, call in enumerate(calls):
                function, cut = call["function"], finish == "length" and call is calls[-1]
                name, given = function.get("name"), function.get("arguments")
                own = (
                    broken_call(place, number, given, name)
                    if cut
                    else tool_call(place, number, name, given)
                )
                call |= own | {"id": call.get("id") or own["id"]}
            # Some services need their own fields back, such as a signature of the reasoning.
            fields = {name: value for name, value in message.items() if value and name != "content"}
            calling = json.loads(self._hidden(json.dumps(fields)))
            return Completion(
                self._hidden(content), self._hidden(reasoning), finish == "length", calling=calling
            )
        # A model that spent its tokens on reasoning has answered, though badly.
        if finish == "error" or not (content.strip() or reasoning.strip() or finish == "length"):
            raise CallError(f"an empty or broken reply (finish_reason {self._safe(finish)})")
        return Completion(self._hidden(content), self._hidden(reasoning), finish == "length")

    def _refusal_or_raise(self, reply: ErrorReply, request: dict[str, Any]) -> Completion:
        if "content_filter" in reply.codes:
            return Completion("", refused=True)
        if "tools" in request and _UNPARSED_CALL.search(
            said := " ".join(map(self._safe, reply.details))
        ):
            return Completion(
                "", calling={"tool_calls": [broken_call(len(request["messages"]), 0, said)]}
            )
        raise self._failure(reply, request) from None

    def _failure(self, reply: ErrorReply, request: dict[str, Any]) -> Exception:
        status, codes = reply.status, reply.codes
        said = f"HTTP {status}: {' '.join(map(self._safe, reply.details))}"
        if status == 401 or "invalid_api_key" in codes:
            source = self._variable if self._key else "no key was sent; name one with --api-key-var"
            return ServiceError(f"{self.address} refused the key ({source}). {said}")
        if (status == 402 and reply.wait is None) or "insufficient_quota" in codes:
            return ServiceError(f"The quota or credit is used up. {said}")
        if status == 404 or "model_not_found" in codes:
            # OpenRouter answers 404 to both.
            images = any(isinstance(m.get("content"), list) for m in request["messages"])
            other = ", or that model does not take images" if images else ""
            return ServiceError(
                f"{self.address} does not serve the model {self.model}{other}. {said}"
            )
        for parameter in (*_OTHER_TOKEN_LIMIT, "temperature"):
            if parameter in request and reply.refuses(parameter):
                return _ParameterRefused(said, parameter)
        return CallError(said, status in (402, 408, 409, 429) or status >= 500, reply.wait)

    def _hidden(self, text: str) -> str:
        # Placeholder keys such as "EMPTY" are ordinary words.
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text

    def _safe(self, detail: object) -> str:
        return self._hidden(str(detail))[:300]


def _checked_address(base_url: str) -> SplitResult:
    try:
        address = urlsplit(base_url)
        httpx.URL(base_url)
        usable = address.scheme in ("http", "https") and address.hostname and address.port != 0
    except (ValueError, httpx.InvalidURL):
        usable = False
    if not usable:  # the URL is not repeated, since it may hold a password
        raise InputError(
            "The base URL must look like http://127.0.0.1:8000/v1: check its scheme, host and port."
        )
    return address


def _text(part: Any) -> str:
    """A content part's text. That of a thinking part may be a list of further parts."""
    inner = part.get("text") or part.get("thinking") or part.get("reasoning") or ""
    return inner if isinstance(inner, str) else "".join(map(_text, inner))


def run_concurrently(chat: Chat, items: Iterable[T], work: Callable[[T], Awaitable[None]]) -> None:
    """Do `work` on each item, then close `chat`.

    After a `ServiceError` no new item starts, and calls under way get a moment to finish, since
    they may have been paid for.
    """
    queue = iter(items)
    stopped = False

    async def worker() -> None:
        for item in queue:
            await work(item)
            if stopped:
                return

    async def run() -> None:
        nonlocal stopped
        workers = [asyncio.create_task(worker()) for _ in range(chat.concurrency)]
        try:
            done, pending = await asyncio.wait(workers, return_when=asyncio.FIRST_EXCEPTION)
            stopped = True
            if pending:
                await asyncio.wait(pending, timeout=10)
            for finished in done:
                finished.result()
        finally:
            for task in workers:
                task.cancel()
            await asyncio.gather(*workers, return_exceptions=True)
            await chat.close()

    asyncio.run(run())
