"""Credentials from the environment go only to the servers that they are meant for."""

import pytest

from guessgym import InputError
from guessgym.clients.api import (
    OPENAI_URL,
    OPENROUTER_URL,
    ApiChat,
    CallError,
    openai_url,
    run_concurrently,
)
from guessgym.clients.endpoint import Endpoint
from loopback import Server, failure

ACCOUNT = {
    "authorization": "Bearer private-key",
    "openai-organization": "private-org",
    "openai-project": "private-project",
    "x-gateway": "private:header",
}
# Nothing is sent to this address: tests only look at the headers that it would get.
GATEWAY = "https://gateway.invalid/v1"


@pytest.fixture(autouse=True)
def account(monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", "private-key")
    monkeypatch.setenv("OPENAI_ADMIN_KEY", "private-admin")
    monkeypatch.setenv("OPENAI_ORG_ID", "private-org")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "private-project")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: private:header\n")
    monkeypatch.setenv("OPENROUTER_API_KEY", "router-key")
    monkeypatch.setenv("OTHER_KEY", "other-key")


def ask(url, key_variable=None, usual="OPENAI_API_KEY"):
    chat = ApiChat("m", url, key_variable, usual, 1, 10, 0)
    messages = [{"role": "user", "content": "?"}]
    run_concurrently(chat, [messages], lambda messages: chat.complete(messages, None, None))


def private(headers):
    return {name: value for name, value in headers.items() if "private" in value}


def test_the_base_url_variable_gets_the_call_and_the_account(server, monkeypatch):
    assert openai_url() == OPENAI_URL
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/?version=2")
    ask(openai_url(), usual="UNSET_KEY")
    [request] = server.requests
    assert request["_path"] == "/v1/chat/completions?version=2"
    assert private(request["_headers"]) == ACCOUNT


def test_a_malformed_base_url_variable_is_named(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "127.0.0.1:8000")
    with pytest.raises(InputError, match="OPENAI_BASE_URL must look like"):
        openai_url()


@pytest.mark.parametrize(
    ("key_variable", "usual", "key"),
    [
        ("OTHER_KEY", "OPENAI_API_KEY", "other-key"),
        (None, "OPENROUTER_API_KEY", "router-key"),
        (None, "UNSET_KEY", "EMPTY"),
    ],
)
def test_a_server_without_the_key_gets_nothing_of_the_account(
    server, monkeypatch, key_variable, usual, key
):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: private\nX-Gateway: private")
    ask(server.url, key_variable, usual)
    [request] = server.requests
    assert private(request["_headers"]) == {}
    assert request["_key"] == f"Bearer {key}"


@pytest.mark.parametrize(
    ("url", "key_variable", "base_url_variable", "expected"),
    [
        (OPENAI_URL, None, "", ACCOUNT),
        (OPENROUTER_URL, None, "", {}),
        (GATEWAY, None, "", {}),
        (GATEWAY, "OPENAI_API_KEY", "", ACCOUNT),
        (GATEWAY, None, GATEWAY, ACCOUNT),
        (GATEWAY, None, "https://gateway.invalid:8443/v1", {}),
        (GATEWAY.replace("https", "http"), None, GATEWAY, {}),
    ],
)
def test_which_remote_servers_would_get_the_account(
    monkeypatch, url, key_variable, base_url_variable, expected
):
    monkeypatch.setenv("OPENAI_BASE_URL", base_url_variable)
    assert private(Endpoint(url, key_variable, "OPENAI_API_KEY").headers) == expected


def test_a_redirect_to_another_server_takes_no_credentials_along(server):
    with Server() as other:
        server.respond = lambda request: (307, {}, {"Location": f"{other.url}/chat/completions"})
        ask(server.url)
    assert private(server.requests[0]["_headers"]) == ACCOUNT
    assert private(other.requests[0]["_headers"]) == {}


def test_an_error_that_repeats_the_headers_shows_none_of_them(server):
    server.respond = lambda request: failure(400, str(private(request["_headers"])))
    with pytest.raises(CallError, match="x-gateway") as raised:
        ask(server.url)
    assert "private" not in str(raised.value)


def test_the_address_that_is_saved_has_no_password_or_query():
    endpoint = Endpoint("http://ann:hunter@[::1]:8000/v1?key=hunter", None, "UNSET_KEY")
    assert endpoint.address == "http://[::1]:8000/v1"
