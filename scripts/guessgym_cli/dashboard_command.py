"""Save a ready workspace in your W&B project. It needs a W&B login."""

import os
from collections.abc import Sequence

from guessgym.terminal import say
from guessgym_cli import options


def run(argv: Sequence[str]) -> None:
    """Save the workspace, and print its address."""
    parser = options.new_parser("dashboard", __doc__)
    parser.add_argument("--entity", default=os.environ.get("WANDB_ENTITY"), help="default: yours")
    parser.add_argument("--project", default=os.environ.get("WANDB_PROJECT", "guessgym"))
    parser.add_argument("--env", default="CzechBeer-v0", metavar="ID", help="or job, for any job")
    args = parser.parse_args(argv)
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

    from guessgym_train.runs.dashboards.workspace import save_workspace

    say(save_workspace(args.entity, args.project, args.env))
