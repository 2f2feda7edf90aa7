"""The `guessgym` command. Each subcommand is a module, imported only when it runs."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

__all__ = ["main"]

_COMMANDS = {
    "list": "show the tasks and their arguments",
    "play": "play an environment in the terminal",
    "audit": "check an environment and its data, with no model",
    "train": "train a LoRA policy with GRPO",
    "eval": "evaluate a local or API model",
    "compare": "paired difference of two runs or saved evaluations",
    "report": "one HTML page for runs and saved evaluations",
    "dashboard": "save a ready W&B workspace",
    "export": "merge a run's adapter into a plain model or a GGUF file",
    "describe": "turn bottle photos into dataset rows",
    "levels": "add shorter descriptions to dataset rows",
    "guess": "ask a trained adapter about a text or a photo",
    "predict": "label every row of a table",
    "demo": "try a run in the browser",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand that `argv` names, and return its exit status."""
    if argv is None:
        argv = sys.argv[1:]
    command = _parser().parse_args(argv[:1] or ["--help"]).command
    flags = argv[1:]

    # These are imported only now, so that --help is quick.
    from guessgym.terminal import run_command
    from guessgym_cli import options
    from guessgym_cli.process import tune_process

    def run() -> int | None:
        module = import_module(f"{__name__}.{command}_command")
        return module.run(flags)

    tune_process()
    with options.stdout_for_json_alone("--json" in flags):
        return run_command(run)


def _parser() -> argparse.ArgumentParser:
    """Return a parser of the subcommand's name alone. Each subcommand parses its own flags."""
    parser = argparse.ArgumentParser(
        prog="guessgym", description="Reinforcement learning for language models, on a laptop."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser
