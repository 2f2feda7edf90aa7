"""Flags that several subcommands share."""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from typing import Any

from guessgym.errors import InputError
from guessgym.game import HISTORIES, Game
from guessgym.jobs.game import JOB
from guessgym.loader import open_game
from guessgym.registry import parse_task_arguments

_JSON_OUT: ContextVar[Any] = ContextVar("stdout")


def new_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        prog=f"guessgym {name}", description=description, allow_abbrev=False
    )


def at_least(least: float, kind: type = int) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not (value := kind(text)) >= least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return value

    return number


def add_env(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("task", nargs="?", metavar="ENV", help="an id from `guessgym list`, or file.py:Name")
    add("-a", "--env-args", "--env_args", metavar="JSON", help="the environment's arguments")
    add("--eval-env-args", "--eval_env_args", metavar="JSON", help="those that differ for eval")
    add("--max-turns", "--max_turns", type=at_least(1), metavar="N", help="of an episode (16)")
    add("--history", choices=HISTORIES, help="last shows only the latest observation")
    job = parser.add_argument_group("a job, in place of ENV").add_argument
    job("--dataset", metavar="FILE", help="a table of prompts, or a hub id")
    job("--eval-dataset", "--eval_dataset", metavar="FILE", help="by default a fifth is held out")
    job("--prompt-column", "--prompt_column", metavar="NAME", help="by default prompt, or question")
    job("--reward", metavar="FILE.py:NAME,...", help="functions in TRL's form")
    job("--reward-weights", "--reward_weights", type=float, nargs="+", metavar="W")
    job("--tools", metavar="FILE.py:NAME,...", help="functions for the model to call")


def env_arguments(args: argparse.Namespace) -> tuple[dict[str, Any], dict[str, Any]]:
    return (
        parse_task_arguments(args.env_args, "--env-args") | job_arguments(args),
        parse_task_arguments(args.eval_env_args, "--eval-env-args"),
    )


def job_arguments(args: argparse.Namespace) -> dict[str, Any]:
    names = ("dataset", "eval_dataset", "prompt_column", "reward", "reward_weights", "tools")
    return {name: getattr(args, name) for name in names if getattr(args, name)}


def game(args: argparse.Namespace) -> Game:
    if bool(args.task) == bool(args.dataset) or (args.task and job_arguments(args)):
        raise InputError("Name either an environment, or a job by its --dataset and --reward.")
    opened = open_game(args.task or JOB, *env_arguments(args))
    return opened.with_turns(args.max_turns, args.history)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="of a local model: cpu, cuda, mps; by default the best")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


@contextmanager
def stdout_for_json_alone(wanted: bool) -> Iterator[None]:
    """What a user's code prints then goes to stderr."""
    _JSON_OUT.set(sys.stdout)
    with redirect_stdout(sys.stderr if wanted else sys.stdout):
        yield


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2), file=_JSON_OUT.get(sys.stdout), flush=True)


def add_api(parser: argparse.ArgumentParser, concurrency: int) -> None:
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
    from guessgym.clients.api import ApiChat

    return ApiChat(
        model,
        args.base_url or default_url,
        args.api_key_var,
        usual_key,
        args.max_concurrent,
        args.timeout,
        args.max_retries,
    )
