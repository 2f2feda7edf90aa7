"""A job's table as people save it, and its split."""

import copy
import json

import openpyxl
import pytest

from guessgym import DataWarning, InputError
from guessgym.jobs.rows import read_splits
from guessgym.task import fingerprints_of
from samples import write_jsonl

LINES = "".join(f"What is {n}?,{n}\n" for n in range(10))


def answers_in(path, **options):
    train, held_out = read_splits(str(path), None, None, {"answer": "right"}, **options)
    examples = sorted(train + held_out, key=lambda example: example.position)
    return copy.deepcopy([example.data.columns["answer"] for example in examples])


@pytest.mark.parametrize("header", ["question,answer", "QUESTION,ANSWER"])
def test_a_csvs_number_is_a_number_and_equals_the_reply_that_writes_it(header, tmp_path):
    (tmp_path / "a.csv").write_text(f"{header}\na,7\nb,1.5\n")
    seven, other = answers_in(tmp_path / "a.csv")
    assert ["7", "1.5", 7, 8, "7"] == [seven, other, seven, seven + 1, str(seven)]  # noqa: SIM300
    assert (seven != "7", seven != "8", seven in {7}) == (False, True, True)
    assert json.dumps([seven, other]) == "[7, 1.5]"


@pytest.mark.parametrize(
    ("cells", "read"), [(["1", "2", 3], "[1, 2, 3]"), (["07", 3], '["07", 3]')]
)
def test_a_sheets_numbers_saved_as_text_are_numbers(cells, read, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["question", "answer"])
    for cell in cells:
        book.active.append([f"{cell}?", cell])
    book.save(tmp_path / "a.xlsx")
    answers = answers_in(tmp_path / "a.xlsx")
    assert json.dumps(answers) == read and answers == list(map(str, cells))


def test_a_closing_total_is_no_prompt(tmp_path):
    (tmp_path / "a.csv").write_text(f"question,answer\n{LINES}Total,45\n")
    with pytest.warns(DataWarning, match="line 12: skipped a closing row"):
        assert answers_in(tmp_path / "a.csv") == list(range(10))


def test_nor_is_a_closing_fence(tmp_path):
    (tmp_path / "a.csv").write_text(f"```csv\nquestion,answer\n{LINES}```\n")
    assert answers_in(tmp_path / "a.csv") == list(range(10))


def test_the_encoding_can_be_named(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\na,sipariş\nb,x\n", "cp1254")
    assert answers_in(tmp_path / "a.csv", encoding="cp1254") == ["sipariş", "x"]


def split_of(tmp_path, prompts):
    table = write_jsonl(tmp_path / "a.jsonl", [{"prompt": prompt} for prompt in prompts])
    return read_splits(str(table), None, None, {})


def chat(system, user):
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]


def test_copies_of_a_prompt_stay_on_one_side_in_any_order(tmp_path):
    prompts = [form.format(n) for n in range(25) for form in ("Add {} up", "add\n{} up.")]
    prompts += [chat(system, f"Add {n} up") for n in range(25) for system in ("Be.", "Do.")]
    train, held_out = split_of(tmp_path, prompts)
    assert len(held_out) == 20
    assert {e.text.split()[1] for e in train}.isdisjoint(e.text.split()[1] for e in held_out)
    assert {e.id for e in split_of(tmp_path, prompts[::-1])[1]} == {e.id for e in held_out}


def test_questions_that_are_asked_in_the_system_message_are_no_copies(tmp_path):
    train, held_out = split_of(tmp_path, [chat(f"Letter {n}", "Sum it up.") for n in range(10)])
    assert (len(train), len(held_out)) == (8, 2)
    assert len({each for e in train + held_out for each in fingerprints_of(e)}) == 10


def test_copies_of_one_prompt_cannot_be_split(tmp_path):
    with pytest.raises(InputError, match="one prompt cannot be split"):
        split_of(tmp_path, ["Hi", "hi!"])
