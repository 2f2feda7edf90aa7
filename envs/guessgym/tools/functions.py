"""A Python function as a tool. pydantic writes its schema and checks a call's arguments."""

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from types import NoneType
from typing import Annotated, Any, Literal, Self, get_args, get_origin, get_type_hints

from pydantic import BaseModel, Field, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from guessgym.errors import InputError
from guessgym.tools.docstrings import read_docstring, split_choices
from guessgym.tools.protocol import MalformedCall, Work, tool_schema
from guessgym.tools.threads import needs_calling_thread


class FunctionTool:
    """A function or bound method with type hints, and a docstring that describes its arguments."""

    def __init__(self, function: Callable[..., object]) -> None:
        if not inspect.isroutine(function) or not function.__name__.isidentifier():
            raise InputError(f"A tool must be a function with a name, not {function!r}.")
        self.name = function.__name__
        self.needs_calling_thread = needs_calling_thread(function)
        self._function: Callable[..., object] = function
        self._parameters = _named_parameters(function)
        self._takes_any_keyword = len(self._parameters) < len(_all_parameters(function))
        docstring = read_docstring(inspect.getdoc(function) or "")
        try:
            self._model = _arguments_model(function, docstring.arguments)
            parameters = _parameters_schema(self._model)
        except (NameError, PydanticUserError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(
                f"The tool {self.name} has a type that JSON cannot give: {cause}"
            ) from None
        if not docstring.summary:
            raise InputError(f"The tool {self.name} needs a docstring that says what it does.")
        for field in self._model.model_fields.values():
            if field.description is None:
                raise InputError(
                    f"The docstring of the tool {self.name} must describe {field.alias!r} "
                    "under Args:."
                )
        self.schema = tool_schema(self.name, docstring.summary, parameters)

    def on_instance(self, instance: object) -> Self:
        """Return this method's tool for another instance of its class."""
        tool = copy.copy(self)
        tool._function = getattr(instance, self.name)
        return tool

    def prepare(self, arguments: dict[str, Any]) -> Work:
        """Convert the arguments to their types, and return the call of the function."""
        names = [parameter.name for parameter in self._parameters]
        keywords = {name: value for name, value in arguments.items() if name not in names}
        self._check_none_is_missing(arguments)
        if keywords and not self._takes_any_keyword:
            unexpected = next(iter(keywords))
            raise MalformedCall(f"{self.name}: got an unexpected keyword argument {unexpected!r}")
        positional = []
        for parameter, value in zip(self._parameters, self._validated(arguments), strict=True):
            keeps_default = parameter.name not in arguments and _has_plain_default(parameter)
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(value)
            elif not keeps_default:
                keywords[parameter.name] = value
        return partial(self._function, *positional, **keywords)

    def _check_none_is_missing(self, arguments: dict[str, Any]) -> None:
        """Name a missing argument first, which tells a model that misnamed it the right name."""
        for name in self.schema["function"]["parameters"]["required"]:
            if name not in arguments:
                raise MalformedCall(f"{self.name}: missing a required argument: {name!r}")

    def _validated(self, arguments: dict[str, Any]) -> list[object]:
        """Return the value of every parameter, in their order."""
        try:
            return [value for _, value in self._model.model_validate(arguments)]
        except ValidationError as error:
            problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        if problem["type"] == "missing":
            raise MalformedCall(f"{self.name}: missing a required argument: {place!r}")
        raise MalformedCall(f"{self.name}, {place}: {problem['msg']}")


def _all_parameters(function: Callable[..., object]) -> list[inspect.Parameter]:
    return list(inspect.signature(function).parameters.values())


def _named_parameters(function: Callable[..., object]) -> list[inspect.Parameter]:
    """Return the parameters that the model is shown, which are all but `**kwargs`."""
    parameters = _all_parameters(function)
    for parameter in parameters:
        if parameter.kind is parameter.VAR_POSITIONAL:
            raise InputError(
                f"The tool {function.__name__} takes *{parameter.name}, but a model names each "
                f"argument. Take a list, as in {parameter.name}: list[int]."
            )
    return [parameter for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD]


def _has_plain_default(parameter: inspect.Parameter) -> bool:
    return parameter.default is not parameter.empty and not isinstance(parameter.default, FieldInfo)


def _arguments_model(
    function: Callable[..., object], descriptions: Mapping[str, str]
) -> type[BaseModel]:
    """Make a pydantic model with a field for each named parameter."""
    hints = get_type_hints(function, include_extras=True)
    fields: dict[str, Any] = {}
    for number, parameter in enumerate(_named_parameters(function)):
        if parameter.name not in hints:
            raise InputError(
                f"The tool {function.__name__} needs a type hint for {parameter.name!r}."
            )
        hint = hints[parameter.name]
        if parameter.name in descriptions:
            description, choices = split_choices(descriptions[parameter.name])
            hint = Annotated[_limited_to(choices, hint), Field(description=description)]
        default = ... if parameter.default is parameter.empty else parameter.default
        # The name is an alias, since a model's field cannot be called `json` or `_id`.
        fields[f"argument_{number}"] = (Annotated[hint, Field(alias=parameter.name)], default)
    return create_model(function.__name__, **fields)


def _limited_to(choices: list[object], hint: object) -> object:
    """Return the type that allows only the docstring's choices, if it lists any."""
    if not choices:
        return hint
    one_of: Any = Literal[tuple(choices)]
    if get_origin(hint) is list:
        return list[one_of]
    return one_of | None if NoneType in get_args(hint) else one_of


class _PlainSchema(GenerateJsonSchema):
    """Leaves out the titles and defaults of fields, which would only lengthen the prompt."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def default_schema(self, schema: Any) -> dict[str, Any]:
        return self.generate_inner(schema["schema"])


def _parameters_schema(model: type[BaseModel]) -> dict[str, Any]:
    """Return the JSON Schema of the arguments, with nested types written out in place."""
    schema = model.model_json_schema(schema_generator=_PlainSchema)
    definitions = schema.get("$defs", {})
    properties = schema["properties"]
    try:
        properties = _inlined(properties, definitions)
        definitions = {}
    except RecursionError:
        pass  # a type that holds itself has to stay a reference
    for argument in properties.values():
        argument["description"] = argument.pop("description", "")  # last, as templates show it
    parameters = {"type": "object", "properties": properties}
    parameters["required"] = schema.get("required", [])
    return parameters | {"$defs": definitions} if definitions else parameters


def _inlined(schema: Any, definitions: Mapping[str, Any]) -> Any:
    """Replace each `$ref` by its definition, since chat templates follow no references."""
    if isinstance(schema, list):
        return [_inlined(part, definitions) for part in schema]
    if not isinstance(schema, dict):
        return schema
    parts = {key: part for key, part in schema.items() if key != "$ref"}
    if "$ref" in schema:
        parts = definitions[schema["$ref"].rpartition("/")[2]] | parts
    return {key: _inlined(part, definitions) for key, part in parts.items()}
