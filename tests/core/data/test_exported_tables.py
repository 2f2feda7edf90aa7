"""Tables as other tools export them."""

import io
import zipfile
from collections import Counter

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from guessgym import DataWarning, InputError, read_table
from guessgym.data.tables import read_grid
from guessgym.registry import load_task
from samples import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::guessgym.DataWarning")
FAULTS = ROOT / "tests/faults"
TICKETS = {"billing": 5, "delivery": 5}


def labels_by_text(path, task="Classify-v0", **arguments):
    loaded = load_task(task, {"data_path": path, **arguments})
    return {e.text: e.answer for e in loaded.examples("train") + loaded.examples("eval")}


@pytest.fixture
def file(tmp_path):
    def write(data, name="a.csv"):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("name", "arguments", "counts"),
    [
        ("stray_quote.tsv", {}, {"pos": 3, "neg": 1}),
        ("headerless.csv", {"text_column": "3", "label_column": "1"}, {"2": 2, "3": 2}),
        ("fasttext.txt", {}, {"baking": 2, "knives": 2}),
        ("latin2.csv", {"encoding": "iso8859-2"}, {"pivo": 2, "víno": 2}),
        ("carriage.xlsx", {}, TICKETS),
        ("jira.csv", {"text_column": "Summary", "label_column": "Issue Type"}, TICKETS),
        ("doccano.jsonl", {}, TICKETS),
        ("unlabelled.csv", {}, TICKETS),
    ],
)
def test_an_export_loads_whole(name, arguments, counts):
    found = labels_by_text(FAULTS / name, **arguments)
    assert Counter(found.values()) == counts
    assert not any(mark in text for text in found for mark in ("_x000D_", "__label__", "\t", "ľ"))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("joined.csv", {}, "line 6: a second header"),
        ("headerless.csv", {}, 'no header.*text_column="2"'),
        ("headerless.csv", {"text_column": "4", "label_column": "1"}, "no column 4"),
        ("json_cell.csv", {}, "line 2: 'label' holds JSON"),
        ("labelstudio.json", {}, "nested inside 'data'"),
        ("repeated.parquet", {}, "unpacks to over the limit"),
        ("jira.csv", {"text_column": "Comment", "label_column": "Issue Type"}, "appears twice"),
        ("latin2.csv", {"encoding": "latin-22"}, "Unknown encoding"),
        ("latin2.csv", {"encoding": "utf-8"}, "not valid utf-8"),
        ("latin2.csv", {}, "line 2: not valid UTF-8"),
    ],
)
def test_a_refusal_names_the_cause(name, arguments, message):
    with pytest.raises(InputError, match=message):
        labels_by_text(FAULTS / name, **arguments)


def test_a_warning_counts_the_rows_without_a_label():
    with pytest.warns(DataWarning, match="Skipped 2 rows with no label"):
        labels_by_text(FAULTS / "unlabelled.csv")


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", "text,label\none,x\nText,LABEL\ntwo,y\n"),
        ("a.csv", '"text","label"\none,x\n\ufeff"text","label"\ntwo,y\n'),
        ("a.csv", "text,label\none,['x']\nskipped,[]\ntwo,y\n"),
        ("a.jsonl", '{"text": "?"}\n{"text": "one", "label": "x"}\n{"text": "two", "label": "y"}'),
        (
            "a.json",
            '[{"text": "one", "label": "x", "a": 1, "A": 2}, {"text": "two", "label": "y"}]',
        ),
        ("a.txt", "one __label__x\n\n__label__y , two\n"),
    ],
)
def test_other_shapes_of_two_rows(file, name, data):
    assert labels_by_text(file(data, name)) == {"one": "x", "two": "y"}


@pytest.mark.parametrize("header", ["v1,v2,,,", "v1,v2,Unnamed: 2,Unnamed: 3,Unnamed: 4"])
def test_spilled_text_is_rejoined(file, header):
    path = file((FAULTS / "spilled.csv").read_text().replace("v1,v2,,,", header))
    with pytest.warns(DataWarning, match="rejoined the text of 1 rows"):
        found = labels_by_text(path, "SpamDetection-v0")
    assert len(found) == 4 and found["Claim your prize now, Box 12, reply STOP to end"] == "spam"


def test_a_spill_that_moves_the_label_is_refused(file):
    with pytest.raises(InputError, match="line 2: more cells"):
        labels_by_text(file("text,label,\nhello, you,x\n"))


def test_a_quoted_tsv_cell_may_hold_tabs_and_lines(file):
    path = file('label\ttext\npy\t"if a:\n\tb()"\nen\t"one\ntwo"\n', "a.tsv")
    assert labels_by_text(path) == {"if a:\n\tb()": "py", "one\ntwo": "en"}


