"""The constraint to a JSON Schema or a Lark grammar, by llguidance."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property

import llguidance.hf
import numpy as np
from llguidance import LLMatcher
from transformers import PreTrainedTokenizerBase

from guessgym_train.engine.constraints import ConstraintState, TokenIds

# JSON as `json.dumps` writes it. With fixed spacing, keys and punctuation are forced tokens.
_JSON_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class GrammarError(ValueError):
    """A schema or grammar is not valid, or is more than llguidance can follow."""


class GrammarCompiler:
    """Makes the grammars for one tokenizer. Reading its vocabulary takes about a second."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, stop_tokens: Sequence[int]) -> None:
        """A reply that has met its grammar ends with one of `stop_tokens`."""
        self._vocabulary = llguidance.hf.from_tokenizer(tokenizer, eos_token=list(stop_tokens))

    def json_schema(self, schema: Mapping[str, object]) -> "Grammar":
        """Return the constraint to JSON that fits the schema, with its keys in the same order."""
        return self.lark(f"start: {json_rule(schema)}")

    def lark(self, source: str) -> "Grammar":
        """Return the constraint to a grammar in llguidance's dialect of Lark."""
        matcher = LLMatcher(self._vocabulary, LLMatcher.grammar_from_lark(source), log_level=0)
        _check(matcher)
        return Grammar(matcher)


def json_rule(schema: Mapping[str, object]) -> str:
    """Return the body of a Lark rule for JSON that fits the schema, as for a call's arguments."""
    return "%json " + json.dumps({"x-guidance": _JSON_SPACING, **schema})


class Grammar:
    """The replies that a grammar describes, each followed by a stop token."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def start(self) -> ConstraintState:
        """Return the state of an empty reply."""
        return _Parse(self._matcher.deep_copy())


class _Parse:
    """A reply that has been parsed so far."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    @cached_property
    def allowed(self) -> TokenIds:
        # Where the grammar fixes the text, the mask holds only the tokenizer's own next token.
        bits = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
        _check(self._matcher)
        return np.flatnonzero(np.unpackbits(bits, bitorder="little").view(bool))

    def after(self, token: int) -> "_Parse":
        matcher = self._matcher.deep_copy()
        matcher.consume_token(token)
        _check(matcher)
        return _Parse(matcher)


def _check(matcher: LLMatcher) -> None:
    """Raise the matcher's error. It never raises by itself, and would only allow stopping."""
    if matcher.is_error():
        raise GrammarError(matcher.get_error().strip())
