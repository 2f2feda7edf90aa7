"""Slow envs wait side by side in an evaluation, and every env that is made is closed."""

import io

import pytest

from guessgym.evaluation.runner import evaluate
from guessgym.loader import open_game
from guessgym.play import replying
from user_envs import Counted, CountedAndSlow


@pytest.fixture(autouse=True)
def _fresh_counts(monkeypatch):
    monkeypatch.setattr(Counted, "open", 0)
    monkeypatch.setattr(CountedAndSlow, "most_waiting", 0)


def evaluated(**arguments):
    game = open_game("user_envs:CountedAndSlow", arguments)
    return evaluate(game, game.held_out(3), replying(lambda episode: "xyz"), batch=8)


def test_slow_steps_wait_side_by_side_and_give_the_same_results():
    quick = evaluated(seconds=0)
    CountedAndSlow.most_waiting = 0
    assert evaluated() == quick
    assert CountedAndSlow.most_waiting > 1
    assert Counted.open == 0


def test_envs_on_threads_are_closed_after_an_error():
    with pytest.raises(RuntimeError, match="the env broke") as _keeps_the_game_alive:
        evaluated(fails_on="xyz")
    assert Counted.open == 0


@pytest.mark.parametrize("command", ["eval", "audit", "play"])
def test_a_command_closes_its_envs_after_an_error(command, server, cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("a\n"))
    flags = ["-m", "m", "-b", server.url] if command == "eval" else []
    with pytest.raises(RuntimeError, match="the env broke") as _keeps_the_game_alive:
        cli(command, "user_envs:CountedAndFailing", *flags)
    assert Counted.open == 0
