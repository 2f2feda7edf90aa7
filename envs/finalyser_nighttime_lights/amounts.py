"""Reading an amount of money from a reply."""

import math
import re
from collections import deque

from guessgym.replies import last_tag, split_reasoning

_SCALES = {
    **dict.fromkeys(("thousand", "k"), 1e3),
    **dict.fromkeys(("million", "mn", "m"), 1e6),
    **dict.fromkeys(("billion", "bln", "bn", "b"), 1e9),
    **dict.fromkeys(("trillion", "trn", "tn", "t"), 1e12),
}
_MARKUP = re.compile(r"\*\*|\\(?:text|mathrm)\{|\\[,; ]")
_AMOUNT = re.compile(
    r"(?P<minus>(?<!\w)[-−](?:US)?\$?)?"
    r"(?P<digits>(?:[0-9]{1,3}(?:,[0-9]{3}(?![0-9]))++|[0-9]++)(?:\.[0-9]++)?|(?<![\w.])\.[0-9]++)"
    r"(?:(?:e| ?(?:[x×*]|\\times) ?10\^\{?)(?P<power>[-+]?[0-9]++))?"
    rf"(?:\s{{0,3}}(?P<scale>{'|'.join(_SCALES)})s?\b)?",
    re.IGNORECASE | re.ASCII,
)


def read_amount(reply: str) -> float | None:
    """The last number in `<answer>`, or without that tag the last one outside reasoning."""
    visible = split_reasoning(reply)[0]
    tagged = last_tag(visible, "answer")
    text = _MARKUP.sub("", visible if tagged is None else tagged).replace("{,}", ",")
    last = deque(_AMOUNT.finditer(text), maxlen=1)
    if not last or last[0]["minus"]:
        return None
    found = last[0]
    amount = float(f"{found['digits'].replace(',', '')}e{found['power'] or 0}")
    amount *= _SCALES[found["scale"].lower()] if found["scale"] else 1
    return amount if math.isfinite(amount) else None
