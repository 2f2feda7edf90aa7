"""How the API client takes each kind of reply."""

import asyncio

import pytest
from PIL import Image

from guessgym import DataWarning
from guessgym.clients.api import ApiChat, CallError, Completion, ServiceError
from loopback import completion, failure
from samples import write_jsonl


def error(status, message="no", **fields):
    return status, {"error": {"message": message, **fields}}, {}


@pytest.fixture
def ask(server):
    def run(calls=1):
        async def complete():
            chat = ApiChat("m", f"{server.url}/", None, "UNSET_KEY", 1, 10, 1)
            try:
                messages = [{"role": "user", "content": "?"}]
                return [await chat.complete(messages, 9, 0.0) for _ in range(calls)][-1]
            finally:
                await chat.close()

        return asyncio.run(complete())

    return run


@pytest.mark.parametrize(
    ("reply", "raised", "message"),
    [
        (failure(400, "image too large: maximum supported size"), CallError, "too large"),
        (failure(403, 'A rule of the firewall matched "Turkey"'), CallError, "Turkey"),
        (failure(400, "you wrote insufficient_quota, invalid_api_key"), CallError, "HTTP 400"),
        (error(400, "max_tokens is too large", param="max_tokens"), CallError, "too large"),
        (error(400, "Provider failed", metadata={"raw": "bad pixel"}), CallError, "bad pixel"),
        (error(403, code="invalid_api_key"), ServiceError, "refused the key"),
        (error(429, type="insufficient_quota"), ServiceError, "quota or credit"),
        (failure(402, "no credit"), ServiceError, "quota or credit"),
        (error(400, code="model_not_found"), ServiceError, "does not serve"),
    ],
)
def test_status_and_code_decide_whether_all_calls_stop(ask, server, reply, raised, message):
    server.respond = lambda request: reply
    with pytest.raises(raised, match=message):
        ask()
    assert len(server.requests) == 1


@pytest.mark.slow
def test_a_402_that_says_when_to_retry_is_waited_for(ask, server):
    busy = failure(402, "in-flight budget", **{"Retry-After": 1})
    server.respond = lambda request: "yes" if server.requests[1:] else busy
    assert ask().content == "yes"
    assert server.requests[1]["_time"] - server.requests[0]["_time"] >= 1


@pytest.mark.parametrize(
    "refusal",
    [
        lambda name: error(400, param=name, code="unsupported_parameter"),
        lambda name: failure(400, f"'{name}' is not supported with this model"),
    ],
    ids=["by code", "through a gateway"],
)
def test_refused_parameters_are_learnt_once(ask, server, refusal):
    server.respond = lambda request: next(
        (refusal(name) for name in ("max_tokens", "temperature") if name in request), "yes"
    )
    with pytest.warns(DataWarning, match="refuses temperature"):
        assert ask(calls=2).content == "yes"
    assert len(server.requests) == 4 and server.requests[-1]["max_completion_tokens"] == 9


def test_a_server_that_refuses_either_token_limit_is_not_asked_forever(ask, server):
    server.respond = lambda request: failure(400, "Unsupported: max_tokens, max_completion_tokens")
    with pytest.raises(CallError, match="Unsupported"):
        ask()
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    "reply",
    [
        completion(None, refusal="I cannot count to 5."),
        completion([{"type": "refusal", "refusal": "No."}]),
        completion("<answer>1</answer>", "content_filter"),
        error(400, code="content_filter"),
        failure(403, 'Flagged by moderation: "Turkey"'),
        completion(None, "SAFETY"),
        completion("", "refusal"),
        (200, {"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]}, {}),
    ],
)
def test_a_refusal_is_a_completion_without_an_answer(ask, server, reply):
    server.respond = lambda request: reply
    assert ask() == Completion("", refused=True) and len(server.requests) == 1


@pytest.mark.parametrize("thinking", ["hm", [{"type": "text", "text": "hm"}]])
def test_thinking_parts_are_reasoning(ask, server, thinking):
    parts = [{"type": "thinking", "thinking": thinking}, {"type": "text", "text": "yes"}]
    server.respond = lambda request: completion(parts)
    assert ask() == Completion("yes", "hm")


def test_a_refusal_fails_the_row_of_describe_and_levels(server, cli, tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "kozel.png")
    rows = write_jsonl(tmp_path / "in.jsonl", [{"brand": "Kozel", "description": "goat " * 30}])
    server.respond = lambda request: completion(None, refusal="No.")
    for command in (["describe", "--images-dir", tmp_path], ["levels", "--in", rows]):
        status, _, errors = cli(*command, "--out", tmp_path / command[0], "-b", server.url)
        assert status == 1 and "refused" in errors
    assert len(server.requests) == 2


def test_a_404_for_a_photo_names_both_causes(server, cli, tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "kozel.png")
    server.respond = lambda request: failure(404, "No endpoints found")
    status, _, errors = cli(
        "describe", "--images-dir", tmp_path, "--out", tmp_path / "out", "-b", server.url
    )
    assert status == 2 and "does not serve" in errors and "does not take images" in errors


@pytest.mark.parametrize(
    "url", ["http://127.0.0.1:80OO/v1", "http://127.0.0.1:99999/v1", "http://[::1/v1"]
)
def test_a_malformed_url_is_one_message(cli, url):
    status, _, errors = cli("eval", "word_count", "-m", "m", "-b", url)
    assert status == 2 and "base URL must look like" in errors
