"""Read numbers as people and models write them."""

import re
from decimal import Decimal

# These are 1,200,000 with any one separator, and India's 12,00,000.
_GROUPED_DIGITS = (
    r"[1-9][0-9]{0,2}(?P<separator>[,.'’_\s])[0-9]{3}(?![0-9])(?:(?P=separator)[0-9]{3}(?![0-9]))*+"
    r"|[1-9][0-9]?(?:,[0-9]{2}(?=,))++,[0-9]{3}"
)
# The sign may come before or after a currency's symbol.
_SIGN = r"(?P<sign>[-+]?)(?:(?:US)?[$€£¥] ?(?P<late_sign>[-+]?))?"
_POWER = r"(?P<power>[eE][-+]?[0-9]{1,3})?"
_FRACTION = r"(?P<fraction>[0-9]++)"
_WITH_POINT = rf"(?=\.?[0-9])(?P<whole>[0-9]*+)(?:(?P<mark>\.){_FRACTION})?"  # 1200.5
_WITH_GROUPS = rf"(?P<whole>{_GROUPED_DIGITS})(?:(?!(?P=separator))(?P<mark>[.,]){_FRACTION})?"
_WITH_COMMA = rf"(?P<whole>0|[0-9]++(?!,[0-9]{{3}}(?![0-9])))(?P<mark>,){_FRACTION}"  # 1200,5
# The first form that fits wins, so that 1.200 is a fraction and 1,200 is not.
_FORMS = [re.compile(_SIGN + form + _POWER) for form in (_WITH_POINT, _WITH_GROUPS, _WITH_COMMA)]
_SPACES = re.compile(r"(?:[^\S\n]|\\[,;: ])++")
_TYPESET = {"−": "-", "{,}": ",", "{.}": ".", "\\$": "$", "\\!": ""}


def plain_typography(text: str) -> str:
    """Replace the minus signs, spaces and separators of print and LaTeX by those of a keyboard."""
    for typeset, typed in _TYPESET.items():
        text = text.replace(typeset, typed)
    return _SPACES.sub(" ", text)


def parse_number(text: str, decimal_comma: bool = False) -> Decimal | None:
    """Return the number that the whole of `text` is, such as `-$1,200.50`, or None.

    A comma marks decimals only if `decimal_comma` allows it, since `1,2` may be a list.
    """
    match = _match_form(plain_typography(text))
    if match is None:
        return None
    if match["mark"] == "," and not decimal_comma:
        return None
    sign = match["sign"] or match["late_sign"] or ""
    whole = re.sub(r"\D", "", match["whole"])
    fraction = f".{match['fraction']}" if match["fraction"] else ""
    power = match["power"] or ""
    return Decimal(sign + whole + fraction + power)


def _match_form(text: str) -> re.Match[str] | None:
    for form in _FORMS:
        match = form.fullmatch(text)
        if match:
            return match
    return None
