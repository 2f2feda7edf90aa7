"""Telling which spellings are one label, and which label a written answer names.

Two texts are compared by their keys. `spelling_key` is strict, and ignores only what cannot be
meant. `label_key` is lenient, and keeps little but letters and digits.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache

from guessgym.data.splits import grouped
from guessgym.errors import InputError
from guessgym.limits import MAX_LABEL_CHARS
from guessgym.replies import readings, undecorated

# Drops the combining accents, and maps the letters whose stroke Unicode does not take apart.
_WITHOUT_ACCENTS = dict.fromkeys(range(0x300, 0x370)) | str.maketrans("łøđı", "lodi")
# Punctuation that tells labels apart: -1 from 1, 1.5 from 15, C# from C, A- from A.
_MEANINGFUL_MARK = re.compile(r"^-(?=\d)|(?<=\d)[-.,/](?=\d)|(?<=^\w)[-#]$")
# Maps the full-width forms that East Asian keyboards type to ASCII, and the minus sign to a hyphen.
_AS_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | {ord("−"): ord("-")}
_STOP_AFTER_WORD = re.compile(r"(?<=[^\W\d_]{2})\.$")
_WORD = re.compile(r"[^\W\d_]+")
# White space, invisible characters, and underscores between words.
_SPACING = re.compile(r"(?:[\s\u200b\u2060\ufeff]|(?<=[^\W_])_++(?=[^\W_]))++")
_SPACE_NOT_BETWEEN_DIGITS = re.compile(r"(?<!\d) | (?!\d)")  # 1 11 is not 11 1
_NUMBER = re.compile(r"(?=[-+]?\.?[0-9])(?:(-)|\+)?0*+([0-9]*+)(?:\.([0-9]++))?")


def fold(text: str) -> str:
    """Return the text in lower case, without diacritics, and in one Unicode form."""
    return unicodedata.normalize("NFKD", text).casefold().translate(_WITHOUT_ACCENTS)


@lru_cache(maxsize=4096)
def label_key(text: str) -> str:
    """Return what is left of a label once case, diacritics, punctuation and spacing are ignored."""
    folded = fold(text).strip()
    meaningful_marks = {mark.start() for mark in _MEANINGFUL_MARK.finditer(folded)}
    kept = [
        char
        for position, char in enumerate(folded)
        if position in meaningful_marks or _is_letter_digit_or_symbol(char)
    ]
    return "".join(kept) or folded


def _is_letter_digit_or_symbol(char: str) -> bool:
    category = unicodedata.category(char)
    return category[0] in "LMNS" and category != "Sk"  # Sk is an accent alone, such as ^


def spelling_key(text: str) -> str:
    """Return a key that ignores lower, Title and UPPER case, spacing, and how a number is written.

    It also ignores the width of letters, and a full stop after the last word. Mixed case, as in
    mW, is meant, and so are accents and signs.
    """
    text = _STOP_AFTER_WORD.sub("", text.translate(_AS_ASCII))
    number = _number_key(text)
    if number:
        return number
    lowered = _WORD.sub(_lowered_unless_mixed, text)
    spaced = _SPACING.sub(" ", lowered)
    return _SPACE_NOT_BETWEEN_DIGITS.sub("", spaced)


def _lowered_unless_mixed(found: re.Match[str]) -> str:
    word = found[0]
    return word.lower() if word.isupper() or word.istitle() else word


def _number_key(text: str) -> str | None:
    """Return one spelling for equal numbers, such as 1, +01 and 1.0, and None for other text."""
    number = _NUMBER.fullmatch(text.replace("−", "-"))
    if not number:
        return None
    minus, whole, fraction = number.groups("")
    magnitude = f"{whole or 0}.{fraction}".rstrip("0").rstrip(".")
    return magnitude if magnitude == "0" else minus + magnitude


def _caseless_key(text: str) -> str:
    return spelling_key(unicodedata.normalize("NFC", text).casefold())


def _loosest_key(text: str) -> str:
    bare = undecorated(text)
    return _number_key(bare) or label_key(bare)


class LabelSet:
    """Labels and their aliases. Spellings of one label merge under the commonest.

    `names` lists the labels, and `spellings` all the ways to write each, aliases included.
    `merged` has the spellings of each label that was written in several ways.
    """

    def __init__(
        self,
        entries: Iterable[tuple[str, Iterable[str], str]],
        identity: Callable[[str], str] = label_key,
    ) -> None:
        """Take, for each row, its label, the label's aliases and the place to name in an error.

        Spellings are of one label if `identity` is equal for them. It has no say in `match`.
        """
        counts: Counter[str] = Counter()
        first_places: dict[tuple[str, str], str] = {}  # by a spelling and the label it stands for
        for label, aliases, where in entries:
            counts[label] += 1
            for spelling in (label, *aliases):
                if len(spelling) > MAX_LABEL_CHARS:
                    raise InputError(f"{where}: a label is over {MAX_LABEL_CHARS:,} characters.")
                first_places.setdefault((spelling, label), where)

        commonest_first = [label for label, _ in counts.most_common()]
        groups = grouped(commonest_first, identity)
        self.merged = [group for group in groups if len(group) > 1]
        self.names = sorted((group[0] for group in groups), key=lambda name: (fold(name), name))
        self.spellings: dict[str, list[str]] = {name: [] for name in self.names}

        self._identity = identity
        self._by_identity = {identity(name): name for name in self.names}
        self._by_spelling: dict[str, str] = {}
        for (spelling, label), where in first_places.items():
            self._add_spelling(spelling, self[label], where)
        self._by_caseless_key = self._names_by(_caseless_key)
        self._by_loosest_key = self._names_by(_loosest_key)

    def __getitem__(self, spelling: str) -> str:
        """Return the name of the label that a row of the data spells so."""
        return self._by_spelling.get(spelling) or self._by_identity[self._identity(spelling)]

    def match(self, answer: str) -> str | None:
        """Return the label that the whole answer names: exactly, or leniently if only one fits."""
        if len(answer) > MAX_LABEL_CHARS:
            return None
        fitting = self._fitting(answer)
        return next(iter(fitting)) if len(fitting) == 1 else None

    def _fitting(self, answer: str) -> set[str]:
        """Return the labels that fit the answer under the strictest comparison that finds any."""
        for reading in readings(answer):
            if reading in self._by_spelling:
                return {self._by_spelling[reading]}
            fitting = self._by_caseless_key.get(_caseless_key(reading))
            if fitting:
                return fitting
        return self._by_loosest_key.get(_loosest_key(answer), set())

    def _add_spelling(self, spelling: str, name: str, where: str) -> None:
        owner = self._by_identity.setdefault(self._identity(spelling), name)
        if owner != name:
            raise InputError(
                f"{where}: the alias {spelling!r} is claimed by both {owner!r} and {name!r}."
            )
        if spelling not in self._by_spelling:
            self._by_spelling[spelling] = name
            self.spellings[name].append(spelling)

    def _names_by(self, key: Callable[[str], str]) -> dict[str, set[str]]:
        """Return the labels' names by the `key` of each of their spellings."""
        names = defaultdict(set)
        for spelling, name in self._by_spelling.items():
            names[key(spelling)].add(name)
        return dict(names)
