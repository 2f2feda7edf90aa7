"""Play a task in the terminal. Type the bare answer or a whole reply; Ctrl-D ends the game."""

import random
from collections.abc import Sequence

from guessgym.errors import InputError
from guessgym.task import SPLITS
from guessgym.terminal import say
from guessgym_cli import options


def run(argv: Sequence[str]) -> None:
    parser = options.new_parser("play", __doc__)
    options.add_task(parser)
    parser.add_argument("-n", "--num-examples", type=options.at_least(1), default=10, metavar="N")
    parser.add_argument("--split", choices=SPLITS, default="train")
    parser.add_argument("--seed", type=int, help="for the same questions each time")
    args = parser.parse_args(argv)
    env = options.open_env(args.task, options.task_arguments(args), args.split)
    if not env.num_examples:
        raise InputError(f"The {args.split} split has no examples.")
    task, successes = env.task, []
    rewards: list[float] = []
    rounds = min(args.num_examples, env.num_examples)
    for index in random.Random(args.seed).sample(range(env.num_examples), rounds):
        prompt, info = env.reset(options={"index": index})
        say(f"\nQuestion {len(rewards) + 1} of {rounds} (level: {info['level']})\n{prompt}")
        try:
            typed = input("> ")
        except (EOFError, KeyboardInterrupt):
            break
        _, reward, _, _, info = env.step(
            typed if f"<{task.answer_tag}>" in typed else task.reply(typed)
        )
        rewards.append(reward)
        successes.append(info["metrics"][task.success_metric])
        verdict = "Right" if successes[-1] == 1 else f"The answer is {info['answer']}"
        say(f"{verdict}. Reward {reward:.2f}.")
    say(f"\nYou scored {sum(successes):.3g} of {len(rewards)}, for a reward of {sum(rewards):.2f}.")
