"""Mask keys, tokens and passwords in settings, before these are saved, logged or printed.

A secret is known by the name that it stands under, such as `api_key`, or by its own look, such as
`sk-…`. Everything else is left exactly as it was, since a run is opened again from what was saved.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import TypeVar, cast

Data = TypeVar("Data")

MASK = "<masked-secret>"

# These three match the end of a name, once it is written in lower case with underscores.
_PASSWORD_NAME = re.compile(r"(password|passwd|passphrase|(^|_)pwd|(^|_)(db|smtp|user)_pass)s?$")
_SECRET_NAME = re.compile(
    r"(secret|authori[sz]ation|credential|cookie|bearer|jwt|(^|_)auth"
    r"|(api|access|secret|private|auth|admin|master|license|subscription|account|app|client"
    r"|openai|openrouter|anthropic|gemini|azure|wandb|hf|judge)_?key"
    r"|(api|access|auth|refresh)_?token)s?$|token$"
)
_VOCABULARY_NAME = re.compile(
    r"(^|_)(bos|eos|eot|pad|unk|sep|cls|mask|stop|start|end|image|audio|video|think|special"
    r"|answer|first|last|next|per)_token$"
)
# Under a name such as `sort_key`, only a value that looks random is a secret.
_AMBIGUOUS_NAME = re.compile(r"(^|_)(key|sig|signature)$")
_RANDOM_TEXT = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=%-]*[A-Za-z\d]{12}[\w+/=%-]*")
_LONGEST_KEY = 512

_KNOWN_KEY = re.compile(
    r"""(?<![\w-])(?:
        sk-[\w-]{20,}+(?!\.\w)                      # OpenAI, OpenRouter, Anthropic
      | (?<!/)sk-(?=[\w-]*[\dA-Z])[\w-]{8,}+(?![./]\w)  # a shorter one, unless it is in a path
      | (?:hf|gsk|gh[pousr]|[sr]k_live|[sr]k_test)_[A-Za-z\d]{16,}  # the Hub, Groq, GitHub, Stripe
      | (?:github_pat_|wandb_v1_|glpat-|xox[abprs]-|xai-|AIza)[\w-]{20,}
      | (?:AKIA|ASIA)[A-Z\d]{16}                    # AWS
      | eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+             # a JSON web token
      | -----BEGIN[A-Z ]*PRIVATE\ KEY-----[^-]*(?:-----END[A-Z ]*-----)?
    )""",
    re.VERBOSE | re.ASCII,
)
# A plain word after "bearer" is prose, as in "the bearer of bad news".
_BEARER_TOKEN = re.compile(r"\b([Bb]earer +)(?![A-Z]?[a-z]{1,15}\b(?![-_]|\.\w))[\w.~+/=-]{6,}")
_URL_PASSWORD = re.compile(r"(://[^\s/:@]*:)(?!\d+[/?#])[^\s/]+(?=@)")
_FLAG = re.compile(r"--[\w-]+")
# A name and its value in text: in a URL's query, a command, a header or broken JSON.
_NAMED_VALUE = re.compile(
    r"""(?<![\w-])
    (?P<name>[\w-]{0,60}?(?:key|token|secret|pass|password|passwd|passphrase|pwd|auth
        |authori[sz]ation|credential|cookie|sig|signature)s?)
    (?P<separator>["']?\ *[:=]\ *|\ +(?=[^-]))
    (?P<value>"[^"]*"?|'[^']*'?|(?:Bearer\ |Basic\ |Token\ )?[^\s&;,}"']+)""",
    re.VERBOSE | re.IGNORECASE,
)


def masked(value: Data) -> Data:
    """Return a copy of JSON-like data in which `MASK` replaces each secret, at any depth.

    Strings are searched too, also those that hold JSON, whether it is whole or broken.
    """
    return cast(Data, _masked(value, name=""))


def masked_names(value: Mapping[str, object]) -> list[str]:
    """Return the top-level names under which a secret is masked.

    The data may be masked already, as that of a saved run is.
    """
    return [name for name, item in masked(value).items() if MASK in str(item)]


def _masked(value: object, name: str) -> object:
    """Mask the secrets in `value`, which stands under `name`."""
    if isinstance(value, Mapping):
        return _masked_mapping(value, name)
    if isinstance(value, list):
        return _masked_items(value, name)
    if isinstance(value, tuple):
        return tuple(_masked_items(value, name))
    if _is_secret(name, value):
        return MASK
    if isinstance(value, str):
        return _masked_string(value)
    return value


def _masked_mapping(mapping: Mapping[object, object], name: str) -> dict[object, object]:
    if _names_a_secret(name):
        # All that is inside `credentials`, for instance, is secret.
        return {key: _masked(item, "password") for key, item in mapping.items()}
    return {key: _masked(item, str(key)) for key, item in mapping.items()}


def _masked_items(items: Sequence[object], name: str) -> list[object]:
    """Mask each item under the list's name or, in a command line, under the flag before it."""
    result: list[object] = []
    item_name = name
    for item in items:
        if isinstance(item, str) and _FLAG.fullmatch(item):
            result.append(item)
            item_name = item
        else:
            result.append(_masked(item, item_name))
            item_name = name
    return result


def _masked_string(text: str) -> str:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError):
        return _masked_text(text)
    if not isinstance(data, dict | list):
        return _masked_text(text)
    masked_data = masked(data)
    if masked_data == data:
        return text
    return json.dumps(masked_data, ensure_ascii=False)


def _masked_text(text: str) -> str:
    text = _KNOWN_KEY.sub(MASK, text)
    text = _URL_PASSWORD.sub(rf"\1{MASK}", text)
    text = _BEARER_TOKEN.sub(rf"\1{MASK}", text)
    # A value that is passed over may itself hold a name, so the search goes on from its start.
    match = _NAMED_VALUE.search(text)
    while match:
        start, end = match.span("value")
        value = match["value"].strip("\"'")
        if not _is_prose(match) and _is_secret(match["name"], value):
            text = text[:start] + match["value"].replace(value, MASK) + text[end:]
        match = _NAMED_VALUE.search(text, start)
    return text


def _is_prose(match: re.Match[str]) -> bool:
    """Say whether a name and a value are words of a sentence, as in "Your token: X"."""
    separator = match["separator"].strip()
    name = match["name"].lower()
    if not separator:
        return not name.startswith("--")
    if separator != ":" or "{" in match.string[: match.start()]:
        return False
    return name.isalpha() and name not in ("authorization", "apikey", "password")


def _is_secret(name: str, value: object) -> bool:
    """Say whether a single value is a secret, given the name that it stands under."""
    if isinstance(value, int) and not isinstance(value, bool):
        return bool(_PASSWORD_NAME.search(_snake_case(name)))
    if not isinstance(value, str) or not value.strip():
        return False
    if _names_a_secret(name):
        return True
    if _AMBIGUOUS_NAME.search(_snake_case(name)) and len(value) <= _LONGEST_KEY:
        return bool(_RANDOM_TEXT.fullmatch(value))
    return False


def _names_a_secret(name: str) -> bool:
    name = _snake_case(name)
    if _VOCABULARY_NAME.search(name):
        return False
    return bool(_PASSWORD_NAME.search(name) or _SECRET_NAME.search(name))


def _snake_case(name: str) -> str:
    """Write `apiKey`, `X-API-Key` and `--api-key` alike, as words joined by underscores."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name)
    return words.strip("_").lower()
