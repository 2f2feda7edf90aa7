"""Right answers in the forms that models write them."""

import time

import pytest

from guessgym import Example
from guessgym.registry import load_task
from samples import futurex_row, write_futurex

pytestmark = pytest.mark.filterwarnings("ignore::guessgym.DataWarning")
COLOURS = ["Red", "Blue", "Black and white"]
YES_OR_NO = "\\boxed{Yes} or \\boxed{No}"


def successes(task, example, answers):
    return {a: task.score(example, task.reply(a)).metrics[task.success_metric] for a in answers}


def futurex(folder, *question, **options):
    rows = [futurex_row("q", "Which?", *question, **options)]
    task = load_task("FutureXPast-v0", {"data_dir": write_futurex(folder, rows)})
    return task, task.examples("eval")[0]


def test_word_count():
    task = load_task("WordCount-v0", {})
    right, wrong = ["13.", "**13**", '"13".', "\\boxed{13}"], ["13.5", ".13", "-13", "13 or 14"]
    expected = dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)
    assert successes(task, Example("", "", "13"), expected) == expected
    assert successes(task, Example("", "", "1300"), ["1,300"]) == {"1,300": 1}


@pytest.mark.parametrize(
    ("gold", "options", "right", "wrong"),
    [
        (
            "['B']",
            COLOURS,
            ["**B**", "(B)", "B.", "B. Blue", "B) Blue.", "**B.** Blue", "B (Blue)", "Blue."],
            ["B. Red", "A. Blue", "B or C", "A B", "not B"],
        ),
        (
            "['A', 'C']",
            COLOURS,
            ["A and C", "**A**, **C**", "A; C.", "(A) & (C)", "Red and Black and white"],
            ["A", "A, B, and C"],
        ),
        ("['A']", ["AT&amp;T", "x"], ["AT&T", "A. AT&amp;T"], ["ATT"]),
        ("['Tom &amp; Jerry']", [], ["Tom & Jerry"], ["Tom"]),
        ("['Yes']", [], ["Yes.", "**Yes**"], ["Yes or No", "yes"]),
        ("[29]", [], ["$29.00", "29.", "$29$", "\\$29"], ["-29", "2,9", "29.5", "29 30"]),
        ("[-0.22]", [], ["−0.22", "-.22", "**-0.22**"], ["0.22"]),
        ("[9500]", [], ["9{,}500", "9\u202f500", "9\\,500"], ["9.500", "500"]),
        ("['x', 'y', 'z']", [], ["x, y and z.", "**x, y, z**"], ["x, z and y"]),
        ("[1, 2]", [], ["1,2"], ["1.2"]),
    ],
)
def test_futurex(tmp_path, gold, options, right, wrong):
    expected = dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)
    assert successes(*futurex(tmp_path, gold, options), expected) == expected


@pytest.mark.parametrize(
    ("gold", "options", "flawed"),
    [
        ("['A', 'D']", COLOURS, True),
        ("['Yes']", COLOURS, True),
        ("['A']", [], True),
        ("['Blue']", COLOURS, False),
        ("['Yes']", [], False),
    ],
)
def test_a_gold_answer_that_is_not_offered_is_a_flaw(tmp_path, gold, options, flawed):
    task, example = futurex(tmp_path, gold, options, boxed=YES_OR_NO)
    assert ("do not offer" in (task.flaw(example) or "")) == flawed


@pytest.fixture(scope="module")
def night_lights(task_arguments):
    task = load_task("NighttimeLights-v0", task_arguments["NighttimeLights-v0"])
    return lambda reply: task.score(Example("", "", "1200000000"), reply).metrics


@pytest.mark.parametrize(
    "answer",
    [
        *("1 200 000 000", "1.200.000.000", "1'200'000'000", "1\\,200\\,000\\,000"),
        *("1,20,00,00,000", "1.200.000.000,00", "1,2 billion", "1.2\xa0billion", "$1.2$ billion"),
        *("1.2 × 10⁹", "1.2 \\cdot 10^{9}", "1.2*10**9", "1.2E+09", "1.2 thousand million"),
        *("$1.2 billion (2016)", "1.2 billion USD in 2016.", "In 2016 1 200 million"),
        *("US$1.2bn", "_1.2 billion_", "1,200 million", "1.2-billion"),
    ],
)
def test_night_light_amounts(night_lights, answer):
    for reply in (answer, f"<answer>{answer}</answer>"):
        assert night_lights(reply) == {"accuracy": pytest.approx(1), "format": 1}


@pytest.mark.parametrize(
    "answer",
    [
        *("12.5,3", "1.2.3", "1 200 00", "1200 000 000", "1, 200, 000", "1/2 billion", "2^30"),
        *("\\frac{1}{2}", "1.2 × 10", "1.2e", "1 billion 200 million", "1.2 milliard", "12 crore"),
        *("12亿", "−1.2 billion"),
    ],
)
def test_no_part_of_an_unknown_number_is_scored(night_lights, answer):
    assert night_lights(answer) == {"accuracy": 0, "format": 0}


@pytest.mark.parametrize("unit", ["*", "1 ", "1,", "(", " ", "&#1", "111 ", "1e", "\\text"])
def test_a_long_odd_answer_is_wrong_and_quickly_read(night_lights, tmp_path, unit):
    task, example = futurex(tmp_path, "['B']", COLOURS)
    start = time.process_time()
    assert night_lights(unit * 100_000)["accuracy"] < 0.01
    assert task.score(example, task.reply(unit * 4_000)).metrics["exact_match"] == 0
    assert time.process_time() - start < 3
