"""Making tool calls, and playing a job with replies that a test has written."""

import json

from guessgym.calls import tool_call
from guessgym.jobs.game import open_job
from guessgym.play import play, replying
from guessgym.rollouts import record
from guessgym.tools.toolbox import Toolbox
from guessgym.types import Case, Reply


def call(name, /, **arguments):
    return tool_call(0, 0, name, arguments)


def calling(*calls):
    return Reply("", message={"role": "assistant", "content": "", "tool_calls": list(calls)})


def outcomes(tools, *calls, **options):
    """The outcomes of one message's calls."""
    return Toolbox(tools, **options).start_episode({}).begin(calls)()


def job_with_answer(folder, answer, reward, **options):
    """A job in which every row has this answer."""
    rows = [json.dumps({"prompt": f"Question {n}", "answer": answer}) for n in range(2)]
    (folder / "rows.jsonl").write_text("\n".join(rows))
    return open_job(str(folder / "rows.jsonl"), reward, **options)


def played(game, *scripts):
    """The first train row, played once with each script: a reply, or a list of them."""
    replies = [iter(script if isinstance(script, list) else [script]) for script in scripts]
    cases = [Case("train", 0, repeat) for repeat in range(len(scripts))]
    episodes = play(game, cases, replying(lambda episode: next(replies[episode.row])))
    return [None if episode.unscored else record(game, episode) for episode in episodes]


def rewards_of(game, *scripts):
    return [rollout.reward for rollout in played(game, *scripts)]
