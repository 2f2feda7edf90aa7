"""A table comes back as it came, with two more columns."""

import csv
import datetime
import decimal
import io
import json
import os
import re
import signal
import zipfile

import openpyxl
import pandas
import pyarrow
import pyarrow.parquet
import pytest
from openpyxl.chart import BarChart, Reference
from openpyxl.styles import Font

from guessgym import DataWarning, InputError, read_table
from guessgym.data.tables import read_grid
from guessgym.data.tables.original import NewColumn
from guessgym.data.tables.writing import check_writable, write_table
from guessgym_train import Guesser
from samples import ROOT, write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore::guessgym.DataWarning")
EXPORT = ROOT / "tests/released/8d63f24/export"
SHEET = "xl/worksheets/sheet1.xml"


def labelled(source, out=None, label="ž", column="text", encoding=None, write=write_table):
    """Gives `label` to each row that has a text."""
    table, out = read_grid(source, [column], encoding), out or source
    filled = [row.value(column) not in (None, "") for row in table.rows]
    added = [
        NewColumn("guess", str, [label if has else None for has in filled]),
        NewColumn("confidence", float, [0.5 if has else None for has in filled]),
    ]
    write(out, table, added)
    return out


def saved(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def parts(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def edit_sheet(path, edit):
    old = parts(path)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in old.items():
            archive.writestr(name, edit(content.decode()) if name == SHEET else content)


def workbook(path, *rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(path)
    return book


def values(path, **options):
    return [list(row) for row in openpyxl.load_workbook(path, **options).worksheets[0].values]


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        (
            "a.csv",
            '\ufeffsep=;\r\nMay, "all"\r\n\r\nid;"Text"\r\n007;"a;\n""b"""\r\n\r\n8\r\n9; c ;;',
            '\ufeffsep=;\r\nMay, "all"\r\n\r\nid;"Text";guess;confidence\r\n'
            '007;"a;\n""b""";ž;0.5\r\n\r\n8;;;\r\n9; c ;ž;0.5',
        ),
        ("a.csv", "text;n\na;1,5\n", "text;n;guess;confidence\na;1,5;ž;0,5\n"),
        ("a.csv", "text|n\ra|1\r", "text|n|guess|confidence\ra|1|ž|0.5\r"),
        ("a.csv", "text\tn\na\t1\n", "text\tn\tguess\tconfidence\na\t1\tž\t0.5\n"),
        ("a.csv", 'text\na, b\n"c"\n', 'text,guess,confidence\n"a, b",ž,0.5\n"c",ž,0.5\n'),
        ("a.csv", "text,,\na, b,\n", "text,,,guess,confidence\na, b,,ž,0.5\n"),
        ("a.csv", "text,n\n", "text,n,guess,confidence\n"),
        (
            "a.tsv",
            'text\tn\n"a\t1\nb"\t2\n',
            'text\tn\tguess\tconfidence\n"a\t1\tž\t0.5\nb"\t2\tž\t0.5\n',
        ),
        (
            "a.jsonl",
            '\ufeff{"n":1.10,"text":"\\ud83d"}\r\n\r\n{ }\r\n',
            '\ufeff{"n":1.10,"text":"\\ud83d", "guess": "ž", "confidence": 0.5}\r\n\r\n'
            '{"guess": null, "confidence": null}\r\n',
        ),
    ],
)
def test_a_text_file_keeps_its_layout(name, before, after, tmp_path):
    assert labelled(saved(tmp_path / name, before)).read_bytes().decode() == after


def test_a_file_without_a_header_gets_none(tmp_path):
    source = saved(tmp_path / "a.csv", "1;a\n2;b\n")
    assert labelled(source, column="2").read_text("utf-8") == "1;a;ž;0.5\n2;b;ž;0.5\n"


@pytest.mark.parametrize(
    ("mark", "encoding", "declared"),
    [
        ("", "cp1250", "Windows-1250"),
        ("", "iso8859-2", "iso8859-2"),
        ("", "utf-8", "utf-8-sig"),
        ("\ufeff", "utf-8", "utf-8"),
        ("", "utf-16-le", "utf-16-le"),
        ("\ufeff", "utf-16-be", None),
        ("\ufeff", "utf-16-be", "UTF16"),
        ("\ufeff", "utf-32-le", "UTF-32"),
        ("\ufeff", "utf-8", "cp1250"),
    ],
)
def test_the_encoding_is_kept(mark, encoding, declared, tmp_path):
    source = saved(tmp_path / "a.csv", f"{mark}n,text\n1,hořké třešně\n".encode(encoding))
    expected = f"{mark}n,text,guess,confidence\n1,hořké třešně,ž,0.5\n"
    assert labelled(source, encoding=declared).read_bytes() == expected.encode(encoding)


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_another_encoding_can_be_asked_for(name, tmp_path):
    table = read_grid(saved(tmp_path / "in.csv", "\ufefftext\r\nhořké\r\n"), ["text"])
    write_table(tmp_path / name, table, [NewColumn("guess", str, ["ž"])], "cp1250")
    assert (tmp_path / name).read_text("cp1250").replace("\t", ",") == "text,guess\nhořké,ž\n"


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_no_text_becomes_a_formula_in_csv(name, tmp_path):
    saved(tmp_path / "a.csv", 'text,n\n"=A1,2",-1.5\n')
    write_jsonl(tmp_path / "a.jsonl", [{"text": "=A1,2", "n": -1.5}])
    with pytest.warns(DataWarning, match="before 2 cells"):
        out = labelled(tmp_path / name, tmp_path / "o.csv", label='@"b"')
    row = list(csv.reader(io.StringIO(out.read_text("utf-8"))))[1]
    assert row == ["'=A1,2", "-1.5", '\'@"b"', "0.5"]


def test_a_workbook_keeps_all_that_it_had(tmp_path):
    path, day = tmp_path / "w.xlsx", datetime.datetime(2024, 5, 1)
    book = workbook(path, ["May"], [], ["day", "Text"], [day, '="a"&"b"'], [], [None, "c", "note"])
    sheet = book.active
    sheet.merge_cells("A1:H1")
    sheet["C3"].font = sheet["D4"].font = sheet["G4"].font = sheet["B90"].font = Font(bold=True)
    sheet.auto_filter.ref = "A3:B6"
    chart = BarChart()
    chart.add_data(Reference(sheet, 1, 4, 1, 6))
    sheet.add_chart(chart)
    book.create_sheet("Totals")["A1"] = "=COUNTA(Sheet!B:B)"
    book.save(path)
    edit_sheet(path, lambda xml: re.sub(r'(r="B4")(.*?)<v ?/>', r'\1 t="str"\2<v>ab</v>', xml))
    path.chmod(0o640)
    before = parts(path)
    assert len(read_grid(path, ["text"]).rows) == 3

    with pytest.warns(DataWarning, match="outside the sheet's filter"):
        labelled(path, label="=1<2")

    assert {**parts(path), SHEET: b""} == {**before, SHEET: b""}
    assert path.stat().st_mode & 0o777 == 0o640
    assert [row[:5] for row in values(path, data_only=True, read_only=True)[2:6]] == [
        ["day", "Text", None, "guess", "confidence"],
        [day, "ab", None, "=1<2", 0.5],
        [None] * 5,
        [None, "c", "note", "=1<2", 0.5],
    ]
    sheet = openpyxl.load_workbook(path).active
    assert (sheet["A1"].value, sheet["B4"].value, sheet["D4"].data_type) == ("May", '="a"&"b"', "s")
    assert sheet["E3"].font.bold and sheet["G4"].font.bold and str(sheet.merged_cells) == "A1:H1"


@pytest.mark.parametrize(
    "edit",
    [
        lambda xml: re.sub(r' r="\w+"', "", xml),
        lambda xml: re.sub(r"<(/?)(?=\w)", r"<\1x:", xml).replace("xmlns=", "xmlns:x="),
        lambda xml: xml.replace("><", ">\n<").replace('"', "'"),
    ],
    ids=["no places", "prefixes", "indented"],
)
def test_sheets_as_other_programs_write_them(edit, tmp_path):
    workbook(path := tmp_path / "w.xlsx", ["text", "n"], ["a"], ["b", 2])
    edit_sheet(path, edit)
    assert values(labelled(path))[1:] == [["a", None, "ž", 0.5], ["b", 2, "ž", 0.5]]


def test_new_cells_go_past_merged_cells_and_formulas_without_a_result(tmp_path):
    book = workbook(path := tmp_path / "w.xlsx", ["text"], ["a", "=1+1"], ["b"])
    book.active.merge_cells("A3:C3")
    book.save(path)
    assert values(labelled(path))[1:] == [
        ["a", "=1+1", None, "ž", 0.5],
        ["b", None, None, "ž", 0.5],
    ]


def test_parquet_keeps_its_types(tmp_path):
    columns = {
        "text": pyarrow.array(["", None], pyarrow.large_string()),
        "at": pyarrow.array([1_700_000_000_123_456_789, None], pyarrow.timestamp("ns", "CET")),
        "id": pyarrow.array([2**64 - 1, 1], pyarrow.uint64()),
        "map": pyarrow.array([[("a", 1)], []], pyarrow.map_(pyarrow.string(), pyarrow.int8())),
        "price": pyarrow.array([decimal.Decimal("1.50"), None], pyarrow.decimal128(9, 2)),
        "kind": pyarrow.array(["a", "a"]).dictionary_encode(),
    }
    table = pyarrow.table(columns, metadata={"owner": "me"})
    pyarrow.parquet.write_table(table, path := tmp_path / "a.parquet", compression="zstd")
    after = pyarrow.parquet.ParquetFile(labelled(path))
    assert after.read().select(list(columns)).equals(table)
    assert after.schema_arrow.types[-2:] == [pyarrow.string(), pyarrow.float64()]
    assert after.schema_arrow.metadata == {b"owner": b"me"}
    assert after.metadata.row_group(0).column(0).compression == "ZSTD"


@pytest.mark.parametrize(("unit", "at"), [("ns", 10**18 + 1), ("us", 253_402_214_400 * 10**6)])
def test_parquet_keeps_the_timestamps_of_spark(unit, at, tmp_path):
    table = pyarrow.table({"text": ["a"], "at": pyarrow.array([at], pyarrow.timestamp(unit))})
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(table, path, use_deprecated_int96_timestamps=True)
    after = pyarrow.parquet.read_table(labelled(path), coerce_int96_timestamp_unit=unit)
    assert after["at"][0].value == at


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx", "parquet"])
def test_what_a_format_cannot_hold_is_written_as_text(suffix, tmp_path):
    record = {"text": "a\ud83d", "b\ud83d": {}, "c": [{"d": {}}], "e": 2**70, "f": ["\udc00"]}
    source = saved(tmp_path / "a.jsonl", json.dumps(record))
    [row] = read_table(labelled(source, tmp_path / f"o.{suffix}"), ["text"])
    texts = ["a\\ud83d", "{}", '[{"d": {}}]', str(2**70), '["\\udc00"]', "ž"]
    assert [row.text(name) for name in ("text", "b\\ud83d", "c", "e", "f", "guess")] == texts


@pytest.mark.parametrize("cell", ["a" * 40_000, ["a"] * 9000, "🍺" * 20_000, "\r" * 9000], ids=len)
def test_a_cell_too_long_for_xlsx_is_refused(cell, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "long": cell}])
    with pytest.raises(InputError, match="32,767 characters a cell, and row 2"):
        labelled(source, tmp_path / "o.xlsx", write=check_writable)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("a.csv", "koi8-r, has no 'š'"),
        ("o.xls", "must end in"),
        ("folder.csv", "a folder"),
        ("a.csv/o.xlsx", "cannot be written"),
    ],
)
def test_an_output_is_refused_before_the_model_loads(name, cause, tmp_path, cli):
    (run := tmp_path / "folder.csv").mkdir()
    saved(run / "guessgym.json", (EXPORT / "guessgym.json").read_bytes())  # and no weights
    source = saved(tmp_path / "a.csv", before := "text\nпиво\n".encode("koi8-r"))
    flags = ["-o", tmp_path / name, "--overwrite", "--encoding", "koi8-r"]
    status, _, errors = cli("predict", run, source, *flags)
    assert status == 2 and cause in errors and source.read_bytes() == before


