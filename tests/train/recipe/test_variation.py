"""How train texts are varied each time that they are drawn."""

from statistics import fmean

import pytest

from guessgym.loader import open_game
from guessgym_train.recipe.practice.schedule import Schedule, Variation


@pytest.fixture(scope="module")
def game():
    return open_game("CzechBeer-v0", {})


def schedule_of(game, **variation):
    return Schedule(game, range(game.size("train")), seed=0, variation=Variation(**variation))


def share_left_out(game, cases):
    shares = []
    for case in cases:
        whole = game.example("train", case.position).text
        shares.append(1 - len((case.text or whole).split()) / len(whole.split()))
    return fmean(shares)


def test_word_dropout_rises_and_then_stays(game):
    schedule = schedule_of(game, word_dropout=0.6, rising_cases=600)
    shares = [share_left_out(game, schedule.take(200)) for _ in range(5)]
    assert shares == pytest.approx([0.1, 0.3, 0.5, 0.6, 0.6], abs=0.04)


def test_without_a_ramp_word_dropout_is_whole_from_the_start(game):
    cases = schedule_of(game, word_dropout=0.3).take(200)
    assert share_left_out(game, cases) == pytest.approx(0.3, abs=0.04)


def test_a_resumed_schedule_goes_on_with_the_same_texts(game):
    unbroken = schedule_of(game, word_dropout=0.6, rising_cases=100).take(150)
    resumed = schedule_of(game, word_dropout=0.6, rising_cases=100)
    resumed.skip_to(40)
    assert resumed.take(110) == unbroken[40:]
