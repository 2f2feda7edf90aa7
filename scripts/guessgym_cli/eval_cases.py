"""What `guessgym eval` scores: which game, which of its cases, and with how long a reply."""

import argparse
from pathlib import Path
from typing import NamedTuple

from guessgym.errors import InputError, warn
from guessgym.game import REPLY_TOKENS, Game
from guessgym.jobs.game import JOB, JobGame
from guessgym.registry import find_task
from guessgym.types import Case
from guessgym_cli import options
from guessgym_train.runs.card import Card
from guessgym_train.runs.folder import RunFolder
from guessgym_train.runs.reopening import is_own_env, reopen, what_changed
from guessgym_train.runs.rows import trained_on, unseen_cases

_TRAIN_EXAMPLES = 200
_TOKENS_OF_CALLS = 512  # One reply may hold several, each with its arguments in JSON.


class Subject(NamedTuple):
    """The game that is evaluated."""

    game: Game
    name: str
    run: RunFolder | None = None  # The game is this run's own.
    is_named_run: bool = False  # The run stands in place of ENV, and the model is another.


def open_subject(args: argparse.Namespace) -> Subject:
    """Open the game that the command names, or else the one that its model was trained on."""
    if args.task and Path(args.task, "run.json").exists():
        run = RunFolder(args.task)
        game = _reopen(args, run, name=None)
        return Subject(game, game.name, run, is_named_run=True)

    trained = RunFolder.holding(args.model)
    name = JOB if args.dataset and not args.task else args.task
    if trained and (not name or is_own_env(trained.read_run(), name)):
        game = _reopen(args, trained, args.task)
        return Subject(game, args.task or game.name, trained)
    if not name:
        raise InputError("Name an environment or a --dataset. Only a run folder knows its own.")
    game = options.game(args)
    return Subject(game, args.task or game.name)


def _reopen(args: argparse.Namespace, run: RunFolder, name: str | None) -> Game:
    record = run.read_run()
    if options.job_arguments(args) and record.env_id != JOB:
        raise InputError(f"{run.path} is no run on a --dataset, so it takes no job's flags.")
    arguments, eval_arguments = options.env_arguments(args)
    game = reopen(run, name, arguments, eval_arguments, args.trust)
    if game.has_examples and not arguments and game.data_hash() != record.data_hash:
        warn(f"The data is not as {run.path} read it ({what_changed(run, game)}).")
    return game.with_turns(args.max_turns, args.history)


def choose_cases(args: argparse.Namespace, subject: Subject) -> list[Case]:
    """Return the cases to play. None of eval is a row that the model was trained on."""
    game = subject.game
    if args.split == "train":
        count = _TRAIN_EXAMPLES if args.num_examples is None else args.num_examples
        return game.sample("train", min(count, game.size("train")))

    seen = trained_on(args.model, args.trust)
    if subject.run and subject.is_named_run:
        seen |= trained_on(subject.run.path, args.trust)
    count = -1 if args.num_examples is None else args.num_examples
    cases = unseen_cases(game, seen, count)
    if not cases and count != 0 and game.size("eval"):
        raise InputError(f"{args.model} was trained on every eval row. Name other data.")

    if len(cases) < count:
        argument = game.task.eval_size_argument if game.task else None
        remedy = f"raise {argument} with -a" if argument else "give more eval data"
        warn(f"-n {count}, but eval has {len(cases)} examples. For more, {remedy}.")
    return cases


def reply_limit(model: str, subject: Subject) -> int:
    """Return a limit on a local model's reply that fits both its run and the game."""
    game = subject.game
    card = Card.of(model)
    in_training = (card.max_completion_length if card else None) or 0

    # On its own data, a turn is cut where the run cut it, so that the score is the run's.
    own_run = None if subject.is_named_run or find_task(game.name) else subject.run
    if in_training and own_run and own_run.read_run().data_hash == game.data_hash():
        return in_training

    longest_answer = 0
    if game.rows and game.labels:
        replies = (game.labels.gold_reply(example) for example in game.rows.eval if example.answer)
        # A token has at least one byte, and the reply's end takes one more.
        longest_answer = max(
            (len(each.encode(errors="replace")) + 1 for each in replies), default=0
        )
    is_untrained = not card and not Path(model, "adapter_config.json").exists()
    for_calls = _room_for_calls(model) if is_untrained and _may_make_calls(game) else 0
    return max(REPLY_TOKENS, in_training, longest_answer, for_calls)


def _room_for_calls(model: str) -> int:
    """Return a limit for replies with calls, which leaves most of the context to the prompt."""
    from guessgym_train.models.loading import load_config  # These import torch.
    from guessgym_train.models.policy import context_of

    context = context_of(load_config(model))
    return min(_TOKENS_OF_CALLS, context // 4) if context else _TOKENS_OF_CALLS


def _may_make_calls(game: Game) -> bool:
    """Tell whether any row of a job has tools."""
    return isinstance(game, JobGame) and any(game.tools_of(each) for each in game.rows.eval)
