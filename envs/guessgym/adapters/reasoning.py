"""A reasoning-gym generator as a task, scored by its own scorer."""

import ast
import json
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import Field

from guessgym.data.splits import hold_out
from guessgym.errors import InputError, unknown
from guessgym.replies import last_tag, split_reasoning
from guessgym.task import Example, Task, TaskConfig, fingerprints_of, named_by_content

if TYPE_CHECKING:  # an optional package, and slow to import
    from reasoning_gym.composite import DatasetSpec
    from reasoning_gym.dataset import ProceduralDataset

_EVAL_EXAMPLES = 200
_RANDOM_ANSWERS = 4
_USUAL_SIZE = 2000
# These draw so slowly that the usual size would take minutes.
_SMALLER_SIZES = {
    "knight_swap": 100,
    "sokoban": 200,
    "futoshiki": 500,
    "zebra_puzzles": 500,
    "puzzle24": 500,
    "intermediate_integration": 1000,
    "quantum_lock": 1000,
}
_OWN_ARGUMENTS = ("size", "seed", "system_prompt")
_SOLUTIONS = ("possible_answer", "example_correct_answer", "example_answer", "solution")


class _Config(TaskConfig):
    generator: str
    options: dict[str, Any]
    size: int = Field(_USUAL_SIZE, ge=2)
    seed: int = 0


def reasoning_task(generator: str, arguments: Mapping[str, Any]) -> Task[Any]:
    """Load a generator as a task. Arguments that are not the task's own are the generator's."""
    own = {name: value for name, value in arguments.items() if name in _OWN_ARGUMENTS}
    options = {name: value for name, value in arguments.items() if name not in _OWN_ARGUMENTS}
    size = _default_size(generator, options)
    if size != _USUAL_SIZE:
        own.setdefault("size", size)
    return ReasoningGym(generator=generator, options=options, **own)


def _default_size(generator: str, options: Mapping[str, Any]) -> int:
    """Return how many problems to draw. A composite draws as few as its slowest part."""
    names: list[object] = [generator]
    if isinstance(options.get("datasets"), list):
        names += [
            part.get("name") if isinstance(part, dict) else part for part in options["datasets"]
        ]
    return min(_SMALLER_SIZES.get(str(name), _USUAL_SIZE) for name in names)


