"""A graded reward is its own headline in every command, and no `success` is shown beside it."""

import io
import json

import pytest

from guessgym.evaluation.statistics import summarize
from guessgym.rollouts import Rollout
from samples import read_jsonl

pytestmark = pytest.mark.filterwarnings("ignore::guessgym.DataWarning")


@pytest.fixture(params=["game", "job"])
def graded(request, tmp_path):
    """The flags that name something with a constant reward, and that reward."""
    if request.param == "game":
        return ["user_envs:PaysALittle"], 0.01
    (tmp_path / "rows.csv").write_text("prompt\n" + "".join(f"Say {n}\n" for n in range(20)))
    (tmp_path / "pay.py").write_text("def most(completions): return [0.9] * len(completions)")
    return ["--dataset", tmp_path / "rows.csv", "--reward", f"{tmp_path}/pay.py:most"], 0.9


def test_eval_and_compare_show_the_mean_reward(graded, server, cli, tmp_path):
    flags, reward = graded
    flags += ["-m", "m", "-b", server.url, "-n", 4, "-r", 2, "-o", tmp_path / "saved"]
    report = json.loads(cli("eval", *flags, "--json")[1])
    assert report["success_metric"] == "reward"
    assert report["metrics"]["reward"]["mean"] == pytest.approx(reward)
    assert report["pass_at_k"] == {}
    for scores in (report["metrics"], *report["levels"].values(), *report["baselines"].values()):
        assert not {"success", "graded"} & set(scores)
    status, shown, _ = cli("eval", *flags)
    assert status == 0 and f"{reward:.3f}" in shown and "success" not in shown

    assert "success" in read_jsonl(tmp_path / "saved/rollouts.jsonl")[0]["metrics"]
    shown = cli("compare", tmp_path / "saved", tmp_path / "saved")[1]
    assert f"{reward:.3f}" in shown and "success" not in shown and "graded" not in shown


def test_audit_shows_the_mean_reward(graded, cli):
    flags, reward = graded
    status, output, _ = cli("audit", *flags, "--json")
    report = json.loads(output)
    assert (status, report["success_metric"]) == (0, "reward")
    assert report["policies"]["empty"]["reward"] == pytest.approx(reward)
    assert f"'empty' earns a reward of {reward:.3f}" in report["findings"][-1]["message"]
    assert '"success"' not in output


def test_play_shows_the_mean_reward(graded, cli, monkeypatch):
    flags, reward = graded
    monkeypatch.setattr("sys.stdin", io.StringIO("a\n" * 4))
    shown = cli("play", *flags, "-n", 2)[1]
    assert f"You played 2, for a mean reward of {reward:.3f}" in shown
    assert "Right" not in shown and "Not solved" not in shown


def test_only_a_guess_that_earns_nothing_is_a_confusion():
    rollouts = [
        Rollout(guess, guess, "all", "", "", guess, "7", reward, {})
        for guess, reward in [("6", 0.9), ("100", 0.0)]
    ]
    assert summarize(rollouts, "reward")["confusions"] == [
        {"answer": "7", "guess": "100", "count": 1}
    ]
