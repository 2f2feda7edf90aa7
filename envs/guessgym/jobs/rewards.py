"""Reward functions in TRL's form: each gets a whole batch, by keyword."""

import copy
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from guessgym.background import awaited, in_background, is_async
from guessgym.calls import with_objects
from guessgym.errors import ENV_FAILED, InputError
from guessgym.task import Example, Messages

_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_TAKEN = """reward success format_reward turns tool_calls tool_errors unscored cut_off truncated
distinct_answers""".split()  # noqa: SIM905


class Attempt(NamedTuple):
    example: Example
    completion: Messages  # all that followed the prompt
    ids: list[int] | None = None  # of a local model's replies


class Verdict(NamedTuple):
    reward: float | None  # None if every function passed
    metrics: dict[str, float]
    extra: dict[str, str]  # from `log_extra`


class Rewards:
    def __init__(
        self,
        functions: Sequence[tuple[str, Callable[..., Any]]],
        weights: Sequence[float] | None,
        with_tools: bool,
    ) -> None:
        if weights is not None and len(weights) != len(functions):
            raise InputError(
                f"--reward_weights has {len(weights)} weights for {len(functions)} functions."
            )
        self._weights, self._with_tools = weights or [1.0] * len(functions), with_tools
        self._functions: dict[str, Callable[..., Any]] = {}
        for name, function in functions:
            while name in _TAKEN or name in self._functions:
                name = f"rewards/{name}"
            self._functions[name] = function

    def needed_columns(self) -> dict[str, str]:
        """Each with a function that cannot be called without it."""
        return {
            wanted.name: name
            for name, function in self._functions.items()
            for wanted in inspect.signature(function).parameters.values()
            if wanted.kind not in (wanted.VAR_KEYWORD, wanted.VAR_POSITIONAL)
            if wanted.default is wanted.empty and wanted.name not in _GIVEN
        }

    def judge(self, attempts: Sequence[Attempt], trainer_state: Any) -> list[Verdict]:
        logged, extra = defaultdict(list), defaultdict(list)
        hooks = {
            "trainer_state": trainer_state,
            "log_metric": lambda name, value: logged[name].append(float(value)),
            "log_extra": lambda column, values: extra[column].extend(values),
        }
        results = {}
        for name, function in self._functions.items():  # async ones wait side by side
            given = _taken_by(function, self._batch(attempts) | hooks)
            if is_async(function):
                results[name] = in_background(awaited(function, given)).result
            else:  # here, since math_verify's signals work only on the main thread
                results[name] = lambda f=function, g=given: f(**g)  # type: ignore[misc]
        columns = {name: _rewards(name, result, attempts) for name, result in results.items()}
        means = {
            f"logged/{n}" if n in (*_TAKEN, *columns) else n: fmean(v) for n, v in logged.items()
        }
        verdicts = []
        for row, values in enumerate(zip(*columns.values(), strict=True)):
            known = {n: v for n, v in zip(columns, values, strict=True) if v is not None}
            terms = [w * v for w, v in zip(self._weights, values, strict=True) if v is not None]
            notes = {name: str(cells[row]) for name, cells in extra.items() if row < len(cells)}
            metrics = {"success": float((values[0] or 0) >= 1), **known, **means}
            verdicts.append(Verdict(math.fsum(terms) if terms else None, metrics, notes))
        return verdicts

    def _batch(self, attempts: Sequence[Attempt]) -> dict[str, Any]:
        """A copy for each function, which may change it."""
        batch: dict[str, list[Any]] = {name: [] for name in _GIVEN[:3]}
        for example, completion, ids in attempts:
            prompt, as_chat = example.data.messages, example.data.is_chat or self._with_tools
            for name, chat in (("prompts", prompt), ("completions", completion)):
                batch[name].append(
                    list(map(_in_trls_form, chat)) if as_chat else chat[-1]["content"]
                )
            batch["completion_ids"].append(ids)
        names = dict.fromkeys(name for each in attempts for name in each.example.data.columns)
        columns = {
            name: [each.example.data.columns.get(name) for each in attempts] for name in names
        }
        no_ids = {} if any(batch["completion_ids"]) else {"completion_ids": None}
        return copy.deepcopy({**columns, **batch, **no_ids})


def _in_trls_form(message: dict[str, Any]) -> dict[str, Any]:
    return {
        n: v
        for n, v in with_objects(message).items()
        if n in ("role", "content", "name", "tool_calls")
    }


def _taken_by(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    wanted = inspect.signature(function).parameters
    takes_all = any(each.kind == each.VAR_KEYWORD for each in wanted.values())
    return {name: value for name, value in offered.items() if takes_all or name in wanted}


def _rewards(name: str, result: Callable[[], Any], attempts: Sequence[Attempt]) -> list[Any]:
    try:
        given = result()
    except Exception as error:
        error.add_note(
            f"{ENV_FAILED} in the reward {name}, on a batch from {attempts[0].example.where}."
        )
        raise
    listed = (
        isinstance(given, Iterable)
        and not isinstance(given, str | Mapping)
        and getattr(given, "ndim", 1) > 0
    )
    if len(values := list(given) if listed else []) != len(attempts):
        what = f"{len(values)} rewards" if listed else f"one {type(given).__name__}"
        fault = (
            f"gave {what} for {len(attempts)} completions. It must return a list with one for each"
        )
        raise _refusal(f"The reward {name} {fault}.")
    for value, attempt in zip(values, attempts, strict=True):
        number = (
            hasattr(value, "__float__")
            and not isinstance(value, str)
            and not getattr(value, "ndim", 0)
        )
        if value is not None and not (number and math.isfinite(value)):
            raise _refusal(
                f"{attempt.example.where}: the reward {name} gave {value!r}, not a number or None."
            )
    return [None if value is None else float(value) for value in values]


def _refusal(message: str) -> InputError:
    error = InputError(message)
    error.add_note(f"{ENV_FAILED}.")
    return error
