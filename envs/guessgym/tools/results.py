"""A tool's result as the text that the model reads."""

import json
from typing import Any

from pydantic_core import to_jsonable_python


def result_text(result: object) -> str:
    """Return text as it is, and any other result as plain JSON with nothing left out."""
    if isinstance(result, str):
        return result
    plain = to_jsonable_python(result, fallback=_plain, inf_nan_mode="null")
    return json.dumps(plain, ensure_ascii=False)


def _plain(value: Any) -> object:
    """Convert what pydantic does not know. Types are told by their methods, to import none."""
    if hasattr(value, "to_dict") and hasattr(value, "columns"):  # a pandas DataFrame
        index_is_data = any(value.index.names) or value.index.dtype.kind != "i"
        table = value.reset_index() if index_is_data else value
        return _with_gaps_as_none(table).to_dict("records")
    if hasattr(value, "notna") and hasattr(value, "keys"):  # a pandas Series
        return _with_gaps_as_none(value).to_dict()
    if hasattr(value, "keys"):  # a sqlite3.Row or another mapping
        return dict(value)
    if hasattr(value, "tolist"):  # an array or a scalar of numpy or torch
        return value.tolist()
    return str(value)


def _with_gaps_as_none(data: Any) -> Any:
    """Replace the missing values of pandas, since a missing time passes for a date."""
    return data.astype(object).where(data.notna(), None)
