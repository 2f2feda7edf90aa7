"""Made-up tools and calls, in words that can be found again in what a template makes of them."""

from guessgym.calls import Message, calls_of, tool_call, tool_result
from guessgym.task import Messages

FIRST_TOOL = "probe_first_tool"
SECOND_TOOL = "probe_second_tool"
FIRST_KEY = "probe_key_a"
SECOND_KEY = "probe_key_b"
DESCRIPTION = "probe_description"
ARGUMENT_DESCRIPTION = "probe_about_argument"
RESULT = "probe_result"


def _schema(name: str) -> Message:
    properties = {
        FIRST_KEY: {"type": "string", "description": ARGUMENT_DESCRIPTION},
        SECOND_KEY: {"type": "array", "items": {"type": "integer"}, "description": "Numbers."},
    }
    parameters = {"type": "object", "properties": properties, "required": [FIRST_KEY]}
    function = {"name": name, "description": DESCRIPTION, "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [_schema(FIRST_TOOL), _schema(SECOND_TOOL)]


def calling(*arguments: Message) -> Message:
    """Return a message that calls the first tool, and the second too if given more arguments."""
    named = zip((FIRST_TOOL, SECOND_TOOL), arguments, strict=False)
    calls = [tool_call(1, number, name, given) for number, (name, given) in enumerate(named)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def answered(message: Message) -> Messages:
    """Return the message, and a result for each of its calls."""
    return [message, *(tool_result(call, RESULT) for call in calls_of(message))]
