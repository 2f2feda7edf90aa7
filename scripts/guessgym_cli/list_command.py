"""Show the tasks and their arguments."""

import json
from collections.abc import Sequence

from guessgym.registry import gymnasium_id, installed_tasks, task_class
from guessgym.terminal import print_table
from guessgym_cli import options


def run(argv: Sequence[str]) -> None:
    """Print a table for the task that is named, or for each installed one."""
    parser = options.new_parser("list", __doc__)
    parser.add_argument("task", nargs="?", metavar="ID", help="only this task")
    args = parser.parse_args(argv)
    names = [gymnasium_id(args.task)] if args.task else sorted(installed_tasks())
    for name in names:
        _print_task(name)


def _print_task(name: str) -> None:
    task = task_class(name)
    rows = []
    for argument, field in task.config_class.model_fields.items():
        default = json.dumps(field.get_default(call_default_factory=True), default=str)
        if argument in task.gymnasium_defaults:
            default += f" ({task.gymnasium_defaults[argument]} as {name})"
        rows.append([argument, default, field.description or ""])
    docstring = (task.__doc__ or "").strip()
    summary = docstring.partition("\n")[0]
    verifiers_id = task.verifiers_id or installed_tasks()[name].module.replace("_", "-")
    print_table(f"{name}, or {verifiers_id}: {summary}", ["argument", "default", ""], rows)
