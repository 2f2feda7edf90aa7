"""Writing xlsx: a new workbook, or more cells in one sheet of a user's."""

import io
import math
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from datetime import date, time, timedelta
from typing import Any
from xml.sax.saxutils import escape

from guessgym.data.tables.cells import written_text
from guessgym.errors import InputError, warn

_MAX_ROWS, _MAX_COLUMNS, _MAX_CHARS = 2**20, 2**14, 2**15 - 1
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_SHEET_DATA = re.compile(r"<(\w+:|)sheetData\s*>(.*)</\1sheetData\s*>", re.DOTALL)
_ELEMENT = r"(?s)<(?:\w+:)?{0}(?=[\s/>])([^>]*?)(?:/>|>(.*?)</(?:\w+:)?{0}\s*>)"
_ROW, _CELL = (re.compile(_ELEMENT.format(tag)) for tag in ("row", "c"))
_PLACE = re.compile(r"""\sr\s*=\s*["']([A-Za-z]*)(\d+)""")
_STYLE = re.compile(r"""\ss=["']\d+["']""")
_SPANS = re.compile(r"""\sspans=["'][^"']*["']""")  # an optional hint, which would be too narrow
_DIMENSION = re.compile(r"""(<(?:\w+:)?dimension\s+ref=["'])([^"']*)""")
_MERGED_TO = re.compile(r"""mergeCell\s+ref=["']\w+:([A-Z]+)(\d+)""")
_FILTER = re.compile(r"<(?:\w+:)?(?:autoFilter|tablePart)\s")


def new_workbook(rows: Sequence[Sequence[Any]]) -> bytes:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    _check_size(len(rows), len(rows[0]))
    storable = [[_storable(cell, number) for cell in row] for number, row in enumerate(rows, 1)]
    book, stream = openpyxl.Workbook(write_only=True), io.BytesIO()
    sheet = book.create_sheet()
    for row in storable:
        cells = [WriteOnlyCell(sheet, value) for value in row]
        for cell in cells:
            if isinstance(cell.value, str):
                cell.data_type = "s"  # not a formula or an error
        sheet.append(cells)
    book.save(stream)
    return stream.getvalue()


def workbook_with_columns(
    data: bytes, sheet_path: str, header_number: int, added: Mapping[int, Sequence[Any]]
) -> bytes:
    """Edits the XML: saving with openpyxl drops shapes, slicers and every formula's result."""
    stream = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(stream, "w") as new:
        for part in old.infolist():
            content = old.read(part)
            if part.filename == sheet_path:
                xml = content.decode(errors="surrogateescape")
                xml = _sheet_with_columns(xml, header_number, added)
                content = xml.encode(errors="surrogateescape")
            new.writestr(part, content)
    return stream.getvalue()


def _sheet_with_columns(xml: str, header_number: int, added: Mapping[int, Sequence[Any]]) -> str:
    from openpyxl.utils import column_index_from_string, get_column_letter

    if not (data := _SHEET_DATA.search(xml)):
        raise InputError("the sheet's XML is not UTF-8. Save the workbook again in a spreadsheet.")
    prefix, top = data[1], min(added)
    rows = {number: (row[1], row[2] or "") for number, row in _placed(_ROW, data[2])}
    used = [
        (number, column, bool(cell[2]))
        for number, (_, content) in rows.items()
        for column, cell in _placed(_CELL, content)
    ]
    used += [(int(n), column_index_from_string(c), True) for c, n in _MERGED_TO.findall(xml)]
    last = max(column for number, column, filled in used if filled and number >= top)
    new_last = last + len(added[top])
    _check_size(max(added), new_last)

    for number, values in added.items():
        if all(value is None for value in values):
            continue
        attributes, content = rows.get(number, (f' r="{number}"', ""))
        cells = dict(_placed(_CELL, content))
        written = {column: cell[0] for column, cell in cells.items()}
        for column, value in enumerate(values, last + 1):
            model = cells.get(last) if number == header_number else None
            style = "".join(_STYLE.findall(model[1])) if model else ""
            if value is not None:
                place = f' r="{get_column_letter(column)}{number}"'
                written[column] = _cell_xml(prefix, place + style, _storable(value, number))
        content = "".join(written[column] for column in sorted(written))
        rows[number] = _SPANS.sub("", attributes), content

    if _FILTER.search(xml, data.end()):
        warn("The new columns are outside the sheet's filter or table. Widen it before you sort.")
    widest = max(new_last, *(column for _, column, _ in used))
    extent = rf"\1A1:{get_column_letter(widest)}{max(rows)}"
    body = "".join(f"<{prefix}row{a}>{c}</{prefix}row>" for _, (a, c) in sorted(rows.items()))
    return _DIMENSION.sub(extent, xml[: data.start(2)]) + body + xml[data.end(2) :]


def _placed(element: re.Pattern[str], xml: str) -> Iterator[tuple[int, re.Match[str]]]:
    """Rows by number, or cells by column. One that names no place follows the one before."""
    from openpyxl.utils import column_index_from_string

    at = 0
    for found in element.finditer(xml):
        if place := _PLACE.search(found[1]):
            at = column_index_from_string(place[1]) if place[1] else int(place[2])
        else:
            at += 1
        yield at, found


def _cell_xml(prefix: str, attributes: str, value: str | float) -> str:
    if isinstance(value, str):
        text = f'<{prefix}t xml:space="preserve">{escape(value)}</{prefix}t>'
        return f'<{prefix}c{attributes} t="inlineStr"><{prefix}is>{text}</{prefix}is></{prefix}c>'
    return f"<{prefix}c{attributes}><{prefix}v>{value}</{prefix}v></{prefix}c>"


def _storable(value: Any, row: int) -> Any:
    """The value itself if a cell can hold it, or else its text."""
    exact = isinstance(value, int) and abs(value) < 10**15
    timely = isinstance(value, date | time | timedelta) and not getattr(value, "tzinfo", None)
    if value is None or exact or (timely and getattr(value, "year", 1900) >= 1900):
        return value
    if isinstance(value, float) and not math.isinf(value):
        return None if math.isnan(value) else value
    text = _NOT_IN_XML.sub(lambda char: f"_x{ord(char[0]):04X}_", written_text(value))
    if len(text.encode("utf-16-le")) // 2 > _MAX_CHARS:
        raise InputError(
            f"xlsx holds {_MAX_CHARS:,} characters a cell, and row {row} has more. "
            "Write CSV, JSONL or Parquet."
        )
    return text


def _check_size(rows: int, columns: int) -> None:
    if rows > _MAX_ROWS or columns > _MAX_COLUMNS:
        raise InputError(
            f"xlsx holds {_MAX_ROWS:,} rows and {_MAX_COLUMNS:,} columns, and this table has more. "
            "Write CSV, JSONL or Parquet."
        )
