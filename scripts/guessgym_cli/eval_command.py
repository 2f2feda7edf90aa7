"""Evaluate a model on an environment's held-out episodes. Exits 1 if any call failed."""

import argparse
import re
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from guessgym.clients.api import OPENAI_URL
from guessgym.clients.player import ApiPlayer
from guessgym.data.splits import capped
from guessgym.errors import InputError, warn
from guessgym.evaluation.runner import evaluate
from guessgym.evaluation.saved import SavedEvaluation, default_folder
from guessgym.evaluation.statistics import written
from guessgym.files import sole_writer, write_json
from guessgym.game import MAX_TURNS, REPLY_TOKENS, Game
from guessgym.hashes import file_hash
from guessgym.jobs.game import JOB
from guessgym.registry import find_task
from guessgym.task import SPLITS
from guessgym.terminal import note, print_table, say
from guessgym.types import Case, Player
from guessgym_cli import options
from guessgym_train.runs import record
from guessgym_train.runs.folder import RunFolder

_OPENAI_MODEL = re.compile(r"(?:openai/)?((?:gpt-(?!oss)|chatgpt-|o\d(?:-|$)|ft:).*)")
_TRAIN_EXAMPLES = 200
_EPISODES_AT_ONCE = {"api": 512, "local": 64}


def run(argv: Sequence[str]) -> int:
    args = _parse(argv)
    count = args.num_examples
    args.num_examples = -1 if count is None else count
    game, cases = _held_out(args)
    if args.split == "train":
        positions = capped(
            list(range(game.size("train"))), _TRAIN_EXAMPLES if count is None else count
        )
        cases = [Case("train", position) for position in positions]
    elif len(cases) < args.num_examples:
        argument = game.task and game.task.eval_size_argument
        more = f"raise {argument} with -a" if argument else "give more eval data"
        warn(f"-n {args.num_examples}, but eval has {len(cases)} examples. For more, {more}.")
    settings = {**_describe(game), "task": args.task or game.name, "model": args.model}
    settings |= {"split": "train"} if args.split == "train" else {}
    openai_model = None if Path(args.model).is_dir() else _OPENAI_MODEL.fullmatch(args.model)
    player: Player
    if remote := args.base_url or openai_model:
        name = openai_model[1] if openai_model and not args.base_url else args.model
        connect = partial(options.api_chat, args, name, OPENAI_URL, "OPENAI_API_KEY")
        settings["base_url"] = connect().address
        player = ApiPlayer(connect, args.max_tokens, args.temperature)
    else:
        from guessgym_train.predict.local import local_player

        # As in training, a turn of a game is cut where the run cut it.
        trained = RunFolder.holding(args.model) if not find_task(game.name) else None
        usual = trained and trained.read_run()["settings"]["max_completion_length"]
        args.max_tokens = args.max_tokens or usual or REPLY_TOKENS
        if args.temperature is None:  # greedy repeats would all be the same
            args.temperature = float(args.rollouts_per_example > 1)
        player = local_player(args.model, game, args.max_tokens, args.temperature, args.device)
        weights = sorted(Path(args.model).glob("*.safetensors"))
        settings["weights_changed"] = [path.stat().st_mtime_ns for path in weights]
    settings |= {"max_tokens": args.max_tokens, "temperature": args.temperature}
    with ExitStack() as stack:
        saved = None
        if args.save_results or args.output_dir:
            folder = args.output_dir or default_folder(settings)
            stack.enter_context(sole_writer(folder / "rollouts.jsonl"))
            saved = SavedEvaluation.begin(folder, settings)
            note(f"Saving to {folder}. The same command resumes.")
        batch = _EPISODES_AT_ONCE["api" if remote else "local"]
        others = {}
        if args.embedding_baseline:
            from guessgym_train.models.embeddings import embedding_baseline

            others = embedding_baseline(game, cases)
        report, rollouts = evaluate(
            game, cases, player, batch, args.rollouts_per_example, saved, others
        )
        if game.origin.foreign and report["unscored"] and not rollouts:
            raise InputError("Every prompt is too long for the model, with --max-tokens added.")
        report = {"task": settings["task"], "model": args.model, **report}
        if saved:
            report["saved_to"] = str(saved.folder)
            write_json(saved.folder / "report.json", report)
    if args.report_to == "wandb" and rollouts:
        from guessgym_train.runs.dashboards.wandb_log import log_one_evaluation

        folder = saved.folder if saved else Path()
        log_one_evaluation(game, settings | {"project": args.project}, report, rollouts, folder)
    options.print_json(report) if args.json else _print(report)
    if report["cut_off"]:
        warn(f"{report['cut_off']} replies were cut off. Raise --max-tokens.")
    if report["refused"]:
        warn(f"{report['refused']} replies were refusals, and are scored as wrong.")
    if report["truncated"]:
        warn(f"Episodes ended at --max-turns, or by the model's context: {report['truncated']}")
    if report["unscored"]:
        cause = (
            "the prompt is too long for the model"
            if game.origin.foreign
            else "every reward gave None"
        )
        warn(f"{report['unscored']} episodes are left out, since {cause}.")
    for message, count in report["error_messages"].items():
        note(f"error: {count} calls failed and are not scored: {message}")
    return int(report["errors"] > 0)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = options.new_parser("eval", __doc__)
    options.add_env(parser)
    add, at_least = parser.add_argument, options.at_least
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
    add("--project", default="guessgym", help="of W&B, unless WANDB_PROJECT is set")
    options.add_device(parser)
    options.add_api(parser, concurrency=16)
    options.add_json(parser)
    return parser.parse_args(argv)


