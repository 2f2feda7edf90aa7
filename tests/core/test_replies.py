"""Reading the answer out of a reply, and comparing it with a label."""

import pytest

from guessgym import read_answer
from guessgym.data.labels import label_key


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("I say <a> x </a>, I think.", "x"),
        ("<a>x</a><a>y</a>", "y"),
        ("<a>x</a><a>y", "x"),
        ("<a>w<a>x</a></a>", "x"),
        ("<a>x</a><think><a>y</a></think>", "x"),
        ("<think><a>y</a>", ""),
        ("<a>x</a><think><a>y</a>", "x"),
        ("<a>y</a></think>no tag", ""),
        ("<a>y</a></think><a>x</a>", "x"),
        ("<a>x</a><a> </a>", ""),
        ("</a>x<a>", ""),
    ],
)
def test_the_answer_is_the_last_complete_tag_outside_reasoning(reply, answer):
    assert read_answer(reply, "a") == answer


def test_a_reply_past_the_limit_holds_no_answer():
    assert read_answer(" " * 8_000_000 + "<answer>x</answer>") == ""


@pytest.mark.parametrize(
    "spelling", ["KRUSOVICE", "Krus\u030covice", " kru_šo-vice! ", "**Krušovice**"]
)
def test_spellings_match(spelling):
    assert label_key(spelling) == label_key("Krušovice")


@pytest.mark.parametrize(
    "pair", [("-1", "1"), ("1.5", "15"), ("C++", "C#"), ("A-", "A"), ("👍", "👎"), ("-", "?")]
)
def test_labels_that_differ_in_a_sign_stay_apart(pair):
    assert label_key(pair[0]) != label_key(pair[1])
