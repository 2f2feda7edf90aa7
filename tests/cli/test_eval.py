import json
import threading
import time
from collections import Counter

import numpy as np
import pytest

from guessgym.evaluation.statistics import estimate
from guessgym_train.runs.folder import RunFolder
from loopback import completion, failure, prompt_of
from samples import read_jsonl, write_jsonl
from tiny import save_tiny_model

KEY = "sk-test-0123456789"


def count_words(request, error=0):
    return f"<word_count>{len(prompt_of(request).split(chr(10))[-1].split()) + error}</word_count>"


@pytest.fixture
def evaluate(cli, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TEST_KEY", KEY)
    server.respond = count_words

    def run(*flags):
        status, output, errors = cli(
            "eval", "word_count", "-m", "m", "-b", server.url, "-k", "TEST_KEY", "--json", *flags
        )
        assert KEY not in output + errors
        return status, json.loads(output), errors

    return run


def test_flags_reach_the_server_and_metrics_have_intervals(evaluate, server):
    seen = Counter()

    def right_once(request):
        seen[prompt_of(request)] += 1
        return count_words(request, error=int(seen[prompt_of(request)] > 1))

    server.respond = right_once
    status, report, _ = evaluate(
        "-n", 8, "-r", 4, "-t", 99, "-T", 0.7, "-c", 1, "--env-args", {"seed": 1}
    )
    assert (status, report["errors"], report["rollouts"]) == (0, 0, 32)
    exact = report["metrics"]["exact_match_reward"]
    assert exact["low"] < exact["mean"] == 0.25 < exact["high"]
    assert {k: v["mean"] for k, v in report["pass_at_k"].items()} == {"1": 0.25, "2": 0.5, "4": 1}
    assert report["confusions"] and {"chance", "majority"} <= set(report["baselines"])
    assert {(r["max_tokens"], r["temperature"], r["_key"]) for r in server.requests} == {
        (99, 0.7, f"Bearer {KEY}")
    }


def test_calls_are_concurrent(evaluate, server):
    together = threading.Barrier(4, timeout=20)
    server.respond = lambda request: (together.wait(), count_words(request))[1]
    assert evaluate("-n", 4, "--max-retries", 0)[1]["metrics"]["reward"]["mean"] == pytest.approx(
        1.3
    )


@pytest.mark.parametrize(
    "bad",
    [
        failure(500, f"oops {KEY}"),
        (200, {"error": {"message": "upstream", "code": 502}}, {}),
        completion(""),
        (200, [], {}),
        "slow",
    ],
    ids=["500", "error in 200", "empty", "not a completion", "timeout"],
)
@pytest.mark.slow
def test_a_failed_call_is_an_error_and_resuming_pays_only_for_it(evaluate, server, bad, tmp_path):
    def fail_first(request):
        if prompt_of(request) != prompt_of(server.requests[0]):
            return count_words(request)
        return (time.sleep(2), "late")[1] if bad == "slow" else bad

    server.respond = fail_first
    status, report, _ = evaluate("-n", 3, "-s", "--max-retries", 1, "--timeout", 1)
    assert (status, report["errors"], len(server.requests)) == (1, 1, 4)
    assert report["metrics"]["exact_match_reward"]["mean"] == 1
    journal = tmp_path / report["saved_to"] / "rollouts.jsonl"
    journal.write_text(journal.read_text() + '{"id": "torn')
    server.respond = count_words
    status, report, _ = evaluate("-n", 3, "-s")
    assert (status, report["rollouts"], len(server.requests), len(read_jsonl(journal))) == (
        0,
        3,
        5,
        3,
    )
    assert not any(KEY in path.read_text() for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.slow
def test_retry_after_is_honoured(evaluate, server):
    server.respond = lambda r: (
        count_words(r) if server.requests[1:] else failure(429, "slow down", **{"Retry-After": 1})
    )
    assert evaluate("-n", 1)[0] == 0
    assert server.requests[1]["_time"] - server.requests[0]["_time"] >= 1


def test_a_bad_key_stops_at_once(evaluate, server):
    server.respond = lambda request: failure(401, f"Incorrect key {KEY}")
    status, report, errors = evaluate("-c", 2)
    assert (status, report["errors"], report["metrics"]) == (1, 20, {})
    assert "refused the key (TEST_KEY)" in errors and len(server.requests) <= 2


def test_an_openai_model_needs_its_key(cli):
    status, _, errors = cli("eval", "word_count", "-m", "gpt-4.1-mini")
    assert status == 2 and "OPENAI_API_KEY is not set" in errors


def test_compare_is_paired(evaluate, server, cli):
    evaluate("-o", "b")
    server.respond = lambda request: count_words(request, error=len(prompt_of(request)) % 2)
    first = evaluate("-o", "a", "-n", 15)[1]["metrics"]["exact_match_reward"]["mean"]
    report = json.loads(cli("compare", "a", "b", "--json")[1])
    difference = report["metrics"]["exact_match_reward"]
    assert (report["paired"], report["unpaired"]) == (15, 5)
    assert 0 < difference["low"] < difference["mean"] == pytest.approx(1 - first)
    assert "B - A" in cli("compare", "a", "b")[1]
    status, _, errors = cli("eval", "word_count", "-m", "other", "-b", server.url, "-o", "a")
    assert status == 2 and "another model" in errors


@pytest.mark.slow
def test_an_adapter_is_evaluated_on_its_own_split(trained_run, cli):
    report = json.loads(cli("eval", "CzechBeer-v0", "-m", trained_run, "--json")[1])
    stage = RunFolder(trained_run).read("summary.json")["stages"]["grpo"]
    assert {name: value["mean"] for name, value in report["metrics"].items()} == pytest.approx(
        stage
    )
    assert list(report["levels"]) == ["detailed", "short", "brief"]
    assert "pass@2" in cli("eval", "CzechBeer-v0", "-m", trained_run, "-r", 2, "-n", 3)[1]


@pytest.mark.parametrize("proportion", [True, False])
def test_intervals_cover_the_truth_when_a_rows_rollouts_are_alike(proportion):
    rng, clusters, covered = np.random.default_rng(0), np.repeat(np.arange(40), 6), 0
    for _ in range(400):
        values = rng.random(240) < rng.beta(0.3, 0.3, 40)[clusters]
        interval = estimate(values, clusters, proportion)
        covered += interval["low"] <= 0.5 <= interval["high"]
    assert 0.92 <= covered / 400 <= 0.98


def test_a_perfect_score_on_few_rows_is_not_certain():
    assert estimate([1] * 30, list("abcdefghij") * 3, True)["low"] == pytest.approx(
        0.722, abs=0.001
    )


@pytest.mark.parametrize(("count", "warned"), [(40, False), (50, True)])
def test_eval_says_what_to_raise_for_more_examples(count, warned, server, cli):
    flags = ["-m", "m", "-b", server.url, "-n", count, "-a", {"num_examples": 200}]
    said = cli("eval", "word_count", *flags)[2]
    assert ("eval has 40 examples. For more, raise num_examples" in said) == warned


@pytest.mark.filterwarnings("ignore::guessgym.DataWarning")
@pytest.mark.parametrize(("context", "limit"), [(8192, 512), (1024, 256)])
def test_an_untrained_model_gets_room_for_several_calls(context, limit, tmp_path, cli):
    model = save_tiny_model(tmp_path / "model", max_position_embeddings=context)
    tools = [{"type": "function", "function": {"name": "ring"}}]
    call = [{"name": "ring", "arguments": {}}]
    rows = [{"prompt": f"Ring {n}", "tools": tools, "answer": call} for n in range(5)]
    job = ["--dataset", write_jsonl(tmp_path / "rows.jsonl", rows), "--reward", "calls"]
    status, _, _ = cli("eval", *job, "-m", model, "-o", tmp_path / "saved")
    stored = json.loads((tmp_path / "saved/evaluation.json").read_text())
    assert (status, stored["settings"]["max_tokens"]) == (0, limit)
