"""Evaluate a model on an environment's held-out episodes. Exits 1 if any call failed."""

import argparse
import re
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from guessgym.clients.api import openai_url
from guessgym.clients.player import ApiPlayer
from guessgym.errors import InputError
from guessgym.evaluation.runner import evaluate
from guessgym.evaluation.saved import SavedEvaluation, default_folder
from guessgym.files import sole_writer, write_json
from guessgym.game import MAX_TURNS, Game
from guessgym.hashes import file_hash
from guessgym.secrets import masked
from guessgym.task import SPLITS
from guessgym.terminal import note
from guessgym.types import Case, Player
from guessgym_cli import options
from guessgym_cli.eval_cases import Subject, choose_cases, open_subject, reply_limit
from guessgym_cli.eval_output import print_report, warn_of_shortfalls
from guessgym_train.runs import migrations

if TYPE_CHECKING:  # An API's model is evaluated without torch.
    from guessgym_train.models.policy import Policy

_OPENAI_MODEL = re.compile(r"(?:openai/)?((?:gpt-(?!oss)|chatgpt-|o\d(?:-|$)|ft:).*)")
_EPISODES_AT_ONCE_BY_API = 512
_EPISODES_AT_ONCE_LOCALLY = 64


def run(argv: Sequence[str]) -> int:
    """Run the command, and return its exit status."""
    args = _parse(argv)
    subject = open_subject(args)
    if args.output_dir:
        game = migrations.for_saved_evaluation(args.output_dir, subject.game)
        subject = subject._replace(game=game)
    with closing(subject.game):
        report = _evaluate(args, subject, choose_cases(args, subject))

    if args.json:
        options.print_json(report)
    else:
        print_report(report)
    warn_of_shortfalls(report)
    return 1 if report["errors"] else 0


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = options.new_parser("eval", __doc__)
    options.add_env(parser, also="a run folder, for its own held-out rows")
    add = parser.add_argument
    at_least = options.at_least
    add("-m", "--model", required=True, help="hub model, folder, run folder or API model")
    add("-n", "--num-examples", type=at_least(-1), metavar="N", help="default: all; 200 of train")
    add("--split", choices=SPLITS, default="eval", help="train, to make demos with a teacher")
    add("-r", "--rollouts-per-example", type=at_least(1), default=1, metavar="N")
    add("-t", "--max-tokens", type=at_least(1), metavar="N", help="of a reply")
    add(
        "-T",
        "--temperature",
        type=at_least(0, float),
        help="default: 0, or 1 with -r; an API's own",
    )
    add("-s", "--save-results", action="store_true", help="save each rollout, and resume")
    add("-o", "--output-dir", type=Path, metavar="DIR", help="save in this folder")
    add("--embedding-baseline", action="store_true", help="also fit all-MiniLM-L6-v2, a download")
    add("--report_to", "--report-to", choices=["wandb", "none"], help="log it as a W&B run")
    add("--log_rows", "--log-rows", action="store_true", help="let W&B have texts and replies")
    add("--project", default="guessgym", help="of W&B, unless WANDB_PROJECT is set")
    add("--constrain", type=_truth, metavar="BOOL", help="false lets a local model decode freely")
    add("--tool_prompt", "--tool-prompt", choices=["short", "full"], help="of a local model")
    options.add_trust(parser)
    options.add_device(parser)
    options.add_api(parser, concurrency=16)
    options.add_json(parser)
    return parser.parse_args(argv)


