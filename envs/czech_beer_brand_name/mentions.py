"""Find a brand's name in a text: in any case, with or without accents, and inflected."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from functools import lru_cache

from guessgym.data.labels import fold

Span = tuple[int, int]  # the start and end of a part of a text

MASK = "[brand]"
_RARELY_ORDINARY = 7  # letters; a shorter word of a name counts alone only when capitalised
_MISREAD_LIKENESS = 0.75  # ZBUR for Zubr
_LONG_WORD = re.compile(r"[^\W\d_]{4,}")
_OPENING_QUOTES = ('"', "“", "„")
# Czech endings, without their accents.
_ADJECTIVE = "y|a|e|o|i|eho|emu|em|ym|ych|ymi|ou"
_ENDINGS = (
    f"{_ADJECTIVE}|u|um|am|im|ach|ich|ech|ami|emi|ove|ovi|uv|(?:ov|ovsk|sk|k)(?:{_ADJECTIVE})"
)
# Words of longer names that give nothing away alone.
_GENERIC = frozenset(
    """pilsner pilsener pivovar brewery brewing lager lezak premium medium original special czech
    ceske cesky bohemia bohemian royal black white golden extra strong light valley river castle
    mountain family""".split()  # noqa: SIM905
)


def find_mentions(text: str, names: Iterable[str]) -> list[Span]:
    """Return the spans of `text` that hold one of `names`, or a distinctive word of one."""
    folded, origins = _folded_with_origins(text)
    spans = []
    for match in _pattern(frozenset(names)).finditer(folded):
        start = origins[match.start()]
        end = origins[match.end()]
        if match["whole"] or text[start].isupper() or len(match[0]) >= _RARELY_ORDINARY:
            spans.append((start, end))
    return spans


def mask(text: str, names: Iterable[str]) -> tuple[str, int]:
    """Return the text with each mention masked, misread ones too, and the number of mentions."""
    names = list(names)
    mentions = find_mentions(text, names)
    text = _mask_spans(text, mentions)
    misreadings = _find_misreadings(text, names)
    text = _mask_spans(text, misreadings)
    return text, len(mentions) + len(misreadings)


def says_something(masked: str) -> bool:
    """Say whether a masked text has any letter or digit besides its masks."""
    return any(char.isalnum() for char in masked.replace(MASK, ""))


def _folded_with_origins(text: str) -> tuple[str, list[int]]:
    """Return the text without case or accents, and the index in `text` of each index in that."""
    pieces = []
    origins = []
    for index, char in enumerate(text):
        piece = " " if char in "™℠" else fold(char)  # these two would fold to letters
        pieces.append(piece)
        origins += [index] * len(piece)
    origins.append(len(text))
    return "".join(pieces), origins


def _mask_spans(text: str, spans: list[Span]) -> str:
    for start, end in reversed(spans):
        text = text[:start] + MASK + text[end:]
    return text


def _find_misreadings(text: str, names: Iterable[str]) -> list[Span]:
    """Find near misses of a name among words read off the label: quoted, in capitals or alone."""
    name_words = {word for name in names for word in _LONG_WORD.findall(fold(name))} - _GENERIC
    is_alone = len(text.split()) == 1 and MASK not in text
    spans = []
    for match in _LONG_WORD.finditer(text):
        is_quoted = text.endswith(_OPENING_QUOTES, 0, match.start())
        if not (is_alone or is_quoted or match[0].isupper()):
            continue
        word = fold(match[0])
        if word not in _GENERIC and get_close_matches(word, name_words, 1, _MISREAD_LIKENESS):
            spans.append(match.span())
    return spans


@lru_cache(maxsize=1024)
def _pattern(names: frozenset[str]) -> re.Pattern[str]:
    """Return a pattern for folded text. Its group `whole` is set unless only one word matched."""
    phrases = [re.findall(r"[^\W_]+", fold(name)) for name in names]
    phrases = [words for words in phrases if words]
    # The first alternative that matches wins, so the longest come first.
    phrases.sort(key=lambda words: (-len(words), -len("".join(words)), words))
    whole_names = _any_of(map(_phrase_pattern, phrases))
    distinctive = {word for words in phrases for word in words if len(word) > 4} - _GENERIC
    single_words = _any_of(map(_inflected, sorted(distinctive)))
    # No letter or digit may come before it, and no letter after it.
    return re.compile(rf"(?<![^\W_])(?:(?P<whole>{whole_names})|{single_words})(?![^\W\d_])")


def _any_of(patterns: Iterable[str]) -> str:
    """Join alternatives. If there are none, the result never matches."""
    return "|".join(patterns) or "(?!)"


def _phrase_pattern(words: list[str]) -> str:
    """Return a pattern for the words in any form, with up to three other characters between."""
    in_phrase = len(words) > 1
    return r"[\W_]{0,3}".join(_inflected(word, in_phrase) for word in words)


def _inflected(word: str, in_phrase: bool = False) -> str:
    """Return a pattern for a word's Czech cases and adjectives, and its English plural."""
    if len(word) < 4 or not word.isalpha():
        return word
    # On its own, a very short stem would match ordinary words.
    shortest_stem = 3 if in_phrase else 4
    stem = word.rstrip("aeiouy")
    if len(stem) < shortest_stem:
        stem = word
    without_fleeting_e = re.sub("e([lcknr])$", r"\1", stem)  # Kozel, Kozla
    softened = re.sub("k$", "c", stem)  # Bakalářka, Bakalářce
    stems = _any_of(sorted({stem, without_fleeting_e, softened}))
    forms = [f"(?:{stems})(?:{_ENDINGS})", f"{word}s?"]
    if len(stem) > 5:
        forms.append(stem)  # Krušovice, Krušovic
    return f"(?:{_any_of(forms)})"
