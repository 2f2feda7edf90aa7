"""A table as people save it reads as a clean one, or is refused with the cause."""

import csv
import io
import json
import unicodedata
import warnings
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from guessgym import DataWarning, InputError, read_table

pytestmark = pytest.mark.filterwarnings("ignore::guessgym.DataWarning")
HEADER = ["brand", "description", "aliases"]
ROWS = [
    ["Bakalář", 'Black, "old" script;\nyear 1454', "Rakovnický; Černý"],
    ["Plzeň", "Red seal", ""],
]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


def delimited(rows, delimiter=",", newline="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=newline).writerows(rows)
    return text.getvalue()


def workbook(rows):
    book, data = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Beers")
    for row in rows:
        sheet.append(row)
    book.save(data)
    return data.getvalue()


def archive(name):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as parts:
        parts.writestr(zipfile.ZipInfo(name), "text")
    return data.getvalue()


def parquet():
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), data)
    return data.getvalue()


CLEAN = delimited([HEADER, *ROWS])
FILES = {
    "clean.csv": CLEAN.encode(),
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "crlf.csv": CLEAN.replace("\n", "\r\n").encode(),
    "joined.csv": b"".join(delimited([HEADER, row]).encode("utf-8-sig") for row in ROWS),
    "mac.csv": CLEAN.replace("\n", "\r").encode(),
    "utf16.txt": delimited([HEADER, *ROWS], "\t").encode("utf-16"),
    "utf16be.csv": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "czech-excel.csv": delimited([HEADER, *ROWS], ";", "\r\n").encode("utf-8-sig"),
    "decomposed.csv": unicodedata.normalize("NFD", CLEAN).encode(),
    "titled.csv": delimited(
        [["My beers; 2026"], [], HEADER, ROWS[0], ["", "", ""], ROWS[1], []]
    ).encode(),
    "untidy.csv": delimited(
        [[" Brand", "DESCRIPTION ", "Aliases", "", ""], *[[*r, "", ""] for r in ROWS]]
    ).encode(),
    "lines.jsonl": "\r\n\r\n".join(map(json.dumps, RECORDS)).encode("utf-8-sig"),
    "list.json": json.dumps(RECORDS, indent=2).encode(),
    "wrapped.json": json.dumps({"version": 1, "rows": RECORDS}).encode(),
    "sheet.xlsx": workbook([["My beers"], [], HEADER, *ROWS]),
    "table.parquet": parquet(),
}


def read(tmp_path, name, data, columns=("brand", "description")):
    (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return read_table(tmp_path / name, columns)


@pytest.mark.parametrize("name", FILES)
def test_a_file_as_people_save_it_reads_as_a_clean_one(tmp_path, name):
    rows = read(tmp_path, name, FILES[name])
    assert [(r.text("brand"), r.text("description"), r.items("aliases")) for r in rows] == [
        ("Bakalář", ROWS[0][1], ["Rakovnický", "Černý"]),
        ("Plzeň", "Red seal", []),
    ]


@pytest.mark.parametrize("ending", ["Total,45", "TOTAL:,1 234.5\n,\n", ",Grand total", "Celkem 2,"])
def test_a_closing_total_is_skipped_and_named(tmp_path, ending):
    with pytest.warns(DataWarning, match="line 4: skipped a closing row of totals"):
        rows = read(tmp_path, "a.csv", f"brand,description\na,20\nb,25\n{ending}")
    assert [row.text("brand") for row in rows] == ["a", "b"]


def test_a_sheet_loses_its_closing_total_too(tmp_path):
    data = workbook([HEADER[:2], ["a", 20], ["Total", "=SUM(B2:B2)"]])
    with pytest.warns(DataWarning, match="row 3: skipped"):
        assert len(read(tmp_path, "a.xlsx", data)) == 1


@pytest.mark.parametrize(
    "body", ["total,4\na,1", "a,1\nTotal,oil", "a,1\ntotal,4\nb,2\ntotal,5", "a,1\nSum 2 and 3,5"]
)
def test_a_row_that_is_only_like_a_total_stays(tmp_path, body):
    with warnings.catch_warnings(action="error"):
        rows = read(tmp_path, "a.csv", f"brand,description\n{body}")
    assert [",".join(row.cells.values()) for row in rows] == body.split("\n")


def test_a_nul_in_a_cell_does_not_make_the_file_binary(tmp_path):
    rows = read(tmp_path, "a.csv", "brand,description\na,padded\0\nb,plain\n")
    assert [row.text("brand") for row in rows] == ["a", "b"]


def test_stray_quotes_in_a_tsv_swallow_no_row(tmp_path):
    rows = read(tmp_path, "a.tsv", 'brand\tdescription\na\t"open\nb\tplain\nc\tclose"\n')
    assert [row.text("description") for row in rows] == ['"open', "plain", 'close"']


@pytest.mark.parametrize(
    ("delimiter", "written", "number"),
    [
        (";", "1,5", 1.5),
        (";", "1.234.567,5", 1234567.5),
        (";", "1 234,567", 1234.567),
        (",", '"1,234.5"', 1234.5),
        (";", "5,4E+08", 5.4e8),
        (",", "1.234", 1.234),
        (";", "1,234", 1.234),
        (";", "1234,567 $", 1234.567),
        (",", '"-$1,234,567"', -1234567),
    ],
)
def test_numbers_with_either_decimal_mark(tmp_path, delimiter, written, number):
    [row] = read(tmp_path, "a.csv", f"a{delimiter}b\nx{delimiter}{written}", ["a", "b"])
    assert row.number_in("b") == number


def test_an_ambiguous_number_is_refused(tmp_path):
    [row] = read(tmp_path, "a.csv", "a;b\nx;1.234", ["a", "b"])
    with pytest.raises(InputError, match=r"line 2: '1\.234'.*ambiguous"):
        row.number_in("b")


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        (
            "a.jsonl",
            '{"brand": "a", "description": "b"}\n{"brand": \n{"brand": 1}',
            "line 2: broken JSON",
        ),
        ("a.jsonl", '{"brand": "a", "description": "b"}\n"text"', "line 2: expected a JSON object"),
        ("a.csv", "brand,description\na,one,two", "line 2: more cells"),
        ("a.csv", 'brand,description\na,"open\nb,c', "line 2: a quote is not closed"),
        ("a.csv", "name,description\na,b", "no column 'brand'. Found: 'name'"),
        ("a.csv", "brand,Brand,description\na,b,c", "appears twice"),
        ("a.csv", "brand,description\n", "no rows"),
        ("a.csv", b"%PDF-1.7\nbrand,description\n", "not a table, but a PDF"),
        ("a.csv", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not a table"),
        ("a.db", b"SQLite format 3\0", "not a table"),
        ("a.xls", b"\xd0\xcf\x11\xe0", "not a table"),
        ("a.docx", archive("word/document.xml"), "not a table"),
        ("a.csv", "brand,description\nč,ř\n".encode() + b"a,\xf8", "line 3: not valid UTF-8"),
        ("a.jsonl", json.dumps({"brand": "a", "description": "x" * 10**6}), "over the limit"),
        ("a.parquet", b"PAR1 torn", "not a readable Parquet"),
        ("a.xlsx", b"PK\x03\x04 torn", "not a readable xlsx"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_names_its_cause(tmp_path, name, data, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, data)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as sparse:
        sparse.truncate(2**30 + 1)
    with pytest.raises(InputError, match="larger than the limit"):
        read_table(tmp_path / "huge.csv", ["a"])
