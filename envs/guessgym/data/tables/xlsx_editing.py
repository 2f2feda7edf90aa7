"""Adding columns to one sheet of a user's workbook.

The sheet's XML is edited as text, because saving with openpyxl drops shapes, slicers and every
formula's result. Rows and columns are counted from 1.
"""

import io
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple
from xml.sax.saxutils import escape

from guessgym.data.tables.xlsx_writing import check_sheet_size, storable
from guessgym.errors import InputError, warn

# Any tag may have a namespace prefix, as in <x:row>.
_SHEET_DATA = re.compile(
    r"<(?P<prefix>\w+:|)sheetData\s*>(?P<rows>.*)</(?P=prefix)sheetData\s*>", re.DOTALL
)
_ELEMENT = (
    r"<(?:\w+:)?{tag}(?=[\s/>])(?P<attributes>[^>]*?)(?:/>|>(?P<content>.*?)</(?:\w+:)?{tag}\s*>)"
)
_ROW = re.compile(_ELEMENT.format(tag="row"), re.DOTALL)
_CELL = re.compile(_ELEMENT.format(tag="c"), re.DOTALL)
_PLACE = re.compile(r"""\sr\s*=\s*["'](?P<column>[A-Za-z]*)(?P<row>\d+)""")
_STYLE = re.compile(r"""\ss=["']\d+["']""")
_SPANS = re.compile(r"""\sspans=["'][^"']*["']""")  # an optional hint, which would be too narrow
_DIMENSION = re.compile(r"""(?P<opening><(?:\w+:)?dimension\s+ref=["'])[^"']*""")
_END_OF_MERGE = re.compile(r"""mergeCell\s+ref=["']\w+:([A-Z]+)(\d+)""")
_FILTER = re.compile(r"<(?:\w+:)?(?:autoFilter|tablePart)\s")


class _Element(NamedTuple):
    """A row or a cell in a sheet's XML."""

    attributes: str
    content: str = ""

    def xml(self, tag: str) -> str:
        """Spell the element with that tag."""
        return f"<{tag}{self.attributes}>{self.content}</{tag}>"


class _Place(NamedTuple):
    """A place in the sheet that has a cell. One that is not filled only has a format."""

    row: int
    column: int
    is_filled: bool


def workbook_with_columns(
    data: bytes, sheet_path: str, header_number: int, added: Mapping[int, Sequence[object]]
) -> bytes:
    """Return the workbook with more cells to the right of its table. `added` holds them by row."""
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


def _sheet_with_columns(xml: str, header_number: int, added: Mapping[int, Sequence[object]]) -> str:
    from openpyxl.utils import get_column_letter

    sheet_data = _SHEET_DATA.search(xml)
    if not sheet_data:
        raise InputError("the sheet's XML is not UTF-8. Save the workbook again in a spreadsheet.")
    prefix = sheet_data["prefix"]
    rows = dict(_elements(_ROW, sheet_data["rows"]))

    # The new columns begin after all that is filled, except for a title above the table.
    top = min(added)
    used = _used_places(xml, rows)
    last_column = max(place.column for place in used if place.is_filled and place.row >= top)
    new_last_column = last_column + len(added[top])
    check_sheet_size(max(added), new_last_column)

    for number, values in added.items():
        if any(value is not None for value in values):
            row = rows.get(number, _Element(f' r="{number}"'))
            is_header = number == header_number
            rows[number] = _row_with_cells(row, number, values, last_column, is_header, prefix)
    if _FILTER.search(xml, sheet_data.end()):
        warn("The new columns are outside the sheet's filter or table. Widen it before you sort.")

    widest = max(new_last_column, *(place.column for place in used))
    extent = f"A1:{get_column_letter(widest)}{max(rows)}"
    before = _DIMENSION.sub(rf"\g<opening>{extent}", xml[: sheet_data.start("rows")])
    body = "".join(rows[number].xml(f"{prefix}row") for number in sorted(rows))
    return before + body + xml[sheet_data.end("rows") :]


def _used_places(xml: str, rows: Mapping[int, _Element]) -> list[_Place]:
    """Return the place of every cell, and that of each merged range's last corner."""
    from openpyxl.utils import column_index_from_string

    places = []
    for number, row in rows.items():
        for column, cell in _elements(_CELL, row.content):
            places.append(_Place(number, column, is_filled=bool(cell.content)))
    for letters, digits in _END_OF_MERGE.findall(xml):
        places.append(_Place(int(digits), column_index_from_string(letters), is_filled=True))
    return places


def _row_with_cells(
    row: _Element,
    number: int,
    values: Sequence[object],
    last_column: int,
    is_header: bool,
    prefix: str,
) -> _Element:
    """Put `values` after `last_column`. In the header, they get the style of that column's name."""
    from openpyxl.utils import get_column_letter

    cells = dict(_elements(_CELL, row.content))
    style = ""
    if is_header and last_column in cells:
        style = "".join(_STYLE.findall(cells[last_column].attributes))
    for column, value in enumerate(values, last_column + 1):
        if value is not None:
            attributes = f' r="{get_column_letter(column)}{number}"{style}'
            cells[column] = _new_cell(attributes, storable(value, number), prefix)
    content = "".join(cells[column].xml(f"{prefix}c") for column in sorted(cells))
    return _Element(_SPANS.sub("", row.attributes), content)


def _elements(pattern: re.Pattern[str], xml: str) -> Iterator[tuple[int, _Element]]:
    """Yield rows with their numbers, or cells with those of their columns."""
    from openpyxl.utils import column_index_from_string

    number = 0
    for found in pattern.finditer(xml):
        place = _PLACE.search(found["attributes"])
        if not place:  # it follows the one before
            number += 1
        elif place["column"]:
            number = column_index_from_string(place["column"])
        else:
            number = int(place["row"])
        yield number, _Element(found["attributes"], found["content"] or "")


def _new_cell(attributes: str, value: object, prefix: str) -> _Element:
    """Return a cell that holds a text or a number."""
    if not isinstance(value, str):
        return _Element(attributes, f"<{prefix}v>{value}</{prefix}v>")
    text = f'<{prefix}t xml:space="preserve">{escape(value)}</{prefix}t>'
    return _Element(f'{attributes} t="inlineStr"', f"<{prefix}is>{text}</{prefix}is>")
