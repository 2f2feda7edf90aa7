"""Tables in plain text: CSV, TSV and fastText's lines."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from guessgym.data.decoding import Decoded
from guessgym.data.tables.columns import Columns
from guessgym.data.tables.delimited_writing import lines_with_columns
from guessgym.data.tables.grid import (
    HEADER_SEARCH_LINES,
    Grid,
    Line,
    given_header,
    named_header,
    no_header,
)
from guessgym.data.tables.original import NewColumn, Original, new_cells
from guessgym.data.tables.rows import Table
from guessgym.errors import InputError
from guessgym.limits import MAX_ROW_CHARS

_DELIMITERS = "\t,;|"
_TEXT_LINE = re.compile(r"[^\r\n]++(?:\r\n?|\n)?|\r\n?|\n")
_FASTTEXT_LABEL = re.compile(r"(?<![^\s,])__label__([^\s,]+)[\s,]*")
_FASTTEXT_HEADER = Line(0, ["label", "text"])


def delimited_table(
    file: Path, decoded: Decoded, columns: Columns, verbatim: bool
) -> tuple[Table, Original | None]:
    text = decoded.text
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    start = text[:MAX_ROW_CHARS]
    heads = {
        delimiter: list(islice(_quoted(file, start, delimiter, False), HEADER_SEARCH_LINES))
        for delimiter in _DELIMITERS
    }
    if columns.numbers:  # no name shows which delimiter is the right one
        heads = dict(sorted(heads.items(), key=lambda head: -_regularity(head[1])))
    if columns.numbers == [1]:  # a plain list of texts, unless every line splits alike
        heads = {d: head for d, head in heads.items() if d == "\t" or _regularity(head) == 1}
    for find in (named_header, given_header):
        for delimiter, head in heads.items():
            if header := find(head, columns):
                quoting = delimiter != "\t" or not _has_stray_quotes(file, text, header)
                lines = _quoted(file, text, delimiter, True) if quoting else _unquoted(text)
                table = Grid(file, header, columns, delimiter).table(lines, verbatim)
                return table, _original(file, decoded, header, delimiter, quoting)
    first_line = start.lstrip().partition("\n")[0]
    if _FASTTEXT_LABEL.search(first_line) and not columns.missing(_FASTTEXT_HEADER.cells):
        return Grid(file, _FASTTEXT_HEADER, columns, " ").table(_fasttext(text), verbatim), None
    raise no_header(file, list(chain(*heads.values())), columns, "line")


def _original(
    file: Path, decoded: Decoded, header: Line, delimiter: str, quoting: bool
) -> Original:
    suffix, width = file.suffix.lower(), len(header.cells)
    if suffix not in (".csv", ".tsv", ".txt"):
        suffix = ".tsv" if delimiter == "\t" and width > 1 else ".csv"
    new_delimiter = "," if width == 1 and suffix == ".csv" else delimiter  # one column shows none

    def with_columns(numbers: Sequence[int], added: Sequence[NewColumn]) -> bytes:
        lines, cells = list(_text_lines(decoded.text)), new_cells(header.number, numbers, added)
        text = lines_with_columns(lines, cells, width, delimiter, quoting, new_delimiter)
        return decoded.encode_alike(text)

    return Original(suffix, with_columns)


def _regularity(head: list[Line]) -> float:
    """The share of lines that have the commonest number of cells, if that is more than one."""
    widths = [len(line.cells) for line in head if line.cells]
    commonest = max(widths, key=widths.count, default=0)
    return widths.count(commonest) / len(widths) if commonest > 1 else 0


def _text_lines(text: str) -> Iterator[str]:
    # `splitlines` also splits at form feeds, and `StringIO` copies at four bytes a character.
    return map(re.Match.group, _TEXT_LINE.finditer(text))


def _quoted(file: Path, text: str, delimiter: str, strict: bool) -> Iterator[Line]:
    source: list[str] = []

    def remembered() -> Iterator[str]:
        for line in _text_lines(text):
            source.append(line)
            yield line

    number = 1
    try:
        for cells in csv.reader(
            remembered(), delimiter=delimiter, strict=strict, skipinitialspace=True
        ):
            yield Line(number, cells, "".join(source), delimiter)
            number += len(source)
            source.clear()
    except csv.Error as error:
        raise InputError(
            f"{file}, line {number}: a quote is not closed or not doubled, or the row is over "
            f"{MAX_ROW_CHARS:,} characters ({error})."
        ) from None


def _unquoted(text: str) -> Iterator[Line]:
    for number, line in enumerate(_text_lines(text), 1):
        yield Line(number, line.rstrip("\r\n").split("\t"))


def _has_stray_quotes(file: Path, text: str, header: Line) -> bool:
    """Many TSV files know no quoting; read as CSV, a stray quote in one swallows the next rows."""
    if '"' not in text:
        return False
    width = len(header.cells)
    try:
        return any(_swallows_rows(line, width) for line in _quoted(file, text, "\t", True))
    except InputError:
        body = (line.cells for line in _unquoted(text) if line.number > header.number)
        if any(len(cells) < min(width, 2) and cells[0].strip() for cells in body):
            raise  # some cell does span lines
        return True


def _swallows_rows(line: Line, width: int) -> bool:
    """Whether a cell spans lines that hold tabs and mostly look like rows of their own."""
    if not any("\t" in cell for cell in line.cells) and len(line.cells) <= width:
        return False
    filled = [sum(bool(cell.strip()) for cell in own.cells) for own in _unquoted(line.source)]
    rows, others = sum(1 < count <= width for count in filled), filled.count(1)
    return rows > max(others, 1) and max(filled) <= width


def _fasttext(text: str) -> Iterator[Line]:
    for number, line in enumerate(_text_lines(text), 1):
        labels = _FASTTEXT_LABEL.findall(line)
        label = labels if len(labels) > 1 else "".join(labels)
        yield Line(number, [label, _FASTTEXT_LABEL.sub("", line.rstrip("\r\n"))])