class ReasoningGym(Task[_Config]):
    """Solve the problems of one of reasoning-gym's generators."""

    config_class = _Config
    weights = {"score": 1.0, "success": 0.0, "unparsed": 0.0}
    success_metric = "success"
    instructions = "Reply with only the answer."
    learns_from_labels = False
    # Most scorers pay a little for a reply that holds the answer. Scaled by its group's deviation,
    # that counts as much as a right answer, and the policy learns to repeat the question.
    training_settings: ClassVar[Mapping[str, Any]] = {"scale_rewards": "none"}

    def load(self) -> tuple[list[Example], list[Example]]:
        """Draw the problems and split them, since the streams of two seeds would overlap."""
        self._generator = _create_generator(self.config)
        entries = {entry["question"]: entry for entry in self._generator}
        examples = [
            Example(
                f"item-{position}",
                question,
                str(entry["answer"] or ""),
                data=entry,
                position=position,
            )
            for position, (question, entry) in enumerate(entries.items(), 1)
        ]
        size = min(max(len(examples) // 5, 1), _EVAL_EXAMPLES)
        train, held_out = hold_out(examples, size, self.config.seed, fingerprints_of)
        self._answered = [example for example in train if example.answer]
        if not self._answered:  # any of many solutions counts
            limit = {"max_completion_length": _tokens_for_a_solution(examples)}
            self.training_settings = {**self.training_settings, **limit}  # type: ignore[misc]
        return train, named_by_content(held_out)

    def with_examples(self, train: Sequence[Example], held_out: Sequence[Example]) -> Self:
        """Return a copy that has these splits, and takes its blind answers from the new train."""
        task = super().with_examples(train, held_out)
        task._answered = [example for example in train if example.answer]
        return task

    def judge(self, example: Example, reply: str) -> tuple[str, dict[str, float]]:
        """Score the tagged answer, or else the whole reply, with the generator's scorer."""
        visible = split_reasoning(reply)[0]
        guess = (last_tag(visible, self.answer_tag) or visible).strip()
        generator = self._generator
        if self.config.generator == "composite":
            generator = generator.datasets[example.data["metadata"]["source_dataset"]]
        score = _score(generator, guess, example.data)
        if score is None:
            return guess, {"score": 0.0, "success": 0.0, "unparsed": 1.0}
        return guess, {"score": score, "success": float(score >= 1), "unparsed": 0.0}

    def reply(self, answer: str) -> str:
        """Return the bare answer, since no tag is asked for."""
        return answer

    def blind_answers(self, example: Example, rng: random.Random) -> Sequence[str]:
        """Return the answers to a few other questions."""
        drawn = rng.sample(self._answered, min(_RANDOM_ANSWERS, len(self._answered)))
        return [other.answer for other in drawn if other.id != example.id]


def _create_generator(config: _Config) -> "ProceduralDataset":
    """Make the generator, and raise an `InputError` for a bad name or option."""
    from reasoning_gym.factory import DATASETS, create_dataset

    if config.generator not in DATASETS:
        raise unknown("reasoning-gym generator", config.generator, DATASETS)
    _, options_class = DATASETS[config.generator]
    known = [field.name for field in fields(options_class)]
    for name in config.options:
        if name not in known:
            raise unknown("argument", name, known)
    options = dict(config.options)
    try:
        if config.generator == "composite":
            options["datasets"] = _parts(options.get("datasets"))
        return create_dataset(config.generator, size=config.size, seed=config.seed, **options)
    except (AssertionError, TypeError, ValueError) as error:
        raise InputError(f"reasoning-gym/{config.generator}: {error}") from None


def _tokens_for_a_solution(examples: Sequence[Example]) -> int:
    """Return twice the length of the longest sample solution; a token has at least a character."""
    solutions = [example.data["metadata"].get(name) for example in examples for name in _SOLUTIONS]
    longest = max(len(json.dumps(solution, default=str)) for solution in solutions)
    return max(2 * longest, 64)


def _parts(given: object) -> list["DatasetSpec"]:
    """Return a composite's parts, each given as a name or as a mapping."""
    from reasoning_gym.composite import DatasetSpec

    if not (isinstance(given, list) and given):
        raise ValueError("""name its parts, as in {"datasets": [{"name": "chain_sum"}, "gcd"]}.""")
    named = ({"name": part} if isinstance(part, str) else part for part in given)
    return [DatasetSpec(**{"weight": 1.0, "config": {}, **part}) for part in named]


def _score(generator: "ProceduralDataset", guess: str, entry: dict[str, Any]) -> float | None:
    """Return the guess's score, or None if it cannot be parsed.

    Some scorers run a reply as code, so this calls a copy whose `eval` and sympy only parse.
    """
    from guessgym.adapters.formulas import parse_formula, sympy

    unparsed: list[str] = []

    def reading(parse: Callable[..., object], text: str, **options: object) -> object:
        unparsed.append(text)  # scorers catch errors, and some then pay a little
        value = parse(text, **options)
        unparsed.pop()
        return value

    scorer = type(generator).score_answer
    formula = partial(reading, parse_formula)
    parsing = SimpleNamespace(**vars(sympy) | {"parse_expr": formula})
    swaps = {id(sympy): parsing, id(sympy.parse_expr): formula}
    names = {name: swaps.get(id(value), value) for name, value in scorer.__globals__.items()}
    names["eval"] = partial(reading, ast.literal_eval)
    copy = FunctionType(scorer.__code__, names, None, scorer.__defaults__, scorer.__closure__)
    try:
        score = float(copy(generator, guess, entry))
    except Exception:
        return None
    return None if unparsed else score
