"""Tools that are given as JSON Schemas, as in a file `tools.json` or by an MCP server."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from guessgym.data.decoding import read_text
from guessgym.errors import InputError
from guessgym.tools.fitting import Schema, check_schema, misfit
from guessgym.tools.protocol import MalformedCall, ToolsUnavailable, Work, name_of, tool_schema
from guessgym.types import ToolSchema

_SCHEMA_KEYWORDS = {"type", "properties", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}
_NO_PARAMETERS: dict[str, Any] = {"type": "object", "properties": {}}


class SchemaTool:
    """A tool whose schema checks its calls. Without `run`, they can be checked but not made."""

    needs_calling_thread = False

    def __init__(
        self, schema: object, run: Callable[[str, dict[str, Any]], object] | None = None
    ) -> None:
        self.schema = _checked_schema(schema)
        self._name = self.schema["function"]["name"]
        self._run = run

    def prepare(self, arguments: dict[str, Any]) -> Work:
        """Check the arguments against the schema, and return the call."""
        parameters = self.schema["function"]["parameters"]
        problem = misfit(arguments, parameters, f"The schema of the tool {self._name}")
        if problem:
            raise MalformedCall(f"{self._name}, {problem}")
        return partial(self._run or _refuse_to_run, self._name, arguments)


def read_schemas(file: Path, encoding: str | None) -> list[ToolSchema]:
    """Read a JSON file with a list of tools, or with an object whose `tools` is that list."""
    listed = _read_json(file, encoding)
    if isinstance(listed, dict):
        listed = listed.get("tools", [listed])
    if not isinstance(listed, list) or not listed:
        raise InputError(f"{file}: expected a list of tools in OpenAI's form.")
    return listed_schemas(listed, str(file))


def read_reply_schema(file: Path) -> Schema:
    """Read a JSON Schema, which may be wrapped as in OpenAI's `response_format`."""
    schema = _read_json(file, None)
    for wrapper in ("json_schema", "schema"):
        if isinstance(schema, dict) and isinstance(schema.get(wrapper), dict):
            schema = schema[wrapper]
    # An example of the JSON would pass as a schema, and one that allows everything.
    if not isinstance(schema, dict) or _SCHEMA_KEYWORDS.isdisjoint(schema):
        raise InputError(f'{file} is no JSON Schema, such as {{"type": "object", ...}}.')
    check_schema(schema, f"{file} is")
    return schema


def listed_schemas(listed: Sequence[object], where: str) -> list[ToolSchema]:
    """Read a list of tools, each of which must have a name of its own."""
    schemas: dict[str, ToolSchema] = {}
    for number, written in enumerate(listed, 1):
        try:
            schema = _checked_schema(written)
        except InputError as error:
            raise InputError(f"{where}, tool {number}: {error}") from None
        if name_of(schema) in schemas:
            raise InputError(f"{where}: Two tools have the same name, {name_of(schema)}.")
        schemas[name_of(schema)] = schema
    return list(schemas.values())


def _read_json(file: Path, encoding: str | None) -> object:
    text = read_text(file, encoding)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file}: not valid JSON ({error}).") from None


def _checked_schema(written: object) -> ToolSchema:
    schema = _in_openai_form(written)
    what = f"The parameters of the tool {name_of(schema)} are"
    check_schema(schema["function"]["parameters"], what)
    return schema


def _in_openai_form(written: object) -> ToolSchema:
    """Read a tool with or without the wrapper `{"type": "function", "function": ...}`."""
    function = written.get("function", written) if isinstance(written, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError('A tool must be an object with a "name", and its "parameters".')
    # A misspelt or foreign key, such as `input_schema`, would leave the tool with no arguments.
    others = sorted(function.keys() - {"type", "name", "description", "parameters", "strict"})
    if others and "parameters" not in function:
        raise InputError(f'The tool {function["name"]} has {others[0]!r}, but no "parameters".')
    parameters = function.get("parameters") or _NO_PARAMETERS
    if not isinstance(parameters, dict):
        raise InputError(f'The "parameters" of the tool {function["name"]} must be an object.')
    return tool_schema(function["name"], str(function.get("description") or ""), parameters)


def _refuse_to_run(name: str, arguments: dict[str, Any]) -> object:
    raise ToolsUnavailable(f"The tool {name} is only a schema, and cannot be run.")
