"""Checking an environment and its data without a language model."""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from guessgym.data.splits import grouped
from guessgym.errors import first_few
from guessgym.evaluation.baselines import baseline_rollouts
from guessgym.evaluation.classical import best_single_word, near_duplicates
from guessgym.evaluation.similar_photos import similar_photos
from guessgym.evaluation.statistics import means
from guessgym.game import Game
from guessgym.rollouts import scripted, seeded_play
from guessgym.task import SPLITS, Example, Task
from guessgym.types import Case

_EVAL_SAMPLE = 3_000
_CONSTANTS_TRIED = 20
_NEAR_DUPLICATE_SHARE = 0.02  # of eval; any real corpus has a few


@dataclass(frozen=True)
class Finding:
    check: str
    defect: bool  # otherwise a warning
    message: str
    rows: Sequence[str] = ()

    def __str__(self) -> str:
        return f"{self.message}{': ' if self.rows else '.'}{first_few(self.rows)}"


def audit(game: Game) -> dict[str, Any]:
    """The report of `guessgym audit --json`."""
    task, cases = game.task, game.held_out(min(game.size("eval"), _EVAL_SAMPLE))
    policies = _policy_scores(game, cases) if cases else {}
    findings = [*data_findings(game), *_policy_findings(game, cases, policies)]
    labels = Counter(e.answer for e in task.examples("train")) if task and task.candidates else {}
    return {
        "ok": not any(finding.defect for finding in findings),
        "examples": {split: game.size(split) for split in SPLITS},
        "success_metric": game.success_metric,
        "policies": policies,
        "class_balance": dict(Counter(labels).most_common()),
        "findings": [asdict(finding) for finding in findings],
    }


def data_findings(game: Game, most_rows: int | None = None) -> Iterator[Finding]:
    for split in SPLITS:
        if not game.size(split):
            yield Finding("empty", True, f"The {split} split is empty")
    if not (task := game.task):
        if game.has_examples:  # a job's prompts often differ in one word, and are meant to
            train, held_out = (
                [game.example(s, n) for n in range(game.size(s))[:most_rows]] for s in SPLITS
            )
            yield from _overlap(train, held_out, fatal=False) if train and held_out else ()
        return
    train, held_out = (task.examples(split)[:most_rows] for split in SPLITS)
    if not game.labels:
        yield Finding("labels", False, "There are no labels, so checks that need them are skipped")
        yield from _overlap(train, held_out)
        return
    everything = list({example.id: example for example in train + held_out}.values())
    if short := [e for e in everything if e.answer and not _gold_earns_maximum(task, e)]:
        yield Finding("gold", True, f"{len(short)} gold answers miss the maximum", _named(short))
    if leaks := [f"{_name(e)} says {word!r}" for e in everything if (word := task.leak(e))]:
        defect = len(leaks) > task.natural_leak_share * len(everything)
        yield Finding("leak", defect, f"{len(leaks)} texts name their own answer", leaks)
    if flaws := [f"{_name(e)}: {flaw}" for e in everything if (flaw := task.flaw(e))]:
        yield Finding("flaw", False, f"{len(flaws)} rows are flawed", flaws)
    same_text = grouped([*everything, *task.set_aside], lambda example: example.text)
    if clashes := [group for group in same_text if len({e.answer for e in group}) > 1]:
        rows = [" / ".join(f"{_name(e)} is {e.answer!r}" for e in group[:4]) for group in clashes]
        yield Finding("contradiction", True, f"{len(rows)} texts have several answers", rows)
    yield from (_photo_overlap if task.shows_photos else _overlap)(train, held_out)
    if task.candidates and train and held_out:
        yield from _label_findings(train, held_out)
        yield from () if task.shows_photos else _shortcut(train, held_out)


def _gold_earns_maximum(task: Task[Any], example: Example) -> bool:
    score = task.score(example, task.gold_reply(example))
    success = score.metrics.get(task.success_metric, 1)
    return success == 1 and score.reward > task.max_reward(example) - 1e-9


def _overlap(
    train: list[Example], held_out: list[Example], fatal: bool = True
) -> Iterator[Finding]:
    in_train = {example.text: example for example in train}
    if copies := [
        f"{_name(e)} = {_name(in_train[e.text])}" for e in held_out if e.text in in_train
    ]:
        yield Finding("duplicate", fatal, f"{len(copies)} eval texts are also in train", copies)
    others = [example for example in held_out[:_EVAL_SAMPLE] if example.text not in in_train]
    if near := [f"{_name(a)} ~ {_name(b)}" for a, b in near_duplicates(train, others)]:
        defect = fatal and len(near) >= _NEAR_DUPLICATE_SHARE * len(others)
        message = f"{len(near)} of {len(others)} eval texts nearly copy one in train"
        yield Finding("near_duplicate", defect, message, near)


