"""Fitting written JSON to its schema, so that only what decoding allows is taught."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from guessgym.calls import Message, arguments_of, as_text, calls_of, with_arguments
from guessgym.errors import InputError, unknown
from guessgym.types import ToolSchema

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

Schema = Mapping[str, Any]

_MOST_REFERENCES = 20  # in a row; more are taken for a circle


def check_schema(schema: Schema, what: str) -> None:
    """Refuse what is no JSON Schema. `what` begins the error, as in "order.json is"."""
    from jsonschema import SchemaError

    try:
        _validator(as_text(schema))
    except SchemaError as error:
        raise InputError(f"{what} no JSON Schema: at {error.json_path}, {error.message}.") from None


def misfit(value: object, schema: Schema, owner: str = "The schema") -> str | None:
    """Return where and how the value breaks the schema, or None if it fits."""
    from referencing.exceptions import Unresolvable

    try:
        problem = next(_validator(as_text(schema)).iter_errors(value), None)
    except Unresolvable as error:
        raise InputError(f"{owner} refers to {error.ref!r}, which is not in it.") from None
    return f"{problem.json_path}: {problem.message}" if problem else None


def misfit_of_calls(message: Message, tools: Sequence[ToolSchema]) -> str | None:
    """Return why one of the message's calls does not fit its tool, or None if all do."""
    schemas = _parameters_by_name(tools)
    for call in calls_of(message):
        name = call["function"]["name"]
        arguments = arguments_of(call)
        if name not in schemas:
            return f"there is no tool {name}"
        if arguments is None:
            return f"the arguments of {name} are no JSON object"
        for argument in arguments:
            if not _has_place_for(argument, schemas[name]):
                return f"{name} has no argument {argument!r}"
        problem = misfit(arguments, schemas[name], f"The schema of the tool {name}")
        if problem:
            return f"{name}, {problem}"
    return None


def check_calls(message: Message, tools: Sequence[ToolSchema], where: str) -> None:
    """Refuse a call of a tool that is not there, and one whose arguments cannot be read."""
    names = _parameters_by_name(tools)
    for call in calls_of(message):
        name = call["function"]["name"]
        if not names:
            raise InputError(f"{where}: It calls {name!r}, and there are no --tools.")
        if name not in names:
            raise InputError(f"{where}: {unknown('tool', name, names)}")
        if arguments_of(call) is None:
            raise InputError(f"{where}: the arguments of {name} are no JSON object.")


def with_fitted_calls(
    message: Message, tools: Sequence[ToolSchema], is_padded: bool, reorders: bool = True
) -> Message:
    """Return the message with each call's arguments free of padding, and in the schema's order."""
    if not calls_of(message):
        return message
    schemas = _parameters_by_name(tools)
    calls = []
    for call in calls_of(message):
        written = arguments_of(call)
        if written is not None:
            schema = schemas.get(call["function"]["name"], {})
            arguments = without_padding(written, schema, is_padded)
            if reorders:
                call = with_arguments(call, as_text(in_schema_order(arguments, schema)))
            elif arguments != written:
                call = with_arguments(call, as_text(arguments))
        calls.append(call)
    return message | {"tool_calls": calls}


def in_schema_order(value: object, schema: Schema, root: Schema | None = None) -> object:
    """Return the value with every object's keys in the order of the schema's properties."""
    root = root or schema
    schema = _branch_for(value, schema, root)
    if isinstance(value, list):
        return [in_schema_order(item, _part(schema.get("items")), root) for item in value]
    if not isinstance(value, dict):
        return value
    declared = [key for key in schema.get("properties", {}) if key in value]
    keys = dict.fromkeys([*declared, *value])
    return {key: in_schema_order(value[key], _schema_of(key, schema), root) for key in keys}


def without_padding(
    value: object, schema: Schema, is_padded: bool, root: Schema | None = None
) -> object:
    """Return the value without the nulls that stand for keys which it does not have.

    Parquet gives each object the keys of all the others, as nulls. In such a file, which
    `is_padded`, only a required key keeps its null. Elsewhere every key that may be null does.
    """
    root = root or schema
    schema = _branch_for(value, schema, root)
    if isinstance(value, list):
        items = _part(schema.get("items"))
        return [without_padding(item, items, is_padded, root) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, inner in value.items():
        if inner is None and key not in schema.get("required", ()):
            may_be_null = _has_place_for(key, schema) and _allows_null(_schema_of(key, schema))
            if is_padded or not may_be_null:
                continue
        kept[key] = without_padding(inner, _schema_of(key, schema), is_padded, root)
    return kept


@lru_cache(maxsize=1024)
def _validator(schema_text: str) -> "Validator":
    """Check a schema, and return its validator. Rows often repeat the same tools."""
    # These take a tenth of a second to import, and most commands have no use for them.
    from jsonschema import Draft202012Validator
    from jsonschema.validators import validator_for
    from referencing import Registry

    schema = json.loads(schema_text)
    names_its_draft = isinstance(schema.get("$schema"), str)
    validator_class = validator_for(schema if names_its_draft else {}, Draft202012Validator)
    validator_class.check_schema(schema)
    # With its default registry, jsonschema would download whatever a `$ref` points to.
    return validator_class(schema, registry=Registry())


def _parameters_by_name(tools: Sequence[ToolSchema]) -> dict[str, Schema]:
    return {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}


def _part(schema: object) -> Schema:
    """Return a part of a schema as an object, though it may be missing or just `true`."""
    return schema if isinstance(schema, dict) else {}


def _schema_of(key: str, schema: Schema) -> Schema:
    return _part(schema.get("properties", {}).get(key, schema.get("additionalProperties")))


def _has_place_for(key: str, schema: Schema) -> bool:
    """Tell whether an object may have the key. A list of properties is taken to be complete."""
    if "properties" not in schema or key in schema["properties"]:
        return True
    return schema.get("additionalProperties", False) is not False or "patternProperties" in schema


def _alternatives(schema: Schema) -> list[Schema]:
    return [_part(each) for each in (*schema.get("anyOf", ()), *schema.get("oneOf", ()))]


def _allows_null(schema: Schema) -> bool:
    if _alternatives(schema):
        return any(map(_allows_null, _alternatives(schema)))
    if "enum" in schema:
        return None in schema["enum"]
    return "$ref" not in schema and "null" in schema.get("type", "null")


def _resolved(schema: Schema, root: Schema) -> Schema:
    """Follow references within the schema."""
    for _ in range(_MOST_REFERENCES):
        reference = schema.get("$ref", "")
        if not reference.startswith("#"):
            break
        schema = root
        for name in reference.split("/")[1:]:
            schema = _part(schema.get(name))
    return schema


def _branch_for(value: object, schema: Schema, root: Schema) -> Schema:
    """Return the schema, or that one of its alternatives which describes most of the value."""
    schema = _resolved(schema, root)
    branches = [schema, *(_resolved(each, root) for each in _alternatives(schema))]
    if isinstance(value, list):
        return max(branches, key=lambda branch: "items" in branch)
    if isinstance(value, dict):
        keys = {key for key, inner in value.items() if inner is not None}
        return max(branches, key=lambda branch: len(keys & branch.get("properties", {}).keys()))
    return schema