@pytest.mark.parametrize(
    ("data", "columns", "found"),
    [
        ("1,3,a\n2,1,b\n", ("3", "1"), {"a": "1", "b": "2"}),
        ("x;a, b\ny;c\nx;d\n", ("2", "1"), {"a, b": "x", "c": "y", "d": "x"}),
        ("id,2,1\n7,a,x\n8,b,y\n", ("2", "1"), {"a": "x", "b": "y"}),
    ],
    ids=["data that holds the numbers", "semicolons", "numbers as names"],
)
def test_columns_by_number(file, data, columns, found):
    assert labels_by_text(file(data), text_column=columns[0], label_column=columns[1]) == found


def test_a_header_read_as_a_row_is_reported(file):
    with pytest.warns(DataWarning, match="If this is a header"):
        labels_by_text(file("text,label\na,x\nb,x\n"), text_column="1", label_column="2")


def test_a_merged_label_counts_for_each_row(tmp_path):
    book = openpyxl.Workbook()
    for row in (["text", "label"], ["a", "x"], ["b"], ["c", "y"], ["d"], ["unlabelled"]):
        book.active.append(row)
    book.active.merge_cells("B2:B3")
    book.active.merge_cells("B4:B5")
    book.save(tmp_path / "a.xlsx")
    assert labels_by_text(tmp_path / "a.xlsx") == {"a": "x", "b": "x", "c": "y", "d": "y"}


@pytest.mark.parametrize("part", ["", "xl/worksheets/sheet1.xml", "xl/workbook.xml"])
def test_a_cut_workbook_is_one_error(file, part):
    whole, data = (FAULTS / "carriage.xlsx").read_bytes(), io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(whole)) as source, zipfile.ZipFile(data, "w") as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name)[: -200 if name == part else None])
    with pytest.raises(InputError, match="not a readable xlsx"):
        read_table(file(data.getvalue() if part else whole[:9000], "a.xlsx"), ["text"])


@pytest.mark.parametrize("depth", [200, 900, 5000])
def test_deep_json_is_one_error(file, depth):
    with pytest.raises(InputError, match="line 1: JSON nested over"):
        read_table(file('{"text": ' + "[" * depth + "]" * depth + "}", "a.jsonl"), ["text"])


@pytest.mark.parametrize("written", ["12.5,3", "1,2.5", "12 5", "1$2", "1.234,567.8"])
def test_a_malformed_number_is_refused(file, written):
    [row] = read_table(file(f"a;b\nx;{written}"), ["a", "b"])
    with pytest.raises(InputError, match="is not a number"):
        row.number_in("b")


def test_other_tasks_take_an_encoding(file):
    beers = file("brand,description\nŠerák,ležák\n".encode("iso8859-2"))
    arguments = {"dataset_path": beers, "encoding": "iso8859-2"}
    assert load_task("CzechBeer-v0", arguments).candidates == ["Šerák"]
    spam = file("text,label\nпривет,ham\n".encode("koi8-r"))
    assert list(labels_by_text(spam, "SpamDetection-v0", encoding="koi8-r")) == ["привет"]
    prose = file(" ".join(f"да{n}" for n in range(400)).encode("koi8-r"))
    task = load_task("WordCount-v0", {"text_path": prose, "encoding": "koi8-r"})
    assert task.examples("eval")[0].text.startswith("да")


def test_a_grid_keeps_every_row_column_and_cell(file):
    path = file('Id,Text, n,n,\n007,  hi ,1.0,"a\r\nb",\n\n,,,,\nId,Text, n,n,\n8, "x, y"\n')
    header, cells, rows, _ = read_grid(path, ["text"])
    assert header == ["Id", "Text", " n", "n", ""]
    assert cells == [
        ["007", "  hi ", "1.0", "a\r\nb", ""],
        [""] * 5,
        [""] * 5,
        header,
        ["8", "x, y", "", "", ""],
    ]
    assert [row.text("text") for row in rows] == ["hi", "", "", "Text", "x, y"]


def test_a_grid_of_one_column(file):
    path = file('text\n"a, b\nc"\n\nd, e\n')
    assert read_grid(path, ["text"])[1] == [["a, b\nc"], [""], ["d, e"]]
    assert read_grid(file("a, b\nc\n"), ["1"])[:2] == (["1"], [["a, b"], ["c"]])


def test_a_grid_of_each_other_format(file, tmp_path):
    cells = [[" a", "007"], [None, None], ["b", None]]
    book = openpyxl.Workbook()
    for row in (["Text", "n"], *cells):
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    table = pyarrow.table(list(map(list, zip(*cells, strict=True))), names=["Text", "n"])
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    file('{"Text": " a", "n": "007"}\n{}\n{"Text": "b"}', "a.jsonl")
    for name in ("a.xlsx", "a.parquet", "a.jsonl"):
        *grid, rows, _ = read_grid(tmp_path / name, ["text"])
        assert grid == [["Text", "n"], cells]
        assert [row.text("text") for row in rows] == ["a", "", "b"]