def _photo_overlap(train: list[Example], held_out: list[Example]) -> Iterator[Finding]:
    if copies := [f"{_name(a)} ~ {_name(b)}" for a, b in similar_photos(train, held_out)]:
        message = f"{len(copies)} eval photos are the same as one in train, or nearly"
        yield Finding("near_duplicate", True, message, copies)


def _label_findings(train: list[Example], held_out: list[Example]) -> Iterator[Finding]:
    counts = Counter(example.answer for example in train)
    commonest = counts.most_common(1)[0][0]
    majority = sum(example.answer == commonest for example in held_out) / len(held_out)
    if len(counts) == 1:
        yield Finding("balance", True, f"Train has the one label {commonest!r}")
    elif majority >= 0.75:
        yield Finding("balance", False, f"Always answering {commonest!r} scores {majority:.3f}")
    if unseen := [example for example in held_out if example.answer not in counts]:
        yield Finding("balance", False, "Eval has labels that train lacks", _named(unseen))


def _shortcut(train: list[Example], held_out: list[Example]) -> Iterator[Finding]:
    majority = Counter(example.answer for example in held_out).most_common(1)[0][1] / len(held_out)
    word, accuracy = best_single_word(train, held_out)
    if accuracy >= max(0.75, majority + 0.1):
        message = f"Asking only whether the text contains {word!r} scores {accuracy:.3f}"
        yield Finding("shortcut", False, message)


def _policy_scores(game: Game, cases: list[Case]) -> dict[str, dict[str, float]]:
    def score(choose: Callable[[Example], str]) -> dict[str, float]:
        return means(scripted(game, cases, lambda episode: choose(episode.example)))

    def best(policies: Iterable[Callable[[Example], str]]) -> dict[str, float]:
        return max(map(score, policies), key=lambda scores: scores["reward"])

    scores = {"empty": score(lambda _: "")}
    if game.labels and not game.task:
        scores = {"gold": score(game.labels.gold_reply), **scores}
    if task := game.task:
        rng, held_out = random.Random(0), [game.example("eval", c.position) for c in cases]
        scores["format only"] = score(lambda _: task.reply("no idea"))
        if task.blind_answers(held_out[0], rng):
            scores["list everything"] = best([
                lambda e: task.reply(", ".join(task.blind_answers(e, rng))),
                lambda e: "".join(map(task.reply, task.blind_answers(e, rng))),
            ])  # fmt: skip
        if game.labels:
            common = Counter(e.answer for e in held_out).most_common(_CONSTANTS_TRIED)
            scores["best constant"] = best(partial(_always, task.reply(a)) for a, _ in common)
            scores = {"gold": score(task.gold_reply), **scores}
    return scores | {name: means(played) for name, played in baseline_rollouts(game, cases).items()}


def _always(reply: str, example: Example) -> str:
    return reply


def _policy_findings(
    game: Game, cases: list[Case], policies: dict[str, dict[str, float]]
) -> Iterator[Finding]:
    success = {name: scores[game.success_metric] for name, scores in policies.items() if scores}
    honest = max(success.get("best constant", 0), success.get("chance", 0)) + 0.1
    for name, allowed in (("empty", 0.0), ("format only", 0.0), ("list everything", honest)):
        if success.get(name, 0) > allowed:
            message = f"The policy {name!r} scores {success[name]:.3f} {game.success_metric}"
            yield Finding("reward", bool(game.labels) or name == "empty", message)
    if not game.task and (differing := _irreproducible(game, cases)):
        message = f"{len(differing)} episodes differ when played again, so a group's would too"
        yield Finding("seed", True, message, differing)


def _irreproducible(game: Game, cases: list[Case]) -> list[str]:
    pairs = zip(seeded_play(game, cases), seeded_play(game, cases), strict=True)
    return [a.id for a, b in pairs if (a.transcript, a.reward) != (b.transcript, b.reward)]


def _name(example: Example) -> str:
    return f"{example.id} ({example.where})" if example.where else example.id


def _named(examples: Sequence[Example]) -> list[str]:
    return [_name(example) for example in examples]
