"""Check an environment and its data, with no model. Exits 1 on a defect."""

import argparse
import warnings
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from guessgym.errors import DataWarning
from guessgym.evaluation.audit import AuditReport, audit
from guessgym.evaluation.clean_copy import CleanCopy, write_clean_copy
from guessgym.game import Game
from guessgym.terminal import print_table, say
from guessgym_cli import options


def run(argv: Sequence[str]) -> int:
    """Run `guessgym audit`, and return its exit status."""
    args = _parse(argv)
    game, data_warnings = _open(args)
    with closing(game):
        report = audit(game)
        clean_copy = write_clean_copy(game, args.write_clean) if args.write_clean else None

    if args.json:
        printed = {"task": args.task or game.name, **asdict(report), "warnings": data_warnings}
        if clean_copy:
            printed["clean_copy"] = clean_copy
        options.print_json(printed)
    else:
        _print_scores(args.task or args.dataset, report)
        _print_findings(report, data_warnings, clean_copy)
    return 0 if report.ok else 1


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = options.new_parser("audit", __doc__)
    options.add_env(parser)
    parser.add_argument(
        "--write-clean", type=Path, metavar="DIR", help="write the splits without near copies"
    )
    options.add_json(parser)
    return parser.parse_args(argv)


def _open(args: argparse.Namespace) -> tuple[Game, list[str]]:
    """Return the game, and the warnings that reading its data gave."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DataWarning)
        game = options.game(args)
    return game, [str(each.message) for each in caught if issubclass(each.category, DataWarning)]


def _print_scores(name: str, report: AuditReport) -> None:
    metrics = dict.fromkeys(metric for scores in report.policies.values() for metric in scores)
    rows = []
    for policy, scores in report.policies.items():
        cells = [f"{scores[metric]:.3f}" if metric in scores else "" for metric in metrics]
        rows.append([policy, *cells])
    sizes = report.examples
    title = f"{name}: {sizes['train']} train and {sizes['eval']} eval examples. Scores on eval:"
    print_table(title, ["policy", *metrics], rows)

    counts = list(report.class_balance.items())
    if counts:
        commonest, most = counts[0]
        rarest, fewest = counts[-1]
        say(
            f"Train has {len(counts)} labels, "
            f"from {most} examples ({commonest}) to {fewest} ({rarest})."
        )


def _print_findings(
    report: AuditReport, data_warnings: Sequence[str], clean_copy: CleanCopy | None
) -> None:
    for message in data_warnings:
        say(f"warning: {message}")
    for finding in report.findings:
        severity = "DEFECT" if finding.defect else "warning"
        say(f"{severity}: {finding}")
    if clean_copy:
        say(
            f"Wrote {clean_copy['train']} and {clean_copy['eval']}, "
            f"without {clean_copy['removed']} train rows that copy one in eval."
        )
    say("No defect found." if report.ok else "The audit failed. --json lists every row.")
