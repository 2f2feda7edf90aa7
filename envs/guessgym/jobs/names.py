"""Loading what `--reward` and `--tools` name."""

import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from pydantic import BaseModel, PydanticUserError

from guessgym.data.decoding import read_text
from guessgym.errors import InputError
from guessgym.importing import attribute_of, import_file, import_module
from guessgym.rewards.calls import CallsReward
from guessgym.rewards.exact import ExactReward
from guessgym.rewards.functions import FunctionReward
from guessgym.rewards.json_fields import JsonReward
from guessgym.rewards.reward import Reward
from guessgym.rewards.sql import SqlReward
from guessgym.tools.fitting import Schema
from guessgym.tools.schemas import read_reply_schema, read_schemas
from guessgym.tools.toolbox import GivenTool, Toolbox

_ANSWER_REWARDS: dict[str, Callable[[], Reward]] = {
    "exact": ExactReward,
    "json": JsonReward,
    "calls": CallsReward,
}
_REWARDS_WITH_A_FILE = ("sql", "judge")
_TEXT_FILE_NAME = re.compile(r"\S+\.(txt|md)")  # A mistyped name must not become the prompt.
_BEFORE_A_SERVER = re.compile(r"(?:^|,)\s*mcp:")  # a command may hold commas of its own


class NameLoader:
    """Loads a job's tools and rewards. Those of one file share its state, as it is run once."""

    def __init__(self, encoding: str | None = None) -> None:
        self._encoding = encoding  # of a rubric, or a file of schemas
        self.files: list[Path] = []  # those that were read, whose changes a run should notice
        self._modules: dict[str, ModuleType] = {}

    def tools(self, names: str) -> tuple[list[GivenTool], str]:
        """Return the tools, and their names in a form that holds from any folder."""
        listed, *commands = _BEFORE_A_SERVER.split(names)
        tools: list[GivenTool] = []
        located = []
        place = ""
        for written in _entries(listed):
            if written.lower().endswith(".json"):
                file = self._file(written)
                tools += read_schemas(file, self._encoding)
                located.append(str(file))
                continue
            place, name = _place_and_name(written, place)
            if not place:
                raise InputError(
                    f"--tools {written}: name the file and the function, as in file.py:name. "
                    "Or give file.py:Class, tools.json or mcp:COMMAND."
                )
            tools.append(self._attribute(place, name))
            located.append(self._located(place, name))
        for command in commands:
            from guessgym.tools.mcp_server import McpTools  # the package `mcp` is optional

            words = self._command_words(command)
            tools.append(McpTools(words))
            located.append(f"mcp:{shlex.join(words)}")
        return tools, ",".join(located)

    def rewards(
        self, names: str, toolbox: Toolbox, judge_model: str | None, judge_base_url: str | None
    ) -> tuple[list[Reward], str]:
        """Return the rewards, and their names in a form that holds from any folder."""
        rewards: list[Reward] = []
        located = []
        place = ""
        for written in _entries(names):
            kind, _, rest = written.partition(":")
            if written in _ANSWER_REWARDS and not self._defines(place, written):
                rewards.append(_ANSWER_REWARDS[written]())
                located.append(written)
            elif kind in _REWARDS_WITH_A_FILE and _is_file_name(rest):
                file = self._file(rest)
                rewards.append(self._reward_with_file(kind, file, judge_model, judge_base_url))
                located.append(f"{kind}:{file}")
            else:
                place, name = _place_and_name(written, place)
                if not place:
                    raise InputError(
                        f"--reward {written}: name the file and the function, as in file.py:name. "
                        "Or give exact, json, calls, sql:FILE or judge:FILE."
                    )
                function = self._attribute(place, name)
                with_environments = toolbox.environment_class is not None
                rewards.append(
                    FunctionReward(name, function, bool(toolbox.schemas), with_environments)
                )
                located.append(self._located(place, name))
        return rewards, ",".join(located)

    def system_prompt(self, written: str) -> tuple[str, str]:
        """Return a system prompt that is given as a text or a file, and how to name it again."""
        if os.path.isfile(os.path.expanduser(written)) or _TEXT_FILE_NAME.fullmatch(written):
            return self.text_file(written)
        return written, written

    def text_file(self, name: str) -> tuple[str, str]:
        """Return a file's text, and its name in a form that holds from any folder."""
        file = self._file(name)
        text = read_text(file, self._encoding).replace("\r\n", "\n").strip()
        if not text:
            raise InputError(f"{file}: the file is empty.")
        return text, str(file)

    def schema(self, written: str) -> tuple[Schema, str]:
        """Return the JSON Schema in a file or of a pydantic model, and how to name it again."""
        place, name = _place_and_name(written, "")
        if place:
            model = self._attribute(place, name)
            if not (isinstance(model, type) and issubclass(model, BaseModel)):
                raise InputError(f"--schema {written}: {name} is no pydantic model.")
            try:
                return model.model_json_schema(), self._located(place, name)
            except PydanticUserError as error:
                cause = str(error).partition("\n")[0]
                raise InputError(f"--schema {written}: {cause}") from None
        if written.endswith(".py"):
            raise InputError(f"--schema {written}: name the model too, as in {written}:Order.")
        file = self._file(written)
        return read_reply_schema(file), str(file)

    def _reward_with_file(
        self, kind: str, file: Path, judge_model: str | None, judge_base_url: str | None
    ) -> Reward:
        if kind == "sql":
            return SqlReward(file)
        from guessgym.rewards.judge import JudgeReward  # its client takes a second to import

        return JudgeReward(file, judge_model, judge_base_url, self._encoding)

    def _file(self, name: str) -> Path:
        file = Path(name).expanduser().resolve()
        self.files.append(file)
        return file

    def _attribute(self, place: str, name: str) -> Callable[..., object]:
        if place not in self._modules:
            is_file = place.endswith(".py")
            self._modules[place] = (
                import_file(self._file(place)) if is_file else import_module(place)
            )
        return attribute_of(self._modules[place], name, place)

    def _defines(self, place: str, name: str) -> bool:
        return bool(place) and callable(getattr(self._modules[place], name, None))

    def _located(self, place: str, name: str) -> str:
        """A module in the working folder is named by its file, or only that folder would do."""
        file = getattr(self._modules[place], "__file__", None)
        if file and Path(file).resolve().parent == Path.cwd():
            return f"{Path(file).resolve()}:{name}"
        return f"{place}:{name}"

    def _command_words(self, command: str) -> list[str]:
        """Split a command as a shell would, and make the paths of files in it absolute."""
        try:
            words = shlex.split(command)
        except ValueError as error:
            raise InputError(f"--tools mcp:{command}: {error}.") from None
        if not words:
            raise InputError('--tools mcp: needs a command, as in "mcp:python server.py".')
        for number, word in enumerate(words):
            path = os.path.expanduser(word)
            if os.path.isfile(path):
                # Links are kept, since a virtual environment's `python` is one.
                words[number] = os.path.abspath(path)
                if word.endswith(".py"):
                    self._file(path)
        return words


def _entries(names: str) -> list[str]:
    return [entry.strip() for entry in names.split(",") if entry.strip()]


def _place_and_name(written: str, place_before: str) -> tuple[str, str]:
    """Split `place:name`. A bare name is of the place before it, and a bad one has no place."""
    place, _, name = written.rpartition(":")
    if not name.isidentifier():
        return "", name
    if place.endswith(".py"):
        place = str(Path(place).expanduser().resolve())
    return place or place_before, name


def _is_file_name(text: str) -> bool:
    """Tell `judge:rubric.txt` from `judge:score`, a function of a user's module `judge`."""
    return bool(text) and (not text.isidentifier() or Path(text).is_file())
