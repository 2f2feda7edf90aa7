"""The client for OpenAI-compatible services, shared by evaluation and dataset building.

A call goes to an `Endpoint`, which holds the credentials. Its response is a completion, or an
`ErrorReply` that knows its cause. A `Retrier` decides whether a failed call is made again.
"""

import asyncio
import json
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, partial

import httpx

from guessgym.calls import Message, broken_call, for_request
from guessgym.clients.chat import (
    CallError,
    Chat,
    Completion,
    ContextExceeded,
    ServiceError,
    run_concurrently,
)
from guessgym.clients.completions import JsonObject, read_choice
from guessgym.clients.endpoint import OPENAI_URL, OPENROUTER_URL, Endpoint, openai_url
from guessgym.clients.error_replies import Cause, ErrorReply
from guessgym.clients.retries import NoAccess, RateLimited, Retrier
from guessgym.errors import warn

__all__ = [
    "OPENAI_URL",
    "OPENROUTER_URL",
    "ApiChat",
    "CallError",
    "Chat",
    "Completion",
    "ContextExceeded",
    "ServiceError",
    "openai_url",
    "run_concurrently",
]

_OTHER_TOKEN_LIMIT = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
_TOKEN_COUNTS = ("prompt_tokens", "completion_tokens")
_LONGEST_QUOTE = 600  # characters of what a server said


class _ParameterRefused(CallError):
    """The model does not take one of the request's parameters."""

    def __init__(self, message: str, parameter: str) -> None:
        super().__init__(message, retry=False)
        self.parameter = parameter


