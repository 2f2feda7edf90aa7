"""The constraint to a JSON Schema or a Lark grammar, by llguidance."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import llguidance.hf
import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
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
        added = tokenizer.added_tokens_decoder
        self._special = {token.content: id_ for id_, token in added.items() if token.special}
        vocabulary = _Vocabulary(tokenizer, list(self._special.values()), stop_tokens[0])
        self._vocabulary = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=list(stop_tokens))

    def json_schema(self, schema: Mapping[str, object]) -> "Grammar":
        """Return the constraint to JSON that fits the schema, with its keys in the same order."""
        return self.lark(f"start: {json_rule(schema)}")

    def lark(self, source: str) -> "Grammar":
        """Return the constraint to a grammar in llguidance's dialect of Lark."""
        grammar = LLMatcher.grammar_from_lark(source)
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
        _check(matcher)
        return Grammar(matcher)

    def literal(self, text: str) -> str:
        """Return Lark for exactly this text, with any special tokens in it as those tokens.

        A plain Lark string would spell them out, which is not how a chat template writes them.
        """
        longest_first = sorted(self._special, key=len, reverse=True)
        pattern = "|".join(map(re.escape, longest_first))
        parts = re.split(f"({pattern})", text) if pattern else [text]
        symbols = []
        for part in parts:
            if part in self._special:
                symbols.append(f"<[{self._special[part]}]>")
            elif part:
                symbols.append(json.dumps(part, ensure_ascii=False))
        return " ".join(symbols) or '""'


class _Vocabulary:
    """A tokenizer as `TokenizerWrapper` wants it, in which only special tokens are not text.

    llguidance's own reading takes every added token like `<tool_call>` to be special. A grammar
    that has the same characters as a string then fails in the middle of a reply.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, special: list[int], stop: int) -> None:
        self._tokenizer = llguidance.hf.from_tokenizer(tokenizer, eos_token=stop, slices=[])
        ids = range(self._tokenizer.vocab_size)
        self.tokens = [self._tokenizer.decode_bytes([token]) for token in ids]
        self.special_token_ids = special
        self.eos_token_id = stop
        self.bos_token_id = None

    def __call__(self, text: bytes) -> list[int]:
        """Return the tokens of text that a grammar forces, with special ones spelt out."""
        tokens = []
        for token in self._tokenizer.tokenize_bytes(text):
            if token in self.special_token_ids:
                tokens += self._tokenizer.greedy_tokenize(self.tokens[token].decode())
            else:
                tokens.append(token)
        return tokens


def json_rule(schema: Mapping[str, object]) -> str:
    """Return the body of a Lark rule for JSON that fits the schema, as for a call's arguments."""
    return "%json " + json.dumps({"x-guidance": _JSON_SPACING, **schema})


def fitting_texts(source: str, texts: Iterable[str]) -> set[str]:
    """Return those of the texts that a grammar in Lark's notation describes."""
    matcher = LLMatcher(LLTokenizer("byte"), LLMatcher.grammar_from_lark(source), log_level=0)
    _check(matcher)
    fitting = set()
    for text in texts:
        parse = matcher.deep_copy()
        spelling = list(text.encode(errors="replace"))
        if parse.try_consume_tokens(spelling) == len(spelling) and parse.is_accepting():
            fitting.add(text)
    return fitting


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
        raise GrammarError(matcher.get_error().removesuffix("<non-verbose/>").strip())
