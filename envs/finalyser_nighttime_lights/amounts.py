"""Find the amount of money in a reply, with its power of ten and scale, as in `$1.2 billion`.

The digits themselves are read by `parse_number`. An amount that is only partly understood is no
amount, since its part would be scored as if the model had meant it.
"""

import math
import re
from collections import deque

from guessgym.data.numbers import parse_number, plain_typography
from guessgym.replies import last_tag, split_reasoning

_SCALES = {
    **dict.fromkeys(("thousand", "k"), 1e3),
    **dict.fromkeys(("million", "mln", "mn", "m"), 1e6),
    **dict.fromkeys(("billion", "bln", "bn", "b"), 1e9),
    **dict.fromkeys(("trillion", "trn", "tn", "t"), 1e12),
}
_SCALE = rf"({'|'.join(_SCALES)})s?(?![a-z])"
_FROM_SUPERSCRIPT = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻", "0123456789+-")
_SUPERSCRIPT = re.compile(r"(?<=[0-9])[⁰¹²³⁴-⁹⁺⁻]+")
# These take Markdown and LaTeX out of the text, in this order.
_REWRITES = [
    (re.compile(r"(?<=[0-9])\*\*(?=[0-9])"), "^"),  # Python's power
    (re.compile(r"\\times|\\cdot|[·⋅]|(?<=[0-9]) ?\* ?(?=[0-9])"), "×"),
    (re.compile(r"\}\{"), "/"),  # the middle of \frac{1}{2}
    (re.compile(r"\\(?:text|math)[a-z]*|\\[()]|[*`{}]|\$(?![0-9.])"), ""),
    (re.compile(r"[ ~]+"), " "),
]
_YEAR = r"(?:19|20)[0-9]{2}"
# This takes in all that may belong to one number, well formed or not, so no part is read alone.
_AMOUNT = re.compile(
    r"(?P<minus>(?<!\w)-(?:us)?\$?)?"
    # A year ends where another number begins, as in "in 2016 1 200 million".
    rf"(?P<digits>{_YEAR}(?= [1-9])"
    # Other digits go on through any separators, and through spaces before a group of three.
    r"|(?:(?<![\w.])\.)?[0-9]++(?:[.,'’_][0-9]++)*+(?: [0-9]{3}(?![0-9])(?:[.,'’_ ][0-9]++)*+)?)"
    # A power is "e9" or "× 10^9", or the digits are themselves raised, as in "10^9".
    r"(?:(?: ?e| ?[x×] ?10 ?\^ ?\(?|(?P<raised>\^\(?))(?P<power>[-+]?[0-9]++)\)?)?"
    # There may be two scales, as in "thousand million".
    rf"(?P<scales>(?:(?:\s{{1,3}}|-)?{_SCALE}){{0,2}})"
)
_OPERATOR = re.compile(r" ?[x×/^] ?\(?-?|[.,]")
_UNKNOWN_SCALE = (
    r"[a-z]*illi(?:on|ard)|(?:m|b|tr)ili[aoó]"
    r"|(?:(?:m|b|tr)ill?|mio|mrd|mld|mm|hundred|crore|lakh)s?\b"
)
# What follows an amount and may change its value in a way that is not understood.
_UNKNOWN_ENDING = re.compile(
    rf"(?!usd|dollar)[a-z]|\^| ?[×½¼¾百千万萬亿億兆]|[ -]?(?:{_UNKNOWN_SCALE})"
)
_BEFORE_A_DATE = re.compile(r"(?:\([^()]*|\b(?:in|for|year|as of):? )\Z")
_CHARACTERS_BEFORE_A_DATE = 40
_AMOUNTS_KEPT = 8


def read_amount(reply: str) -> float | None:
    """Return the last amount in `<answer>` or, without that tag, the last outside reasoning."""
    visible = split_reasoning(reply)[0]
    tagged = last_tag(visible, "answer")
    text = _plain(visible if tagged is None else tagged)
    amounts = deque(_AMOUNT.finditer(text), maxlen=_AMOUNTS_KEPT)
    while len(amounts) > 1 and _is_date(amounts[-1]):
        amounts.pop()
    if not amounts:
        return None
    last = amounts.pop()
    if amounts and _form_one_expression(amounts[-1], last):
        return None
    if _UNKNOWN_ENDING.match(text, last.end()):
        return None
    return _value(last)


def _plain(text: str) -> str:
    """Return the text in lower case, with one way to write each of a power and a product."""
    text = plain_typography(text).lower()
    text = _SUPERSCRIPT.sub(lambda power: f"^{power[0].translate(_FROM_SUPERSCRIPT)}", text)
    for pattern, plain in _REWRITES:
        text = pattern.sub(plain, text)
    return text


def _is_date(amount: re.Match[str]) -> bool:
    """Say whether this is the year in `$5 billion (2016)` or `$5 billion in 2016`."""
    start = max(amount.start() - _CHARACTERS_BEFORE_A_DATE, 0)
    before = amount.string[start : amount.start()]
    return bool(re.fullmatch(_YEAR, amount[0]) and _BEFORE_A_DATE.search(before))


def _form_one_expression(first: re.Match[str], second: re.Match[str]) -> bool:
    """Say whether two amounts belong together, as in `1/2` or `1 billion 200 million`."""
    between = first.string[first.end() : second.start()]
    if _OPERATOR.fullmatch(between):
        return True
    return bool(first["scales"]) and between in ("", " ")


def _value(amount: re.Match[str]) -> float | None:
    """Return the amount as a number, or None if it is malformed, negative or too large."""
    digits = amount["digits"]
    number = parse_number(digits, decimal_comma=True)
    is_stray_group = digits.startswith("00")  # what is left of 1, 200, 000
    if number is None or is_stray_group or amount["minus"]:
        return None
    mantissa = f"{number:f}"
    if amount["raised"]:
        if digits != "10":
            return None
        mantissa = "1"
    power = amount["power"] or "0"
    scale = math.prod(_SCALES[word] for word in re.findall(_SCALE, amount["scales"]))
    value = float(f"{mantissa}e{power}") * scale
    return value if math.isfinite(value) else None
