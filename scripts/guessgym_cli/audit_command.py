"""Check a task and its data, with no model. Exits 1 on a defect."""

import warnings
from collections.abc import Sequence

from guessgym.errors import DataWarning
from guessgym.evaluation.audit import Finding, audit
from guessgym.terminal import print_table, say
from guessgym_cli import options


def run(argv: Sequence[str]) -> int:
    parser = options.new_parser("audit", __doc__)
    options.add_task(parser)
    options.add_json(parser)
    args = parser.parse_args(argv)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DataWarning)
        env = options.open_env(args.task, options.task_arguments(args))
    report = audit(env)
    report["warnings"] = [str(w.message) for w in caught if issubclass(w.category, DataWarning)]
    if args.json:
        options.print_json({"task": args.task, **report})
        return int(not report["ok"])
    sizes, names = report["examples"], ["reward", *env.task.weights]
    print_table(
        f"{args.task}: {sizes['train']} train and {sizes['eval']} eval examples. Scores on eval:",
        ["policy", *names],
        [
            [policy, *(f"{scores[n]:.3f}" for n in names)]
            for policy, scores in report["policies"].items()
        ],
    )
    if balance := list(report["class_balance"].items()):
        (top, most), (bottom, least) = balance[0], balance[-1]
        say(f"Train has {len(balance)} labels, from {most} examples ({top}) to {least} ({bottom}).")
    for message in report["warnings"]:
        say(f"warning: {message}")
    for finding in (Finding(**record) for record in report["findings"]):
        say(f"{'DEFECT' if finding.defect else 'warning'}: {finding}")
    say("No defect found." if report["ok"] else "The audit failed. --json lists every row.")
    return int(not report["ok"])
