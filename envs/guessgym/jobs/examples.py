"""Making a job's examples of its rows: one of a prompt, and one for each turn of a whole chat."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from guessgym.calls import Message, arguments_of, as_text, calls_of
from guessgym.data.chats.cells import as_context
from guessgym.data.chats.turns import answering_turns, warn_of_invented
from guessgym.data.copies import chat_fingerprint, short_hash
from guessgym.data.tables import Row, column_key
from guessgym.errors import InputError
from guessgym.jobs.question import Question, system_message_of, with_system_message
from guessgym.jobs.written import CHAT_COLUMNS, WrittenRow
from guessgym.replies import said_to
from guessgym.task import Example, Messages
from guessgym.tools.fitting import Schema, check_calls
from guessgym.types import ToolSchema

ANSWER = "answer"  # Reward functions get a chat's turn as this column.

_COMMON_SHARE = 1 / 3  # A turn that more of the chats have, such as a greeting, is none's own.
_FEWEST_WITH_A_COMMON_TURN = 3


@dataclass(frozen=True)
class Reading:
    """What the rest of a job says about how to read its rows."""

    tools: Sequence[ToolSchema] = ()
    schema: Schema | None = None  # Of replies.
    has_reward: bool = True  # If not, one is yet to be chosen by the answers.
    needs_answers: bool = False  # All rewards compare a reply with the row's answer.
    runs_tools: bool = False  # An episode goes on through its calls, to a final reply.


class Table(NamedTuple):
    """A table's examples, and which of them are turns of the same chat."""

    examples: list[Example]
    chats: list[list[int]]  # The positions in `examples` of each row's turns.


class ExampleMaker:
    """It collects the examples of one table, row by row."""

    def __init__(self, prompts: Sequence[str], answers: Sequence[str], reading: Reading) -> None:
        """Take the names that the prompt's column and the answer's column may have."""
        self._prompts = prompts
        self._answers = answers
        self._reading = reading
        self._examples: list[Example] = []
        self._chats: list[list[int]] = []
        self._position_of_turn: dict[str, int] = {}
        self._invented: dict[str, str] = {}  # Where each such turn was first seen.

    def add(self, number: int, row: Row, columns: dict[str, Any]) -> None:
        """Add the examples of the table's `number`th row."""
        written = WrittenRow(row, self._reading.tools)
        if self._is_chat_row(written):
            self._add_chat(number, written, columns)
            return
        prompt, is_chat = written.prompt(self._prompts)
        if prompt[-1]["role"] == "assistant":
            raise InputError(f"{row.where}: the prompt ends with the assistant's own turn.")
        self._add_prompt(number, written, Question(prompt, is_chat, columns))

    def finish(self) -> Table:
        """Return the examples, each with the fingerprints of its prompt."""
        warn_of_invented(list(self._invented.values()))
        return Table(with_fingerprints(self._examples), self._chats)

    def _is_chat_row(self, written: WrittenRow) -> bool:
        """Tell whether to read the row's chat. It may also have the first question by itself."""
        prompts = [name for name in self._prompts if column_key(name) not in CHAT_COLUMNS]
        if not written.has_chat:
            return False
        if not written.row.value(*prompts):
            return True
        return self._reading.needs_answers and not self._has_answer(written)

    def _has_answer(self, written: WrittenRow) -> bool:
        return written.row.value(*self._answers) not in (None, "")

    def _add_prompt(self, number: int, written: WrittenRow, question: Question) -> None:
        """Add a prompt, whose answer is in a column if it has one."""
        completion: Messages = []
        if self._has_answer(written):
            completion = written.completion(written.row.value(*self._answers), self._reading.schema)
            if completion[0]["role"] != "assistant" and self._reading.needs_answers:
                raise InputError(f"{written.where}: the answer must be a turn of the assistant.")
        answer = self._answer_in(completion, question.messages)
        self._append(f"row-{number}", written, question._replace(completion=completion), answer)

    def _add_chat(self, number: int, written: WrittenRow, columns: dict[str, Any]) -> None:
        chat = written.chat()
        if self._is_only_a_prompt(chat, written):
            prompt, _ = written.prompt(CHAT_COLUMNS)
            self._add_prompt(number, written, Question(prompt, True, columns))
            return

        turns, invented = answering_turns(chat, 0, written.where)
        keys = _keys_of_beginnings(chat, written)
        for place in turns:
            check_calls(chat[place], written.tools, written.where)
        if self._reading.runs_tools:
            spans = [(_end_of_last_question(chat, written.where), len(chat))]
        else:
            spans = [(place, place + 1) for place in turns]
            for place in invented:
                self._invented.setdefault(keys[place], written.where)

        positions = []
        for start, end in spans:
            key = keys[end - 1]
            if key not in self._position_of_turn:
                self._position_of_turn[key] = len(self._examples)
                prompt = as_context(chat[:start])
                question = Question(prompt, True, columns, completion=chat[start:end])
                is_last = (start, end) == spans[-1]
                self._add_turn(f"row-{number}-message-{start + 1}", written, question, is_last)
            positions.append(self._position_of_turn[key])
        if positions:
            self._chats.append(positions)

    def _is_only_a_prompt(self, chat: Messages, written: WrittenRow) -> bool:
        """Tell whether the chat waits for an answer, so that its earlier turns are just context."""
        if not any(message["role"] == "assistant" for message in chat):
            return True
        if chat[-1]["role"] != "user":
            return False
        if self._reading.runs_tools or not self._reading.needs_answers:
            return True
        return self._has_answer(written)

    def _add_turn(self, name: str, written: WrittenRow, question: Question, is_last: bool) -> None:
        """Add a part of a chat. A named reward may have the last part's answer from a column."""
        answer = self._answer_in(question.completion, question.messages)
        columns = question.columns
        stated = written.row.value(ANSWER)
        if is_last and self._reading.has_reward and stated not in (None, ""):
            answer = as_text(stated)
        else:
            columns = columns | {ANSWER: answer}
        self._append(name, written, question._replace(columns=columns, is_from_chat=True), answer)

    def _answer_in(self, completion: Sequence[Message], prompt: Messages) -> str:
        """Return the turn that an episode would end with: its text, or its calls as JSON."""
        turns = [message for message in completion if message["role"] == "assistant"]
        if not turns:
            return ""
        turn = turns[-1] if self._reading.runs_tools else turns[0]
        if not calls_of(turn):
            return said_to(prompt, turn["content"])
        return as_text(_plain_calls(turn))

    def _append(self, name: str, written: WrittenRow, question: Question, answer: str) -> None:
        question = question._replace(
            is_chat=question.is_chat or bool(written.own_tools),
            system=written.system,
            tools=written.own_tools,
        )
        example = Example(
            name,
            question.messages[-1]["content"],
            answer,
            data=question,
            where=written.where,
            position=len(self._examples) + 1,
        )
        self._examples.append(example)


