"""The Modelfile by which Ollama serves a GGUF file, and `ollama create`.

Ollama runs no Jinja, so the run's chat template is learned as a table and written again in Go.
"""

import json
import re
import shlex
import shutil
import subprocess
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from guessgym.errors import InputError, first_few, warn
from guessgym_train.models.codec import ChatCodec
from guessgym_train.models.formats import probes
from guessgym_train.models.formats.layout import learn_layout
from guessgym_train.models.formats.serving import misread_by_ollama
from guessgym_train.models.formats.syntax import CallSyntax
from guessgym_train.models.formats.template import QUESTION, ChatTemplate, Tools
from guessgym_train.runs.export.built_in import BuiltIn
from guessgym_train.runs.prompts import TEXT_SLOT

# Ollama drops the start of a chat that outgrows its context, whose default may be only 2,048.
_CONTEXT = 8192
_NO_TAG = "<never-written>"
_TERMINAL_CODE = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")


def modelfile(gguf_name: str, template: str, context: int, reply_limit: int) -> str:
    """Return a Modelfile that lies beside its GGUF file, and decodes as the run was scored."""
    return (
        f'FROM "./{gguf_name}"\n'
        "# Ollama's OpenAI API sets a temperature of 1 by itself. To sample, raise top_k.\n"
        "PARAMETER top_k 1\n"
        "PARAMETER temperature 0\n"
        "PARAMETER repeat_penalty 1\n"
        f"PARAMETER num_ctx {min(context, _CONTEXT)}\n"
        f"PARAMETER num_predict {reply_limit}\n"
        f'TEMPLATE """{template}"""\n'
    )


def go_template(codec: ChatCodec, built_in: BuiltIn) -> str:
    """Return a template in Go that writes the prompts of the codec, with the built-in parts."""
    template = ChatTemplate(codec.tokenizer, built_in.template_options)
    takes_tools = probes.FIRST_TOOL in template.probe([QUESTION], probes.TOOLS, prompting=True)
    call_tag = _call_tag(codec.tool_format.syntax) if takes_tools else _NO_TAG
    layout = learn_layout(template, takes_tools)
    if not layout.is_exact:
        warn(
            "This model's chat template cannot be written exactly for Ollama, so some chats get "
            "other prompts there than in the run. llama-server runs the template itself."
        )

    listed_tools = {}
    if layout.shows_tools:
        for tool in built_in.tools:
            listed_tools[tool["function"]["name"]] = layout.listed(tool, template)
    system = built_in.system or ""
    prompt = built_in.prompt
    if prompt:
        system = ""
        if prompt[0]["role"] == "system":
            system = prompt[0]["content"]
            prompt = prompt[1:]
    return _render(
        layout=layout,
        call_tag=call_tag,
        reasons=codec.reasons,
        listed_tools=listed_tools,
        ranks=_arguments_by_rank(built_in.tools),
        system=system,
        prompt=prompt,
        text_slot=TEXT_SLOT,
    )


def warn_of_unparsed_calls(syntax: CallSyntax, tools: Tools) -> None:
    """Say so if the format that a run has learned keeps servers from returning its calls."""
    if syntax.listed:
        warn(
            "This run's calls do not have JSON arguments, so Ollama returns them as text, and "
            "llama-server may fail on a request that has `tools`. `transformers serve` parses them."
        )
    misread = misread_by_ollama(syntax, tools)
    if misread:
        warn(
            f"In this run's format, Ollama drops a call that has an argument called `name`, as "
            f"those of {first_few(misread)} may. Serve it with llama-server, or train a new run."
        )


def require_ollama() -> None:
    """Refuse to go on if the `ollama` command is not installed."""
    if not shutil.which("ollama"):
        raise InputError("--ollama needs the `ollama` command, which is not on PATH.")


def create(name: str, modelfile_path: Path) -> None:
    """Add the model to the running Ollama, in place of any other of that name."""
    command = ["ollama", "create", "-f", str(modelfile_path), "--", name]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        last_line = _TERMINAL_CODE.sub("", done.stderr).strip().rpartition("\n")[2]
        raise InputError(
            f"The files are written, but Ollama did not take them. {last_line}\n"
            f"To try again: {shlex.join(command)}"
        )


def _call_tag(syntax: CallSyntax) -> str:
    """Return the text after which Ollama looks for a tool's name and a JSON object."""
    if syntax.listed:  # It would take an argument that is an object for all the arguments.
        return _NO_TAG
    return syntax.opening.partition("{")[0].strip()


def _arguments_by_rank(tools: Tools) -> list[list[str]]:
    """Return each tool's first argument as `tool.key`, then each one's second, and so on."""
    ranks: dict[int, list[str]] = {}
    for tool in tools:
        function = tool["function"]
        properties = function.get("parameters", {}).get("properties") or {}
        for rank, key in enumerate(properties):
            ranks.setdefault(rank, []).append(f"{function['name']}.{key}")
    return list(ranks.values())


def _render(**variables: object) -> str:
    environment = Environment(
        block_start_string="<%",
        block_end_string="%>",
        variable_start_string="<<",
        variable_end_string=">>",
        comment_start_string="<#",
        comment_end_string="#>",
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=StrictUndefined,
    )
    environment.filters["go"] = _go_literal
    source = (files(__package__) / "ollama_template.jinja").read_text("utf-8")
    return environment.from_string(source).render(variables)


def _go_literal(text: str) -> str:
    """Quote a text for Go, in ASCII, since a Modelfile loses characters that do not print."""
    quoted = json.dumps(text, ensure_ascii=False)
    return re.sub(r"[^ -~]", lambda found: f"\\U{ord(found[0]):08x}", quoted)
