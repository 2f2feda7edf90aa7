"""What a text's spelling alone says about it."""

import re

_URL = r"(?:\w{1,16}://|www\.)[!-~]+"
_EMAIL = r"[\w.+-]{1,64}@[\w-]+\.[\w.-]+"
_ADDRESS = re.compile(f"{_URL}|{_EMAIL}", re.ASCII | re.IGNORECASE)
# One ASCII letter is no word, as in "n/a", but a single Chinese character may be.
_WORD = re.compile(r"[^\W\d_]{2,}|[^\W\d_\x00-\x7f]")


def has_words(text: str) -> bool:
    """Return whether the text has more than numbers, signs, URLs and e-mail addresses."""
    return bool(_words(text))


def is_mostly_capitalised(text: str) -> bool:
    """Return whether half of its words have capitals, as in "HELP ME" or "Where Is It?"."""
    words = _words(text[:1].lower() + text[1:])  # Any sentence begins with one.
    capitalised = [word for word in words if word != word.lower()]
    return bool(capitalised) and len(capitalised) >= len(words) / 2


def _words(text: str) -> list[str]:
    return _WORD.findall(_ADDRESS.sub(" ", text))
