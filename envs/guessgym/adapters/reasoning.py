"""A reasoning-gym generator as a task, scored by its own scorer."""

import ast
import json
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any, ClassVar

from pydantic import Field

from guessgym.data.splits import shuffled
from guessgym.errors import InputError, unknown, warn
from guessgym.replies import last_tag, split_reasoning
from guessgym.task import Example, Task, TaskConfig

_EVAL_EXAMPLES = 200
_RANDOM_ANSWERS = 4
_SMALLER_SIZES, _DRAWING_SECONDS = (50, 100, 200, 500, 1000), 20
_SOLUTIONS = ("possible_answer", "example_correct_answer", "example_answer", "solution")


class _Config(TaskConfig):
    generator: str
    options: dict[str, Any]
    size: int = Field(2000, ge=2)
    seed: int = 0


def reasoning_task(generator: str, arguments: dict[str, Any]) -> Task[Any]:
    own = {n: arguments.pop(n) for n in ("size", "seed", "system_prompt") if n in arguments}
    return ReasoningGym(generator=generator, options=arguments, **own)


class ReasoningGym(Task[_Config]):
    config_class = _Config
    weights = {"score": 1.0, "success": 0.0, "unparsed": 0.0}
    success_metric = "success"
    instructions = "Reply with only the answer."
    learns_from_labels = False
    # Most scorers pay a little for a reply that holds the answer. Scaled by its group's deviation,
    # that counts as much as a right answer, and the policy learns to repeat the question.
    training_settings: ClassVar[Mapping[str, Any]] = {"scale_rewards": "none"}

    def load(self) -> tuple[list[Example], list[Example]]:
        from reasoning_gym.factory import DATASETS, create_dataset

        config = self.config
        if config.generator not in DATASETS:
            raise unknown("reasoning-gym generator", config.generator, DATASETS)
        known = [field.name for field in fields(DATASETS[config.generator][1])]
        for name in config.options.keys() - known:
            raise unknown("argument", name, known)
        options = dict(config.options)
        try:
            if config.generator == "composite":
                options["datasets"] = _parts(options.get("datasets"))
            self._generator = create_dataset(
                config.generator, size=config.size, seed=config.seed, **options
            )
        except (AssertionError, TypeError, ValueError) as error:
            raise InputError(f"reasoning-gym/{config.generator}: {error}") from None
        # One draw without repeats is split, since the streams of two seeds overlap.
        entries = {entry["question"]: entry for entry in self._drawn()}
        examples = [
            Example(f"item-{n}", question, str(entry["answer"] or ""), data=entry)
            for n, (question, entry) in enumerate(shuffled(entries.items(), config.seed))
        ]
        cut = min(max(len(examples) // 5, 1), _EVAL_EXAMPLES)
        self._answered = [example for example in examples[cut:] if example.answer]
        if not self._answered:  # any of many solutions counts; a token has at least a character
            solutions = (e.data["metadata"].get(name) for e in examples for name in _SOLUTIONS)
            longest = max(len(json.dumps(solution, default=str)) for solution in solutions)
            limit = {"max_completion_length": max(2 * longest, 64)}
            self.training_settings = {**self.training_settings, **limit}  # type: ignore[misc]
        return examples[cut:], examples[:cut]

    def _drawn(self) -> Iterator[dict[str, Any]]:
        """A slow generator stops early, unless a size was asked for."""
        sizes = () if "size" in self.config.model_fields_set else _SMALLER_SIZES
        started = time.monotonic()
        for count, entry in enumerate(self._generator, 1):
            yield entry
            if count in sizes and time.monotonic() - started > _DRAWING_SECONDS:
                warn(
                    f"{self.config.generator} is slow to draw from, so only {count} problems are "
                    'used. For more, or for the same split every time, give a "size".'
                )
                self.config = self.config.model_copy(update={"size": count})
                return

    def judge(self, example: Example, reply: str) -> tuple[str, dict[str, float]]:
        visible = split_reasoning(reply)[0]
        guess = (last_tag(visible, self.answer_tag) or visible).strip()
        generator = self._generator
        if parts := getattr(generator, "datasets", None):  # a composite
            generator = parts[example.data["metadata"]["source_dataset"]]
        score = _score(generator, guess, example.data)
        earned, unparsed = score or 0.0, float(score is None)
        return guess, {"score": earned, "success": float(earned >= 1), "unparsed": unparsed}

    def reply(self, answer: str) -> str:
        return answer

    def blind_answers(self, example: Example, rng: random.Random) -> Sequence[str]:
        """Answers to other questions."""
        drawn = rng.sample(self._answered, min(_RANDOM_ANSWERS, len(self._answered)))
        return [other.answer for other in drawn if other.id != example.id]


def _parts(given: Any) -> list[Any]:
    from reasoning_gym.composite import DatasetSpec

    if not (isinstance(given, list) and given):
        raise ValueError("""name its parts, as in {"datasets": [{"name": "chain_sum"}, "gcd"]}.""")
    named = ({"name": part} if isinstance(part, str) else part for part in given)
    return [DatasetSpec(**{"weight": 1.0, "config": {}, **part}) for part in named]


def _score(generator: Any, guess: str, entry: dict[str, Any]) -> float | None:
    """By a copy of the scorer that parses where the original runs code. None if it cannot."""
    from guessgym.adapters.formulas import parse_formula, sympy

    unparsed: list[str] = []

    def reading(parse: Callable[..., Any], text: str, **options: Any) -> Any:
        unparsed.append(text)  # scorers catch errors, and some then pay a little
        value = parse(text, **options)
        unparsed.pop()
        return value

    scorer, formula = type(generator).score_answer, partial(reading, parse_formula)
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
