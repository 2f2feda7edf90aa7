"""Where calls go, and which of the user's credentials go with them.

This file alone reads credentials from the environment. Calls are made with httpx, because OpenAI's
library adds the account's headers to a call to any server.
"""

import os

import httpx

from guessgym.errors import InputError
from guessgym.secrets import masked

OPENAI_URL = "https://api.openai.com/v1"
OPENROUTER_URL = "https://openrouter.ai/api/v1"

_OPENAI_HOST = "api.openai.com"
_OPENAI_KEY = "OPENAI_API_KEY"
_KEY_VARIABLES = {_OPENAI_HOST: _OPENAI_KEY, "openrouter.ai": "OPENROUTER_API_KEY"}
_ACCOUNT_HEADERS = {"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"}
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_SHORTEST_SECRET = 8  # shorter keys are placeholders such as "EMPTY", which are ordinary words


def openai_url() -> str:
    """Return the base URL of OpenAI's models: `OPENAI_BASE_URL` if it is set, or else OpenAI's."""
    configured = _setting("OPENAI_BASE_URL")
    if not configured:
        return OPENAI_URL
    _checked_url(configured, "OPENAI_BASE_URL")
    return configured


class Endpoint:
    """A server's URL for chat completions, with the headers that it may be sent.

    The key is that in `key_variable`, if the user named one. Otherwise a key goes only to its own
    service, and that in `usual_key_variable` also to this machine. The server that
    `OPENAI_BASE_URL` names counts as OpenAI's.
    """

    def __init__(self, base_url: str, key_variable: str | None, usual_key_variable: str) -> None:
        base = _checked_url(base_url, "The base URL")
        self.url = base.copy_with(path=base.path.rstrip("/") + "/chat/completions")
        # This form is printed and saved, so it has no password and no query.
        self.address = masked(f"{base.scheme}://{base.netloc.decode()}{base.path}")
        self.is_openai = base.host == _OPENAI_HOST

        self.key_variable = key_variable or _default_key_variable(base, usual_key_variable)
        self.key = _header_setting(self.key_variable)
        needs_key = key_variable or base.host in _KEY_VARIABLES
        if needs_key and not self.key and base.host not in _LOOPBACK:
            raise _missing_key(key_variable or _KEY_VARIABLES[base.host], base.host)

        gets_openai_key = bool(self.key) and self.key_variable == _OPENAI_KEY
        self._account_headers = {}
        if gets_openai_key or self.is_openai or _stands_in_for_openai(base):
            self._account_headers = _account_headers()
        self.headers = httpx.Headers({"Authorization": f"Bearer {self.key or 'EMPTY'}"})
        self.headers.update(self._account_headers)

    async def guard_redirect(self, request: httpx.Request) -> None:
        """Take the credentials off a request that was redirected to another server."""
        is_upgrade_to_https = request.url == self.url.copy_with(scheme="https")
        if _origin(request.url) != _origin(self.url) and not is_upgrade_to_https:
            for name in self.headers:
                request.headers.pop(name, None)

    def without_key(self, text: str) -> str:
        """Hide the key in a model's reply."""
        if len(self.key) < _SHORTEST_SECRET:
            return text
        return text.replace(self.key, "[key]")

    def without_credentials(self, text: str) -> str:
        """Hide the key and the account's headers in an error, since servers may repeat them."""
        for value in self._account_headers.values():
            if len(value) >= _SHORTEST_SECRET:
                text = text.replace(value.removeprefix("Bearer "), "[header]")
        return self.without_key(text)


def _checked_url(text: str, name: str) -> httpx.URL:
    # The message does not repeat the URL, which may hold a password.
    advice = f"{name} must look like http://127.0.0.1:8000/v1: check its scheme, host and port."
    try:
        url = httpx.URL(text)
    except (ValueError, httpx.InvalidURL):
        raise InputError(advice) from None
    has_valid_port = url.port is None or 0 < url.port < 2**16
    if url.scheme not in ("http", "https") or not url.host or not has_valid_port:
        raise InputError(advice)
    return url


def _default_key_variable(url: httpx.URL, usual_key_variable: str) -> str:
    """Return the first variable that is set and whose key may go to `url`, or "" if none is."""
    allowed = []
    if url.host in _KEY_VARIABLES:
        allowed.append(_KEY_VARIABLES[url.host])
    if _stands_in_for_openai(url):
        allowed.append(_OPENAI_KEY)
    if url.host in _LOOPBACK:
        allowed.append(usual_key_variable)
    return next(filter(_setting, allowed), "")


def _missing_key(variable: str, host: str) -> InputError:
    # What does not look like a variable's name may be a pasted key, and is not repeated.
    name = variable if variable.isupper() else "The key variable (give its name, not the key)"
    return InputError(f"{name} is not set. It must hold the key for {host}.")


def _stands_in_for_openai(url: httpx.URL) -> bool:
    """Say whether `OPENAI_BASE_URL` names the server of `url`."""
    try:
        return _origin(url) == _origin(httpx.URL(_setting("OPENAI_BASE_URL")))
    except (ValueError, httpx.InvalidURL):
        return False


def _origin(url: httpx.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port


def _account_headers() -> dict[str, str]:
    """Return the headers that the environment sets for an OpenAI account."""
    headers = {}
    for name, variable in _ACCOUNT_HEADERS.items():
        if _setting(variable):
            headers[name] = _header_setting(variable)
    for line in _setting("OPENAI_CUSTOM_HEADERS").splitlines():
        name, colon, value = line.partition(":")
        if colon:
            _check_header_text(name.strip() + value.strip(), "OPENAI_CUSTOM_HEADERS")
            headers[name.strip()] = value.strip()
    return headers


def _header_setting(variable: str) -> str:
    """Return the value of a variable that is to be sent in a header."""
    value = _setting(variable)
    _check_header_text(value, variable)
    return value


def _check_header_text(text: str, variable: str) -> None:
    if not (text.isascii() and text.isprintable()):
        raise InputError(f"{variable} holds characters that no key has.")


def _setting(variable: str) -> str:
    return os.environ.get(variable, "").strip()
