"""Print, as JSON, the rewards that FutureX-Past gives its own gold answers."""

import argparse
import json
import sys

from guessgym.adapters.tasks import task_game
from guessgym.evaluation.statistics import means
from guessgym.registry import load_task
from guessgym.rollouts import scripted
from guessgym.task import SPLITS
from guessgym.terminal import run_command
from guessgym.types import Case


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--num-train", type=int, default=10)
    parser.add_argument("--num-eval", type=int, default=3)
    parser.add_argument("--use-think", type=str.lower, choices=["true", "false"], default="true")
    parser.add_argument("--data-dir", help="Parquet shards to use in place of the hub")
    args = parser.parse_args()
    arguments = {
        "num_train_examples": args.num_train,
        "num_eval_examples": args.num_eval,
        "use_think": args.use_think == "true",
        "data_dir": args.data_dir,
    }
    game = task_game(load_task("futurex-past", arguments))
    report, ok = {}, True
    for split in SPLITS:
        cases = [Case(split, position) for position in range(game.size(split))]
        rollouts = scripted(game, cases, lambda episode: game.task.gold_reply(episode.example))
        report[split] = {"examples": len(rollouts), **means(rollouts)}
        ok &= all(min(rollout.metrics.values()) == 1 for rollout in rollouts)
    print(json.dumps({"ok": ok, **report}, indent=2))
    return int(not ok)


if __name__ == "__main__":
    sys.exit(run_command(main))