def _held_out(args: argparse.Namespace) -> tuple[Game, list[Case]]:
    """An adapter is evaluated on its own run's split: another could hold its train rows."""
    folder = RunFolder.holding(args.model)
    if not folder and not args.task and not args.dataset:
        raise InputError("Name an environment or a --dataset. Only a run folder knows its own.")
    name = args.task or (args.dataset and JOB)
    if not folder or (name and not record.is_own_env(folder.read_run(), name)):
        game = options.game(args)
        return game, game.held_out(args.num_examples)
    run, arguments = folder.read_run(), options.env_arguments(args)
    if options.job_arguments(args) and run["env_id"] != JOB:
        raise InputError(f"{folder.path} is no run on a --dataset, so it takes no job's flags.")
    game = record.reopen(run, args.task, *arguments)
    game = game.with_turns(args.max_turns, args.history)
    if game.data_hash() == run["data_hash"] or not game.has_examples or args.eval_dataset:
        return game, game.held_out(args.num_examples)
    if any(run["task_arguments"].get(name) != value for name, value in arguments[0].items()):
        warn("The data or its split is not the run's own, so eval may hold rows it was trained on.")
        return game, game.held_out(args.num_examples)
    return game, capped(record.surely_held_out(folder, game, game.held_out(-1)), args.num_examples)


def _describe(game: Game) -> dict[str, Any]:
    """What a saved evaluation must share with this one to be continued."""
    arguments = game.origin.all_arguments if game.task else dict(game.origin.arguments)
    settings: dict[str, Any] = {"task_arguments": arguments, "data_hash": game.data_hash()}
    if game.history == "last":
        settings["history"] = game.history
    if game.origin.files:
        settings["files"] = [file_hash(file) for file in game.origin.files]
    if game.origin.source:
        settings["source_hash"] = game.origin.source_hash()
    return settings if game.max_turns == MAX_TURNS else {**settings, "max_turns": game.max_turns}


def _print(report: dict[str, Any]) -> None:
    metric, levels = report["success_metric"], report["levels"]
    levels = levels if len(levels) > 1 else {}
    rows = [[name, written(value)] for name, value in report["metrics"].items()]
    rows += [[f"pass@{k}", written(value)] for k, value in report["pass_at_k"].items()]
    if report.get("macro_f1") is not None:
        rows.append(["macro F1", f"{report['macro_f1']:.3f}"])
    title = "{model} on {task}: {rollouts} rollouts, {errors} errors".format_map(report)
    print_table(title, ["metric", "mean [95% interval]"], rows)
    for title, scores in (("By level", levels), ("Baselines", report["baselines"])):
        if scores:
            rows = [[name, written(s[metric]), written(s["reward"])] for name, s in scores.items()]
            print_table(title, ["", metric, "reward"], rows)
    if labels := sorted(report.get("labels", {}).items(), key=lambda item: item[1]["f1"])[:10]:
        names = ["precision", "recall", "f1"]
        rows = [[label[:40], *(f"{s[n]:.2f}" for n in names), s["support"]] for label, s in labels]
        print_table("Weakest labels (--json has all)", ["label", *names, "examples"], rows)
    if confusions := report["confusions"][:5]:
        rows = [
            [c["answer"][:40], c["guess"][:40] or "(no answer)", c["count"]] for c in confusions
        ]
        print_table("Commonest confusions", ["answer", "guess", "times"], rows)
    if usage := report["usage"]:
        counts = (f"{count:,} {name.replace('_', ' ')}" for name, count in usage.items())
        say(f"This command used {' and '.join(counts)}.")
    if "saved_to" in report:
        say(f"Saved in {report['saved_to']}")