class ApiChat:
    """A model behind an API. `Endpoint` says which key is sent, and `timeout` is for each try."""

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
        self._endpoint = Endpoint(base_url, key_variable, usual_key_variable)
        self.model = model
        self.concurrency = concurrency
        self.address = self._endpoint.address
        self.usage: Counter[str] = Counter()  # tokens, also of replies that were of no use
        self._timeout = timeout
        self._retrier = Retrier(self.address, retries)
        self._token_limit = "max_completion_tokens" if self._endpoint.is_openai else "max_tokens"
        self._takes_temperature = True

    async def complete(
        self,
        messages: list[Message],
        max_tokens: int | None,
        temperature: float | None,
        tools: Sequence[JsonObject] = (),
    ) -> Completion:
        """Return the model's reply, which may be a refusal.

        Raise `CallError` if this call failed, and `ServiceError` if all calls will.
        """
        request: JsonObject = {"model": self.model, "messages": list(map(for_request, messages))}
        if tools:
            request["tools"] = list(tools)
        call = partial(self._call_with_accepted_options, request, max_tokens, temperature)
        return await self._retrier.run(call)

    async def close(self) -> None:
        """Close the connections."""
        await self._client.aclose()

    @cached_property
    def _client(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(
            headers=self._endpoint.headers,
            timeout=None,  # httpx's would restart with each byte of a slow reply
            limits=httpx.Limits(max_connections=None),
            follow_redirects=True,
            event_hooks={"request": [self._endpoint.guard_redirect]},
        )

    async def _call_with_accepted_options(
        self, request: JsonObject, max_tokens: int | None, temperature: float | None
    ) -> Completion:
        """Make the call, and again with other options if the model refuses one.

        Reasoning models take no temperature, and their token limit under another name.
        """
        refused = set()
        while True:
            options: JsonObject = {}
            if max_tokens is not None:
                options[self._token_limit] = max_tokens
            if temperature is not None and self._takes_temperature:
                options["temperature"] = temperature
            try:
                return await self._call(request | options)
            except _ParameterRefused as error:
                if error.parameter in refused:
                    raise
                refused.add(error.parameter)
                if error.parameter in _OTHER_TOKEN_LIMIT:
                    self._token_limit = _OTHER_TOKEN_LIMIT[error.parameter]
                elif self._takes_temperature:
                    self._takes_temperature = False
                    warn(f"{self.model} refuses temperature {temperature}, so it uses its own.")

    async def _call(self, request: JsonObject) -> Completion:
        response = await self._post(request)
        try:
            body = response.json()
        except (ValueError, RecursionError):
            body = response.text
        if not response.is_success:
            error = ErrorReply.of(body, response.headers, response.status_code)
            return self._completion_or_raise(error, request)
        try:
            self._count_tokens(body.get("usage") or {})
            # A gateway sends its 200 before it knows whether the provider will fail.
            late_error = body.get("error") or body["choices"][0].get("error")
            if not late_error:
                place = len(request["messages"])
                return read_choice(body["choices"][0], place, self._endpoint.without_key)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise CallError(f"not a chat completion: {self._quote(response.text)}") from None
        return self._completion_or_raise(ErrorReply.of(late_error, response.headers), request)

    async def _post(self, request: JsonObject) -> httpx.Response:
        try:
            async with asyncio.timeout(self._timeout):
                return await self._client.post(
                    self._endpoint.url,
                    content=json.dumps(request),
                    headers={"Content-Type": "application/json"},
                )
        except TimeoutError:
            raise NoAccess(f"no reply within {self._timeout:g} s") from None
        except (httpx.RequestError, OSError):
            raise NoAccess(f"could not connect to {self.address}") from None

    def _count_tokens(self, usage: JsonObject) -> None:
        for name in _TOKEN_COUNTS:
            if isinstance(usage.get(name), int):
                self.usage[name] += usage[name]

    def _completion_or_raise(self, error: ErrorReply, request: JsonObject) -> Completion:
        """Return the reply that an error stands for, if it is the model's doing, or else raise."""
        cause = error.cause(request)
        if cause is Cause.MODERATED:
            return Completion("", refused=True)
        if cause is Cause.UNPARSED_TOOL_CALL:
            call = broken_call(len(request["messages"]), 0, self._quote(error.message))
            return Completion("", calling={"tool_calls": [call]})
        raise self._exception(cause, error, request)

    def _exception(self, cause: Cause, error: ErrorReply, request: JsonObject) -> Exception:
        said = f"HTTP {error.status}: {self._quote(error.message)}"
        match cause:
            case Cause.BAD_KEY:
                return ServiceError(f"{self.address} refused the key ({self._key_source}). {said}")
            case Cause.NO_CREDIT:
                return ServiceError(f"The quota or credit is used up. {said}")
            case Cause.UNKNOWN_MODEL:
                return ServiceError(f"{self._model_not_served(request)}. {said}")
            case Cause.UNSUPPORTED:
                return ServiceError(f"{self.address} cannot serve these calls. {said}")
            case Cause.CONTEXT_EXCEEDED:
                return ContextExceeded(said, retry=False)
            case Cause.RATE_LIMITED:
                return RateLimited(said, wait=error.wait)
            case Cause.TEMPORARY:
                return CallError(said, wait=error.wait)
            case Cause.FORBIDDEN:
                return NoAccess(said, retry=False)
        for parameter in (*_OTHER_TOKEN_LIMIT, "temperature"):
            if parameter in request and error.refuses(parameter):
                return _ParameterRefused(said, parameter)
        return CallError(said, retry=False)

    @property
    def _key_source(self) -> str:
        if self._endpoint.key:
            return self._endpoint.key_variable
        return "no key was sent; name one with --api-key-var"

    def _model_not_served(self, request: JsonObject) -> str:
        sentence = f"{self.address} does not serve the model {self.model}"
        # OpenRouter gives the same error for a model that takes no images.
        if any(isinstance(message.get("content"), list) for message in request["messages"]):
            sentence += ", or that model does not take images"
        return sentence

    def _quote(self, text: str) -> str:
        """Make what a server said fit to print and to save."""
        return self._endpoint.without_credentials(text)[:_LONGEST_QUOTE]
