"""Print, as JSON, the rewards that FutureX-Past gives its own gold answers."""

import argparse
import json
import sys

from guessgym.adapters.tasks import TaskGame, task_game
from guessgym.evaluation.statistics import means
from guessgym.registry import load_task
from guessgym.rollouts import Rollout, scripted
from guessgym.task import SPLITS
from guessgym.terminal import run_command
from guessgym.types import Case


def main() -> int:
    """Print the report, and return 1 unless every gold answer gets 1 in every metric."""
    args = _parse()
    arguments = {
        "num_train_examples": args.num_train,
        "num_eval_examples": args.num_eval,
        "use_think": args.use_think == "true",
        "data_dir": args.data_dir,
    }
    game = task_game(load_task("futurex-past", arguments))

    ok = True
    report = {}
    for split in SPLITS:
        rollouts = _gold_rollouts(game, split)
        report[split] = {"examples": len(rollouts), **means(rollouts)}
        if any(min(rollout.metrics.values()) != 1 for rollout in rollouts):
            ok = False
    print(json.dumps({"ok": ok, **report}, indent=2))
    return 0 if ok else 1


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--num-train", type=int, default=10)
    parser.add_argument("--num-eval", type=int, default=3)
    parser.add_argument("--use-think", type=str.lower, choices=["true", "false"], default="true")
    parser.add_argument("--data-dir", help="Parquet shards to use in place of the hub")
    return parser.parse_args()


def _gold_rollouts(game: TaskGame, split: str) -> list[Rollout]:
    cases = [Case(split, position) for position in range(game.size(split))]
    return scripted(game, cases, lambda episode: game.task.gold_reply(episode.example))


if __name__ == "__main__":
    sys.exit(run_command(main))
