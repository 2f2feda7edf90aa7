"""A function's schema, the checks of its arguments, and its result as text."""

import json
import sqlite3
from datetime import date
from enum import Enum
from functools import partial
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pandas as pd
import pytest
from pydantic import BaseModel, Field

import job_files
from guessgym.errors import InputError
from guessgym.tools.toolbox import Toolbox
from job_play import call, outcomes


class Size(Enum):
    SMALL = "small"
    LARGE = "large"


class Parcel(BaseModel):
    size: Size
    grams: int


class Box(BaseModel):
    inside: list["Box"]


def send(
    percent: int,
    /,
    parcel: Parcel,
    stars: Annotated[int, Field(ge=1, le=5)] = 5,
    most: int = Field(3, ge=1),
    side: str = "front",
    json: Literal["red", "blue"] | None = None,
):
    """Send a parcel
    abroad.

    Sundays do not count.

    Args:
        percent: What is taken off. Write it in
            full: never shorten it.
        parcel (Parcel): What is sent.
        stars: How good it was.
        most: How many.
        side: Where. (choices: ["front", "back"])
        json: A colour.

    Returns:
        What it was given.
    """
    return [percent, parcel.size.name, stars, most, side, json]


GOOD = {"percent": "10", "parcel": {"size": "small", "grams": 200}}


def test_a_simple_schema_has_only_types_and_descriptions():
    item = {"type": "string", "description": "Its name."}
    count = {"type": "integer", "description": "How many, by default one."}
    properties = {"item": item, "count": count}
    parameters = {"type": "object", "properties": properties, "required": ["item"]}
    function = {"name": "price", "description": "The price of an item.", "parameters": parameters}
    expected = [{"type": "function", "function": function}]
    assert json.dumps(Toolbox([job_files.price]).schemas) == json.dumps(expected)


def test_a_schema_shows_nested_types_limits_and_choices():
    function = Toolbox([send]).schemas[0]["function"]
    assert function["description"] == "Send a parcel abroad. Sundays do not count."
    assert function["parameters"]["required"] == ["percent", "parcel"]
    shown = function["parameters"]["properties"]
    assert shown["percent"]["description"].endswith("in full: never shorten it.")
    assert shown["parcel"]["properties"]["size"]["enum"] == ["small", "large"]
    assert shown["parcel"]["description"] == "What is sent."
    assert (shown["stars"]["minimum"], shown["stars"]["maximum"]) == (1, 5)
    assert shown["side"] == {"type": "string", "enum": ["front", "back"], "description": "Where."}


def test_the_references_of_a_type_that_holds_itself_resolve():
    def unpack(box: Box):
        """Unpack.

        Args:
            box: Boxes in boxes.
        """

    parameters = Toolbox([unpack]).schemas[0]["function"]["parameters"]
    validator = jsonschema.Draft202012Validator(parameters)
    assert validator.is_valid({"box": {"inside": [{"inside": []}]}})
    assert not validator.is_valid({"box": {"inside": [{"inside": 3}]}})


def test_a_tool_gets_its_types_and_its_defaults():
    plain, full = outcomes([send], call("send", **GOOD), call("send", **GOOD, most=2, json="red"))
    assert json.loads(plain.content) == [10, "SMALL", 5, 3, "front", None]
    assert json.loads(full.content) == [10, "SMALL", 5, 2, "front", "red"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (GOOD | {"stars": 9}, "stars: Input should be less than or equal to 5"),
        (GOOD | {"most": 0}, "most: Input should be greater"),
        (GOOD | {"side": "top"}, "'front' or 'back'"),
        (GOOD | {"parcel": {"size": "huge", "grams": 1}}, "parcel.size"),
        (GOOD | {"argument_2": 1}, "unexpected keyword argument 'argument_2'"),
        ({"percent": 1}, "missing a required argument: 'parcel'"),
    ],
)
def test_arguments_that_do_not_fit_are_malformed(arguments, cause):
    [outcome] = outcomes([send], call("send", **arguments))
    assert outcome.malformed and cause in outcome.content


def total(*prices: int):
    """Add prices up."""


def query(database: sqlite3.Connection):
    """Ask."""


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        ([total], r"takes \*prices"),
        ([query], "a type that JSON cannot give"),
        ([partial(send, 1)], "a function with a name"),
        ([send, send], "the same name, send"),
    ],
)
def test_a_function_that_no_model_could_call_is_refused(tools, cause):
    with pytest.raises(InputError, match=cause):
        Toolbox(tools)


async def fetched():
    return 7


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: {"n": np.int64(3), "open": np.bool_(True)}, {"n": 3, "open": True}),
        (lambda: {np.int64(1): np.arange(2000)}, {"1": list(range(2000))}),
        (lambda: Parcel(size=Size.SMALL, grams=200), {"size": "small", "grams": 200}),
        (lambda: pd.DataFrame({"day": range(100)}), [{"day": day} for day in range(100)]),
        (lambda: pd.DataFrame({"n": [1]}, index=["tea"]), [{"index": "tea", "n": 1}]),
        (lambda: pd.Series({"tea": 1}), {"tea": 1}),
        (lambda: (date(2020, 1, 2), float("nan")), ["2020-01-02", None]),
        (lambda: pd.DataFrame({"day": pd.to_datetime([None])}), [{"day": None}]),
        (lambda: (n for n in range(2)), [0, 1]),
        (fetched, 7),
    ],
)
def test_a_result_is_whole_and_plain_json(make, expected):
    def look():
        """Look."""
        return make()

    [outcome] = outcomes([look], call("look"))
    assert outcome.content == json.dumps(expected)
