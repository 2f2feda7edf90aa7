"""Tools that are given as JSON Schemas, as in a file `tools.json` or by an MCP server."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from guessgym.data.decoding import read_text
from guessgym.errors import InputError
from guessgym.tools.protocol import MalformedCall, ToolsUnavailable, Work, tool_schema
from guessgym.types import ToolSchema

_NO_PARAMETERS: dict[str, Any] = {"type": "object", "properties": {}}


class SchemaTool:
    """A tool whose schema checks its calls. Without `run`, they can be checked but not made."""

    needs_calling_thread = False

    def __init__(
        self, schema: object, run: Callable[[str, dict[str, Any]], object] | None = None
    ) -> None:
        # These take a tenth of a second to import, and most commands have no use for them.
        from jsonschema import Draft202012Validator, SchemaError
        from jsonschema.validators import validator_for
        from referencing import Registry

        self.schema = _in_openai_form(schema)
        self._name = self.schema["function"]["name"]
        self._run = run
        parameters = self.schema["function"]["parameters"]
        validator_class = validator_for(parameters, default=Draft202012Validator)
        try:
            validator_class.check_schema(parameters)
        except SchemaError as error:
            raise InputError(
                f"The parameters of the tool {self._name} are no JSON Schema: "
                f"at {error.json_path}, {error.message}."
            ) from None
        # With its default registry, jsonschema would download whatever a `$ref` points to.
        self._validator = validator_class(parameters, registry=Registry())

    def prepare(self, arguments: dict[str, Any]) -> Work:
        """Check the arguments against the schema, and return the call."""
        from referencing.exceptions import Unresolvable

        try:
            problem = next(self._validator.iter_errors(arguments), None)
        except Unresolvable as error:
            raise InputError(
                f"The schema of the tool {self._name} refers to {error.ref!r}, which is not in it."
            ) from None
        if problem:
            raise MalformedCall(f"{self._name}, {problem.json_path}: {problem.message}")
        return partial(self._run or _refuse_to_run, self._name, arguments)


def read_schemas(file: Path, encoding: str | None) -> list[ToolSchema]:
    """Read a JSON file with a list of tools, or with an object whose `tools` is that list."""
    text = read_text(file, encoding)
    try:
        listed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file}: not valid JSON ({error}).") from None
    if isinstance(listed, dict):
        listed = listed.get("tools", [listed])
    if not isinstance(listed, list) or not listed:
        raise InputError(f"{file}: expected a list of tools in OpenAI's form.")
    schemas = []
    for number, written in enumerate(listed, 1):
        try:
            schemas.append(SchemaTool(written).schema)
        except InputError as error:
            raise InputError(f"{file}, tool {number}: {error}") from None
    return schemas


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
