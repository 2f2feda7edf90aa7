"""The parts of a confidence that need no model: Platt's scaling, the scope's edges, and words."""

import numpy as np
import pytest

from guessgym_train.predict.confidence import Platt, calibration_error
from guessgym_train.predict.scope import Likeness, Scope
from guessgym_train.predict.words import has_words, is_mostly_capitalised


def in_scope(scope, text, cosine, distance):
    return scope.in_scope(Likeness(np.array([cosine]), np.array([distance])), [text])[0]


def test_calibration_mends_overconfidence():
    rng = np.random.default_rng(0)
    odds = rng.normal(1.5, 1.5, 4000)
    shares = 1 / (1 + np.exp(-3 * odds))
    right = rng.random(4000) < 1 / (1 + np.exp(-odds))
    fitted = Platt.fit(shares[:400], right[:400], np.ones(400))
    mended = fitted.scaled(shares[400:])
    assert calibration_error(mended, right[400:]) < 0.04 < calibration_error(shares, right)


def test_a_few_odd_rows_do_not_let_in_a_text_without_likeness():
    scope = Scope(0, 0, "").fitted(np.array([0.4] * 13 + [0.0] * 3))
    assert in_scope(scope, "Peru", 0.0, 1) < 0.1 < 0.99 < in_scope(scope, "My bill", 0.4, 1)


def test_a_far_text_needs_more_likeness_and_words():
    scope = Scope(0, 0, "", usual=0.4, spread=0.25)
    assert in_scope(scope, "ok", 0.1, 2) < 0.01 < 0.8 < in_scope(scope, "Is it ok?", 0.1, 1)
    assert in_scope(scope, "-", 0.3, 2) == 0 < 0.9 < in_scope(scope, "refund", 0.3, 2)


def test_a_bare_number_is_in_scope_only_if_train_has_such_texts():
    assert in_scope(Scope(0, 0, "", 0.4, 0.1, needs_words=True), "12345", 0.5, 1) == 0
    assert in_scope(Scope(0, 0, "", 0.4, 0.1, needs_words=False), "12345", 0.5, 2) > 0.99


@pytest.mark.parametrize(
    "text", ["-", "?", "#N/A", "4.90", "2024-05-01", "😀", "HTTPS://a.org/x?y=1", "me@shop.com"]
)
def test_texts_without_words(text):
    assert not has_words(text)


@pytest.mark.parametrize("text", ["ok", "好", "请看https://a.org", "see www.a.org", "नमस्ते"])
def test_texts_with_words(text):
    assert has_words(text)


def test_only_unusual_capitals_count():
    assert all(
        map(is_mostly_capitalised, ["HELP", "I was CHARGED TWICE", "Where Is It?", "ŽÁDOST"])
    )
    assert not any(map(is_mostly_capitalised, ["Help", "Do you accept PayPal?", "好", "-", ""]))