@pytest.mark.slow
def test_half_an_emoji_is_labelled_and_names_stay_distinct(tmp_path, cli):
    source = saved(tmp_path / "a.jsonl", json.dumps({"text": "old goat \ud83d", "Guess": "mine"}))
    status, output, _ = cli("predict", EXPORT, source, "-o", out := tmp_path / f"{'o' * 250}.xlsx")
    assert status == 0 and "1 guessed" in output
    assert values(out)[0] == ["text", "Guess", "guess_2", "confidence"]


@pytest.mark.slow
def test_if_every_row_fails_nothing_is_written(tmp_path, cli):
    source = saved(tmp_path / "a.csv", before := "id,text\n1,\n2, \n")
    status, _, errors = cli("predict", EXPORT, source, "-o", source, "--overwrite")
    assert status == 1 and "2 failed" in errors and source.read_text("utf-8") == before


@pytest.mark.slow
def test_sigterm_leaves_no_partial_file(tmp_path, cli, monkeypatch):
    source = saved(tmp_path / "a.csv", before := "text\nold goat\n")
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGTERM))
    assert cli("predict", EXPORT, source, "-o", source, "--overwrite")[0] == 130
    assert list(tmp_path.iterdir()) == [source] and source.read_text("utf-8") == before


@pytest.mark.slow
def test_the_guesser_takes_a_column_and_no_table():
    guesser, texts = Guesser.load(EXPORT), ["old goat", None]
    frame = pandas.DataFrame({"text": texts}, dtype="string")
    arrow, expected = pyarrow.table({"text": texts}), [*guesser.predict(texts[:1]), None]
    assert guesser.predict(frame["text"]) == guesser.predict(arrow["text"]) == expected
    for table in (frame, frame.to_numpy(), frame.to_dict("list"), frame.to_dict("records"), arrow):
        with pytest.raises(TypeError, match="one column of texts"):
            guesser.predict(table)
