"""What the errors of each service do to a call, and to an evaluation."""

import asyncio
import json
import time

import pytest

from guessgym.clients import retries
from guessgym.clients.api import ApiChat, CallError, ServiceError, run_concurrently
from guessgym.clients.error_replies import Cause, ErrorReply
from guessgym.clients.waits import seconds_to_wait
from loopback import failure, prompt_of

QUESTION = [{"role": "user", "content": "?"}]


def error(message="no", **fields):
    return {"error": {"message": message, **fields}}


def through_gateway(body):
    return error("Provider returned error", metadata={"raw": json.dumps(body)})


def gemini_quota(period):
    violation = {"quotaId": f"GenerateRequestsPer{period}PerProjectPerModel-FreeTier"}
    details = [{"violations": [violation]}, {"retryDelay": "19s"}]
    return [error("You exceeded your current quota", code=429, details=details)]


def rate_limit(seconds):
    headers = {"X-RateLimit-Reset": str(int((time.time() + seconds) * 1000))}
    return 429, error("Rate limit exceeded", code=429, metadata={"headers": headers}), {}


FLAGGED = error(code=403, metadata={"reasons": ["violence"], "flagged_input": "Key limit exceeded"})
TOO_LONG = error(code="context_length_exceeded")
ERRORS = {
    Cause.MODERATED: [
        (403, FLAGGED),
        (400, error(code="invalid_prompt")),
        (400, through_gateway(error(code="invalid_prompt"))),
        (400, error("Output blocked by content filtering policy", type="invalid_request_error")),
    ],
    Cause.CONTEXT_EXCEEDED: [
        (400, TOO_LONG),
        (400, through_gateway(TOO_LONG)),
        (400, error("This endpoint's maximum context length is 8192 tokens.", code=400)),
        (400, {"object": "error", "message": "This model's maximum context length is 64 tokens."}),
        (400, error("The prompt (length 90) is longer than the maximum model length of 64.")),
        (400, error(type="exceed_context_size_error")),
        (500, error("the request exceeds the available context size, try increasing it")),
        (400, {"error": "the input length exceeds the context length"}),
        (400, error("prompt is too long: 213462 tokens > 200000 maximum")),
        (400, [error("The input token count (9) exceeds the maximum number of tokens allowed")]),
    ],
    Cause.BAD_KEY: [
        (401, "Unauthorized"),
        (400, [error("API key not valid. Please pass a valid API key.")]),
        (400, [error(details=[{"reason": "API_KEY_INVALID"}])]),
    ],
    Cause.NO_CREDIT: [
        (403, error("Key limit exceeded. Manage it in your settings.", code=403)),
        (400, error("Your credit balance is too low to access the Anthropic API.")),
        (429, error("Rate limit exceeded: free-models-per-day-high-balance.", code="429")),
        (429, gemini_quota("Day")),
    ],
    Cause.UNKNOWN_MODEL: [
        (400, error("a/b is not a valid model ID", code=400)),
        (400, error("invalid model ID")),
        (400, error("model 'b' not found")),
        (404, {"detail": "Not Found"}),
    ],
    Cause.UNSUPPORTED: [
        (400, error("library/gemma3:1b does not support tools")),
        (400, error('"auto" tool choice requires --enable-auto-tool-choice to be set')),
        (500, error("tools param requires --jinja flag")),
        (403, error(code="unsupported_country_region_territory")),
    ],
    Cause.RATE_LIMITED: [
        (429, gemini_quota("Minute")),
        (429, error("Limit on tokens per day. Please try again in 1m2s.")),
        (429, error("Too many tokens a minute: reduce the length of the messages.")),
    ],
    Cause.TEMPORARY: [(529, error("Overloaded")), (503, error("Loading model")), (502, "<html>")],
    Cause.BAD_REQUEST: [
        (429, error("Request too large for gpt-4o on tokens per min (TPM)")),
        (400, error("Failed to parse input")),
        (400, None),
    ],
}


