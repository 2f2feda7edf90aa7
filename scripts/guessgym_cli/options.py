"""Flags that several subcommands share."""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from typing import Any, TextIO

from guessgym.clients.api import ApiChat
from guessgym.errors import InputError
from guessgym.game import HISTORIES, Game
from guessgym.jobs.game import JOB
from guessgym.loader import open_game
from guessgym.registry import parse_task_arguments

_JOB_FLAGS = (
    "dataset",
    "eval_dataset",
    "prompt_column",
    "encoding",
    "reward",
    "reward_weights",
    "judge_model",
    "judge_base_url",
    "tools",
    "tool_timeout",
    "system_prompt",
    "schema",
    "grammar",
)
_REAL_STDOUT: ContextVar[TextIO] = ContextVar("stdout")


def new_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    """Return the parser of a subcommand."""
    return argparse.ArgumentParser(
        prog=f"guessgym {name}", description=description, allow_abbrev=False
    )


def at_least(least: float, kind: Callable[[str], float] = int) -> Callable[[str], float]:
    """Return a flag's type: a number of this kind that is at least `least`."""

    def number(text: str) -> float:
        value = kind(text)
        if not value >= least:  # Unlike `<`, this refuses NaN.
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return value

    return number


def add_env(parser: argparse.ArgumentParser, also: str = "") -> None:
    """Add the flags that name an environment or a job. `also` is what else ENV may be."""
    add = parser.add_argument
    kinds = ["an id from `guessgym list`", "file.py:Name", *filter(None, [also])]
    add("task", nargs="?", metavar="ENV", help=", or ".join(kinds))
    add("-a", "--env-args", "--env_args", metavar="JSON", help="the environment's arguments")
    add("--eval-env-args", "--eval_env_args", metavar="JSON", help="those that differ for eval")
    add("--max-turns", "--max_turns", type=at_least(1), metavar="N", help="of an episode (16)")
    add("--history", choices=HISTORIES, help="last shows only the latest observation")

    job = parser.add_argument_group("a job, in place of ENV").add_argument
    job("--dataset", metavar="FILE", help="a table of prompts or chats, or a hub id")
    job("--eval-dataset", "--eval_dataset", metavar="FILE", help="by default a fifth is held out")
    job("--prompt-column", "--prompt_column", metavar="NAME", help="by default prompt, or question")
    job("--encoding", help="of text files that are not UTF-8, such as cp1250")
    job("--system-prompt", "--system_prompt", metavar="TEXT", help="or a file; a row's own wins")
    job("--schema", metavar="FILE", help="of replies: a JSON Schema, or FILE.py:PydanticModel")
    job("--grammar", metavar="FILE", help="of replies, in Lark's notation")
    job(
        "--reward",
        metavar="NAME,...",
        help="exact, json, calls, sql:, judge: or FILE.py:NAME; by default the answers decide",
    )
    job("--reward-weights", "--reward_weights", type=float, nargs="+", metavar="W")
    job("--judge-model", "--judge_model", metavar="NAME", help="for --reward judge:FILE")
    job("--judge-base-url", "--judge_base_url", metavar="URL", help="the judge's server")
    job("--tools", metavar="NAME,...", help="FILE.py:NAME, FILE.json or mcp:COMMAND")
    job(
        "--tool-timeout",
        "--tool_timeout",
        type=at_least(0.001, float),
        metavar="SECONDS",
        help="for one call of a tool (60)",
    )


def env_arguments(args: argparse.Namespace) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the arguments that the flags give the env, and those that they give it in eval."""
    arguments = parse_task_arguments(args.env_args, "--env-args") | job_arguments(args)
    eval_arguments = parse_task_arguments(args.eval_env_args, "--eval-env-args")
    return arguments, eval_arguments


def job_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """Return those of a job's flags that were given."""
    return {name: getattr(args, name) for name in _JOB_FLAGS if getattr(args, name)}


def game(args: argparse.Namespace) -> Game:
    """Open the environment or the job that the flags name."""
    names_an_env = args.task and not job_arguments(args)
    names_a_job = args.dataset and not args.task
    if not (names_an_env or names_a_job):
        raise InputError("Name either an environment, or a job by its --dataset.")
    opened = open_game(args.task or JOB, *env_arguments(args))
    return opened.with_turns(args.max_turns, args.history)


def add_trust(parser: argparse.ArgumentParser) -> None:
    """Add `--trust`, to a command that opens a run."""
    parser.add_argument(
        "--trust", action="store_true", help="let someone else's run import the code that it names"
    )


def add_device(parser: argparse.ArgumentParser) -> None:
    """Add `--device`, to a command that may load a model."""
    parser.add_argument("--device", help="of a local model: cpu, cuda, mps; by default the best")


def add_json(parser: argparse.ArgumentParser) -> None:
    """Add `--json`."""
    parser.add_argument("--json", action="store_true", help="print JSON")


@contextmanager
def stdout_for_json_alone(wanted: bool) -> Iterator[None]:
    """Send what a user's code prints to stderr, if stdout is wanted for JSON alone."""
    _REAL_STDOUT.set(sys.stdout)
    with redirect_stdout(sys.stderr if wanted else sys.stdout):
        yield


def print_json(value: object) -> None:
    """Print a command's result on the real stdout."""
    print(json.dumps(value, indent=2), file=_REAL_STDOUT.get(sys.stdout), flush=True)


def add_api(parser: argparse.ArgumentParser, concurrency: int) -> None:
    """Add the flags of an OpenAI-compatible server."""
    add = parser.add_argument
    add("-b", "--base-url", "--api-base-url", metavar="URL", help="an OpenAI-compatible server")
    add(
        "-k", "--api-key-var", metavar="KEY_VAR", help="the environment variable that holds the key"
    )
    add(
        "-c",
        "--max-concurrent",
        type=at_least(1),
        default=concurrency,
        metavar="N",
        help="calls at a time",
    )
    add(
        "--timeout", type=at_least(0.01, float), default=300, metavar="SECONDS", help="for one call"
    )
    add("--max-retries", type=at_least(0), default=4, metavar="N", help="for one call")


def api_chat(args: argparse.Namespace, model: str, default_url: str, usual_key: str) -> Any:
    """Return a client for the server that the flags name, or else for `default_url`."""
    return ApiChat(
        model,
        args.base_url or default_url,
        args.api_key_var,
        usual_key,
        args.max_concurrent,
        args.timeout,
        args.max_retries,
    )
