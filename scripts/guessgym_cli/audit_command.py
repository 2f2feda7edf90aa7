"""Check an environment and its data, with no model. Exits 1 on a defect."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from guessgym.errors import DataWarning
from guessgym.evaluation.audit import Finding, audit
from guessgym.evaluation.clean_copy import write_clean_copy
from guessgym.terminal import print_table, say
from guessgym_cli import options


def run(argv: Sequence[str]) -> int:
    parser = options.new_parser("audit", __doc__)
    options.add_env(parser)
    parser.add_argument(
        "--write-clean", type=Path, metavar="DIR", help="write the splits without near copies"
    )
    options.add_json(parser)
    args = parser.parse_args(argv)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DataWarning)
        game = options.game(args)
    report = audit(game)
    if args.write_clean:
        report["clean_copy"] = write_clean_copy(game, args.write_clean)
    report["warnings"] = [str(w.message) for w in caught if issubclass(w.category, DataWarning)]
    if args.json:
        options.print_json({"task": args.task or game.name, **report})
        return int(not report["ok"])
    sizes = report["examples"]
    names = list(dict.fromkeys(name for scores in report["policies"].values() for name in scores))
    print_table(
        f"{args.task or args.dataset}: {sizes['train']} train and {sizes['eval']} eval examples. "
        "Scores on eval:",
        ["policy", *names],
        [
            [policy, *(f"{scores[n]:.3f}" if n in scores else "" for n in names)]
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
    if clean := report.get("clean_copy"):
        said = "Wrote {train} and {eval}, without {removed} train rows that copy one in eval."
        say(said.format_map(clean))
    say("No defect found." if report["ok"] else "The audit failed. --json lists every row.")
    return int(not report["ok"])
