"""Reading tables in plain text: CSV, TSV and fastText's lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path

from guessgym.data.decoding import Decoded
from guessgym.data.tables.columns import Columns
from guessgym.data.tables.delimited_writing import Layout, lines_with_columns
from guessgym.data.tables.grid import Grid
from guessgym.data.tables.header import (
    HEADER_SEARCH_LINES,
    Line,
    given_header,
    named_header,
    no_header,
)
from guessgym.data.tables.original import NewColumn, Original, Table, new_cells
from guessgym.errors import InputError
from guessgym.limits import MAX_ROW_CHARS

_DELIMITERS = "\t,;|"
_TEXT_LINE = re.compile(r"[^\r\n]++(?:\r\n?|\n)?|\r\n?|\n")
_FASTTEXT_LABEL = re.compile(r"(?<![^\s,])__label__([^\s,]+)[\s,]*")
_FASTTEXT_HEADER = Line(0, ["label", "text"])


def delimited_table(file: Path, decoded: Decoded, columns: Columns, verbatim: bool) -> Table:
    """Open a text file as a table. Its delimiter is the one under which it has the columns."""
    text = decoded.text
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    start = text[:MAX_ROW_CHARS]
    heads = _heads_by_delimiter(file, start, columns)
    found = _find_header(heads, columns)
    if not found:
        if _is_fasttext(start) and not columns.missing(_FASTTEXT_HEADER.cells):
            grid = Grid(file, _FASTTEXT_HEADER, columns, " ")
            return grid.table(_fasttext_lines(text), verbatim)
        raise no_header(file, list(chain(*heads.values())), columns, "line")

    delimiter, header = found
    quoting = delimiter != "\t" or not _has_stray_quotes(file, text, header)
    lines = _quoted_lines(file, text, delimiter) if quoting else _unquoted_lines(text)
    original = _original(file, decoded, header, Layout(len(header.cells), delimiter, quoting))
    return Grid(file, header, columns, delimiter).table(lines, verbatim, original)


def _heads_by_delimiter(file: Path, start: str, columns: Columns) -> dict[str, list[Line]]:
    """Return the file's first lines as each delimiter splits them, in the order to try them."""
    heads = {}
    for delimiter in _DELIMITERS:
        lines = _quoted_lines(file, start, delimiter, strict=False)
        heads[delimiter] = list(islice(lines, HEADER_SEARCH_LINES))
    if not columns.numbers:
        return heads

    # No name shows which delimiter is the right one, so the one that splits most evenly leads.
    regularity = {delimiter: _regularity(head) for delimiter, head in heads.items()}
    order = sorted(heads, key=lambda delimiter: -regularity[delimiter])
    if columns.numbers == [1]:  # a plain list of texts, unless every line splits alike
        order = [mark for mark in order if mark == "\t" or regularity[mark] == 1]
    return {delimiter: heads[delimiter] for delimiter in order}


def _regularity(head: Sequence[Line]) -> float:
    """Return the share of lines that have the commonest number of cells, or 0 if that is one."""
    widths = Counter(len(line.cells) for line in head if line.cells)
    if not widths:
        return 0
    [(width, count)] = widths.most_common(1)
    return count / widths.total() if width > 1 else 0


def _find_header(heads: Mapping[str, list[Line]], columns: Columns) -> tuple[str, Line] | None:
    """Return the delimiter and the header. One that the file has beats one that we would give."""
    for find in (named_header, given_header):
        for delimiter, head in heads.items():
            header = find(head, columns)
            if header:
                return delimiter, header
    return None


def _original(file: Path, decoded: Decoded, header: Line, layout: Layout) -> Original:
    suffix = file.suffix.lower()
    if suffix not in (".csv", ".tsv", ".txt"):
        suffix = ".tsv" if layout.delimiter == "\t" and layout.width > 1 else ".csv"
    new_delimiter = layout.delimiter
    if layout.width == 1 and suffix == ".csv":  # a single column shows no delimiter
        new_delimiter = ","

    def with_columns(row_numbers: Sequence[int], added: Sequence[NewColumn]) -> str:
        lines = list(_text_lines(decoded.text))
        cells = new_cells(header.number, row_numbers, added)
        return lines_with_columns(lines, cells, layout, new_delimiter)

    return Original(suffix, with_columns, decoded.encoding)


def _text_lines(text: str) -> Iterator[str]:
    # `splitlines` also splits at form feeds, and `StringIO` copies at four bytes a character.
    return map(re.Match.group, _TEXT_LINE.finditer(text))


def _quoted_lines(file: Path, text: str, delimiter: str, strict: bool = True) -> Iterator[Line]:
    """Parse the text as CSV, in which a quoted cell may span several lines."""
    consumed: list[str] = []

    def remembered_lines() -> Iterator[str]:
        for line in _text_lines(text):
            consumed.append(line)
            yield line

    reader = csv.reader(
        remembered_lines(), delimiter=delimiter, strict=strict, skipinitialspace=True
    )
    number = 1
    try:
        for cells in reader:
            yield Line(number, cells, "".join(consumed), delimiter)
            number += len(consumed)
            consumed.clear()
    except csv.Error as error:
        raise InputError(
            f"{file}, line {number}: a quote is not closed or not doubled, or the row is over "
            f"{MAX_ROW_CHARS:,} characters ({error})."
        ) from None


def _unquoted_lines(text: str) -> Iterator[Line]:
    """Parse the text as TSV in which a quote is a character like any other."""
    for number, line in enumerate(_text_lines(text), 1):
        yield Line(number, line.rstrip("\r\n").split("\t"))


def _has_stray_quotes(file: Path, text: str, header: Line) -> bool:
    """Tell whether a TSV file has quotes that are only text.

    Many TSV files know no quoting. Read as CSV, a stray quote in one swallows the next rows.
    """
    if '"' not in text:
        return False
    width = len(header.cells)
    try:
        return any(_swallows_rows(line, width) for line in _quoted_lines(file, text, "\t"))
    except InputError:
        body = (line for line in _unquoted_lines(text) if line.number > header.number)
        if width > 1 and any(_has_text_but_no_tab(line) for line in body):
            raise  # some cell does span lines, so the file is quoted, and wrongly
        return True


def _has_text_but_no_tab(line: Line) -> bool:
    return len(line.cells) == 1 and _filled_cells(line) == 1


def _swallows_rows(line: Line, width: int) -> bool:
    """Tell whether a cell spans lines that hold tabs and mostly look like rows of their own."""
    has_quoted_tab = any("\t" in str(cell) for cell in line.cells)
    if not has_quoted_tab and len(line.cells) <= width:
        return False
    counts = [_filled_cells(inner) for inner in _unquoted_lines(line.source)]
    if max(counts) > width:
        return False
    like_rows = [count for count in counts if count > 1]
    like_text = [count for count in counts if count == 1]
    return len(like_rows) > max(len(like_text), 1)


def _filled_cells(line: Line) -> int:
    return len([cell for cell in line.cells if str(cell).strip()])


def _is_fasttext(text: str) -> bool:
    first_line = text.lstrip().partition("\n")[0]
    return bool(_FASTTEXT_LABEL.search(first_line))


def _fasttext_lines(text: str) -> Iterator[Line]:
    """Parse lines such as `__label__x some text` into a label and a text."""
    for number, line in enumerate(_text_lines(text), 1):
        labels = _FASTTEXT_LABEL.findall(line)
        label = labels if len(labels) > 1 else "".join(labels)  # `Row.label` refuses several
        yield Line(number, [label, _FASTTEXT_LABEL.sub("", line.rstrip("\r\n"))])