@pytest.mark.parametrize(
    ("cause", "status", "body"),
    [(cause, *example) for cause, examples in ERRORS.items() for example in examples],
)
def test_the_cause_of_each_error(cause, status, body):
    assert ErrorReply.of(body, {}, status).cause({"messages": QUESTION}) is cause


def test_a_row_that_an_error_quotes_is_not_taken_for_its_cause():
    ticket = "My credit balance is too low"
    reply = ErrorReply.of(error(f"Invalid input: {ticket}"), {}, 400)
    assert reply.cause({"messages": [{"role": "user", "content": ticket}]}) is Cause.BAD_REQUEST


@pytest.mark.parametrize(
    ("status", "headers", "message", "seconds"),
    [
        (503, {"Retry-After": "7"}, "", 7),
        (503, {"Retry-After": "Fri, 15 Jan 2027 08:00:30 GMT"}, "", 30),
        (429, {"X-RateLimit-Reset": 1_800_000_030_000}, "", 30),
        (429, {"x-ratelimit-reset": "1800000030"}, "", 30),
        (429, {"x-ratelimit-reset": "30"}, "", 30),
        (429, {}, "Please try again in 7m12.5s.", 432.5),
        (429, {}, "Please try again in 250ms.", 0.25),
        (429, {}, "Please retry after 20 seconds.", 20),
        (429, {}, "[{'retryDelay': '19s'}]", 19),
        (429, {"Retry-After": "nan", "X-RateLimit-Reset": "1700000000"}, "", None),
        (500, {"X-RateLimit-Reset": "1800009000"}, "", None),
    ],
)
def test_how_long_a_service_asks_to_wait(monkeypatch, status, headers, message, seconds):
    monkeypatch.setattr(time, "time", lambda: 1_800_000_000)
    assert seconds_to_wait(status, headers, message) == seconds


@pytest.fixture
def sleeps(monkeypatch):
    """The seconds of each wait between tries, none of which is really waited."""
    seconds = []

    async def record(self, wait, error):
        seconds.append(wait)
        await asyncio.sleep(0)

    monkeypatch.setattr(retries.Retrier, "_sleep", record)
    return seconds


def call(server, times, concurrency=1, max_retries=4):
    """Make calls, and return each one's text or error."""
    chat = ApiChat("m", server.url, None, "UNSET_KEY", concurrency, 10, max_retries)
    results = []

    async def work(number):
        try:
            messages = [{"role": "user", "content": str(number)}]
            results.append((await chat.complete(messages, None, None)).content)
        except CallError as failed:
            results.append(failed)

    run_concurrently(chat, range(times), work)
    return results


def test_a_limit_that_resets_soon_is_waited_for(server, sleeps):
    server.respond = lambda request: "yes" if server.requests[1:] else rate_limit(200)
    assert call(server, 1) == ["yes"]
    assert sleeps == [pytest.approx(200, abs=30)]


def test_retries_after_a_limit_with_no_reset_span_a_minute(server, sleeps):
    server.respond = lambda request: failure(429, "Slow down")
    [result] = call(server, 1)
    assert isinstance(result, CallError)
    assert 60 <= sum(sleeps) <= 75


def test_a_call_keeps_its_retries_while_others_get_through(server, monkeypatch):
    others_done = asyncio.Semaphore(0)
    monkeypatch.setattr(retries.Retrier, "_sleep", lambda *_: others_done.acquire())
    chat = ApiChat("m", server.url, None, "UNSET_KEY", 2, 10, 1)
    limited = []

    def respond(request):
        if prompt_of(request) == "?" and len(limited) < 3:
            limited.append(request)
            return rate_limit(60)
        return "yes"

    async def work(patient):
        if patient:
            assert (await chat.complete(QUESTION, None, None)).content == "yes"
            return
        for times_limited in (1, 2, 3):
            while len(limited) < times_limited:
                await asyncio.sleep(0.001)
            await chat.complete([{"role": "user", "content": "other"}], None, None)
            others_done.release()

    server.respond = respond
    run_concurrently(chat, [True, False], work)
    assert len(server.requests) == 7