def _truth(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError("must be true or false")
    return text.lower() == "true"


def _evaluate(args: argparse.Namespace, subject: Subject, cases: list[Case]) -> dict[str, Any]:
    """Play the cases, save and log the results as asked, and return the report."""
    game = subject.game
    settings = {**_describe(game), "task": subject.name, "model": args.model}
    if args.split == "train":
        settings["split"] = "train"

    api_model = _api_model(args)
    if api_model:
        player, of_player = _api_player(args, api_model, subject)
    else:
        player, of_player = _local_player(args, subject)
    settings |= of_player

    other_baselines = {}
    if args.embedding_baseline:
        from guessgym_train.models.embeddings import embedding_baseline

        other_baselines = embedding_baseline(game, cases)

    with ExitStack() as stack:
        saved = None
        if args.save_results or args.output_dir:
            folder = args.output_dir or default_folder(settings)
            stack.enter_context(sole_writer(folder / "rollouts.jsonl"))
            saved = SavedEvaluation.begin(folder, settings)
            note(f"Saving to {folder}. The same command resumes.")

        batch = _EPISODES_AT_ONCE_BY_API if api_model else _EPISODES_AT_ONCE_LOCALLY
        scores, rollouts = evaluate(
            game, cases, player, batch, args.rollouts_per_example, saved, other_baselines
        )
        if scores["unscored"] and not rollouts and not scores["errors"]:
            raise InputError(
                "No episode was scored. Every prompt is too long for the model, with --max-tokens "
                "added, or every reward gave None."
            )
        report = {"task": subject.name, "model": args.model, **scores}
        if saved:
            report["saved_to"] = str(saved.folder)
            write_json(saved.folder / "report.json", report)

    if args.report_to == "wandb" and rollouts:
        from guessgym_train.runs.dashboards.wandb_log import log_one_evaluation

        logged = masked(settings | {"project": args.project})
        folder = saved.folder if saved else Path()
        log_one_evaluation(game, logged, report, rollouts, folder, args.log_rows)
    return report


def _api_model(args: argparse.Namespace) -> str | None:
    """Return the name under which an API serves the model, or None if it runs here."""
    if args.base_url:
        return str(args.model)
    if Path(args.model).is_dir():
        return None
    of_openai = _OPENAI_MODEL.fullmatch(args.model)
    return of_openai[1] if of_openai else None


def _api_player(
    args: argparse.Namespace, model: str, subject: Subject
) -> tuple[Player, dict[str, Any]]:
    """Return the player, and what a saved evaluation stores of it."""
    temperature = args.temperature
    if temperature is None and subject.is_named_run and args.rollouts_per_example == 1:
        temperature = 0.0  # The run's own scores are of greedy decoding.
    url = args.base_url or openai_url()
    connect = partial(options.api_chat, args, model, url, "OPENAI_API_KEY")
    stored = {
        "base_url": connect().address,
        "max_tokens": args.max_tokens,
        "temperature": temperature,
    }
    return ApiPlayer(connect, args.max_tokens, temperature), stored


def _local_player(args: argparse.Namespace, subject: Subject) -> tuple[Player, dict[str, Any]]:
    """Return the player, and what a saved evaluation stores of it."""
    from guessgym_train.predict import local

    max_tokens = args.max_tokens or reply_limit(args.model, subject)
    temperature = args.temperature
    if temperature is None:  # Greedy repeats would all be the same.
        temperature = 1.0 if args.rollouts_per_example > 1 else 0.0

    weights = sorted(Path(args.model).glob("*.safetensors"))
    stored: dict[str, Any] = {
        "weights_changed": [file.stat().st_mtime_ns for file in weights],
        "max_tokens": max_tokens,
        "temperature": temperature,
    }
    if args.constrain is not None:
        stored["constrain"] = args.constrain
    if args.tool_prompt:
        stored["tool_prompt"] = args.tool_prompt

    def load() -> "Policy":
        game = subject.game
        return local.load_policy(args.model, game, args.device, args.constrain, args.tool_prompt)

    return local.local_player(load, max_tokens, temperature), stored


def _describe(game: Game) -> dict[str, Any]:
    """Return what a saved evaluation must share with this one to be continued."""
    origin = game.origin
    settings: dict[str, Any] = {
        "task_arguments": origin.all_arguments if game.task else dict(origin.arguments),
        "data_hash": game.data_hash(),
    }
    if game.history == "last":
        settings["history"] = game.history
    if origin.files:
        settings["files"] = [file_hash(file) for file in origin.files]
    if origin.source:
        settings["source_hash"] = origin.source_hash()
    if game.max_turns != MAX_TURNS:
        settings["max_turns"] = game.max_turns
    return settings
