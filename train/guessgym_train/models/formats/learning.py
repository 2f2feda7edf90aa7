"""Learning the syntax of a model's calls from the way that its template writes made-up ones."""

import re
from collections.abc import Callable

from guessgym.calls import Message, arguments_of, calls_of
from guessgym_train.models.formats.probes import (
    FIRST_KEY,
    FIRST_TOOL,
    SECOND_KEY,
    SECOND_TOOL,
    TOOLS,
    calling,
)
from guessgym_train.models.formats.syntax import ANY_WORD, Call, CallSyntax, ListedArguments
from guessgym_train.models.formats.template import between, shared_start

# Returns a message's calls as the model would write them, without reasoning or a stop token.
Writer = Callable[[Message], str]

_FIRST_NUMBER = 1234567
_SECOND_NUMBER = 7654321
_FIRST_TEXT = "probe_text_a"
_SECOND_TEXT = "probe_text_b"
_BACKSLASHED = "probe\\text"
_AWKWARD_ARGUMENTS = {FIRST_KEY: 'It\'s "1",\n2', SECOND_KEY: [3, 4]}


def learn_call_syntax(write: Writer) -> CallSyntax | None:
    """Return the syntax in which `write` puts calls, or None if it can't read them back."""
    opening, named, without_arguments = write(calling({})).partition(FIRST_TOOL)
    if not named:
        return None
    with_numbers = _after_name(write, {FIRST_KEY: _FIRST_NUMBER, SECOND_KEY: _SECOND_NUMBER})
    without_arguments = _with_any_words(without_arguments)

    json_object = re.search(rf'\{{\s*"{FIRST_KEY}"', with_numbers)
    if json_object:
        after_name = with_numbers[: json_object.start()]
        empty_call = after_name + "{}"
    else:
        after_name = shared_start(without_arguments, with_numbers)
        empty_call = after_name
    closing = without_arguments.removeprefix(empty_call)
    listed = None
    if not json_object:
        listed = _learn_listed(write, with_numbers.removeprefix(after_name), closing)

    syntax = CallSyntax(
        _with_any_words(opening), after_name, listed, _learn_between(write, empty_call), closing
    )
    trials = [calling({}), calling(_AWKWARD_ARGUMENTS)]
    if syntax.between is not None:
        trials.append(calling(_AWKWARD_ARGUMENTS, {}))
    return syntax if all(_reads_back(syntax, write, trial) for trial in trials) else None


def _learn_listed(write: Writer, with_numbers: str, closing: str) -> ListedArguments:
    """Compare a call whose two values are numbers with one whose values are texts."""
    before_key = with_numbers.partition(FIRST_KEY)[0]
    after_last_number = with_numbers.partition(str(_SECOND_NUMBER))[2]
    after_value = after_last_number.rstrip().removesuffix(closing.strip())
    after_first_number = between(with_numbers, str(_FIRST_NUMBER), SECOND_KEY)

    with_texts = _after_name(write, {FIRST_KEY: _FIRST_TEXT, SECOND_KEY: _SECOND_TEXT})
    after_first_text = between(with_texts, _FIRST_TEXT, SECOND_KEY)
    return ListedArguments(
        before_key=before_key,
        before_value=between(with_numbers, FIRST_KEY, str(_FIRST_NUMBER)),
        before_text=between(with_texts, FIRST_KEY, _FIRST_TEXT),
        after_text=after_first_text.removesuffix(after_first_number),
        after_value=after_value,
        separator=after_first_number.removeprefix(after_value.rstrip()).removesuffix(before_key),
        escapes_text=_BACKSLASHED not in _after_name(write, {FIRST_KEY: _BACKSLASHED}),
    )


def _learn_between(write: Writer, empty_call: str) -> str | None:
    two_calls = write(calling({}, {}))
    if SECOND_TOOL not in two_calls:
        return None
    return _with_any_words(between(two_calls, FIRST_TOOL, SECOND_TOOL)).removeprefix(empty_call)


def _after_name(write: Writer, arguments: Message) -> str:
    return _with_any_words(write(calling(arguments)).partition(FIRST_TOOL)[2])


def _with_any_words(text: str) -> str:
    """Replace the made-up calls' names and ids, which differ in real calls."""
    for call in calls_of(calling({}, {})):
        text = text.replace(call["id"], ANY_WORD).replace(call["function"]["name"], ANY_WORD)
    return text


def _reads_back(syntax: CallSyntax, write: Writer, message: Message) -> bool:
    meant = [Call(call["function"]["name"], arguments_of(call) or {}) for call in calls_of(message)]
    beside, calls = syntax.read(write(message), TOOLS)
    return calls == meant and not beside.strip()