@pytest.mark.parametrize("status", [403, 429])
def test_a_service_that_turns_every_call_away_is_given_up(server, status):
    server.respond = lambda request: failure(status, "no")
    with pytest.raises(ServiceError, match=f"HTTP {status}"):
        call(server, 40, max_retries=0)
    assert len(server.requests) == 8


def test_forbidden_rows_do_not_stop_a_service_that_works(server):
    server.respond = lambda request: failure(403, "no") if server.requests[1:] else "yes"
    assert len(call(server, 12)) == 12


def test_a_call_that_waits_is_not_made_again_once_all_have_stopped(server):
    server.respond = lambda r: rate_limit(200) if prompt_of(r) == "0" else failure(401, "no")
    with pytest.raises(ServiceError, match="refused the key"):
        call(server, 40, concurrency=2)
    assert len(server.requests) == 2


@pytest.fixture
def evaluate(cli, server):
    def run(env, *flags):
        status, output, _ = cli("eval", env, "-m", "m", "-b", server.url, "--json", "-c", 1, *flags)
        return status, json.loads(output)

    return run


@pytest.mark.parametrize(
    "reply",
    [(403, FLAGGED, {}), (200, FLAGGED, {}), (400, error(code="invalid_prompt"), {})],
    ids=["OpenRouter", "inside a 200", "OpenAI"],
)
def test_a_moderated_row_is_scored_as_wrong(evaluate, server, reply):
    def respond(request):
        words = prompt_of(request).splitlines()[-1].split()
        return f"<word_count>{len(words)}</word_count>" if server.requests[1:] else reply

    server.respond = respond
    status, report = evaluate("word_count", "-n", 4)
    assert (status, report["errors"], report["refused"]) == (0, 0, 1)
    assert report["metrics"]["exact_match_reward"]["mean"] == 0.75


def test_an_episode_that_outgrows_the_context_is_truncated_and_saved(evaluate, server, tmp_path):
    server.respond = lambda request: (400, TOO_LONG, {}) if request["messages"][1:] else "500"
    flags = ["-a", {"largest": 1000}, "-n", 3, "-o", tmp_path / "saved"]
    for _ in range(2):
        status, report = evaluate("guessgym_examples.guess_number:GuessNumber", *flags)
        assert (status, report["errors"], report["rollouts"], report["truncated"]) == (0, 0, 3, 3)
        assert len(server.requests) == 6


def test_a_first_prompt_that_does_not_fit_is_left_out(evaluate, server):
    server.respond = lambda request: "1" if server.requests[1:] else (400, TOO_LONG, {})
    status, report = evaluate("word_count", "-n", 3)
    assert (status, report["errors"], report["rollouts"], report["unscored"]) == (0, 0, 2, 1)


def test_a_row_that_is_left_out_for_its_length_gets_a_warning(cli, server):
    server.respond = lambda request: "1" if server.requests[1:] else (400, TOO_LONG, {})
    errors = cli("eval", "word_count", "-m", "m", "-b", server.url, "-n", 2, "-c", 1)[2]
    assert "Left out 1 episodes whose prompt" in errors


@pytest.mark.parametrize(
    "reply",
    [
        failure(400, "m is not a valid model ID"),
        failure(403, "Key limit exceeded"),
        rate_limit(24 * 3600),
    ],
    ids=["model", "key", "limit"],
)
def test_one_call_is_enough_to_stop_an_evaluation(evaluate, server, reply):
    server.respond = lambda request: reply
    status, report = evaluate("word_count")
    assert (status, report["rollouts"], len(server.requests)) == (1, 0, 1)