def with_fingerprints(examples: Sequence[Example]) -> list[Example]:
    """Give the examples of one table the fingerprints of their prompts.

    Rows that differ only in their system message are copies, unless the table plainly asks its
    questions there: it has at least twice as many different system messages as prompts without.
    """
    chats = [example.data.prompt for example in examples]
    bare = [chat_fingerprint(chat) for chat in chats]
    whole = [chat_fingerprint(chat, with_system=True) for chat in chats]
    system_messages = set(map(system_message_of, chats)) - {None}
    asks_in_system_message = len(system_messages) >= 2 * len(set(bare))

    marked = []
    for example, without_system, with_system in zip(examples, bare, whole, strict=True):
        fingerprints: tuple[str, ...] = (without_system, with_system)
        if asks_in_system_message or without_system == with_system:
            fingerprints = (with_system,)
        marked.append(replace(example, group=fingerprints[0], fingerprints=fingerprints))
    return marked


def with_chats_linked(table: Table) -> tuple[list[Example], list[Example]]:
    """Return the examples that belong to some chat or row, and the turns that are common to many.

    The turns of a chat, and of all that begin like it, get one `group`. That is also their last
    fingerprint, so every split keeps them together. It depends on all of those turns, so it does
    not tie them to a chat in another file that merely begins with the same words.
    """
    beginnings = {position for chat in table.chats for position in chat[:-1]}
    whole_chats = {tuple(chat) for chat in table.chats if chat[-1] not in beginnings}
    chats_with = Counter(position for chat in whole_chats for position in chat)
    limit = max(len(whole_chats) * _COMMON_SHARE, _FEWEST_WITH_A_COMMON_TURN - 1)
    common = {position for position in beginnings if chats_with[position] > limit}

    families: defaultdict[int, set[int]] = defaultdict(set)
    for chat in table.chats:
        own = [position for position in chat if position not in common]
        if own:
            families[own[0]].update(own)

    examples = list(table.examples)
    for family in families.values():
        if len(family) == 1:
            continue
        mark = short_hash(" ".join(sorted(table.examples[each].group for each in family)))
        for position in family:
            fingerprints = (*examples[position].fingerprints, mark)
            examples[position] = replace(examples[position], group=mark, fingerprints=fingerprints)
    own_examples = [example for at, example in enumerate(examples) if at not in common]
    return own_examples, [examples[position] for position in sorted(common)]


def _end_of_last_question(chat: Messages, where: str) -> int:
    questions = [place for place, message in enumerate(chat) if message["role"] == "user"]
    if not questions:
        raise InputError(f"{where}: the chat has no message of the user.")
    return questions[-1] + 1


def _keys_of_beginnings(chat: Messages, written: WrittenRow) -> list[str]:
    """Return for each message a hash of the chat up to it, which ignores the ids of calls."""
    key = as_text([system_message_of(with_system_message(chat, written.system)), written.own_tools])
    keys = []
    for message in chat:
        key = short_hash(as_text([key, message["role"], message["content"], _plain_calls(message)]))
        keys.append(key)
    return keys


def _plain_calls(message: Message) -> list[Message]:
    return [
        {"name": call["function"]["name"], "arguments": arguments_of(call)}
        for call in calls_of(message)
    ]
