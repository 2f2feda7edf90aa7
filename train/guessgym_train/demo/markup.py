"""The pieces of HTML in the pages. The templates escape every text that they are given."""

from typing import Literal, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

_TEMPLATES = Environment(
    loader=PackageLoader(__package__, "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


class Bubble(NamedTuple):
    """One entry of a chat or of a game's transcript."""

    kind: Literal["given", "reply", "call", "problem"]
    speaker: str
    text: str
    result: str = ""  # What came of a call.


def render(template: str, **values: object) -> str:
    """Fill in one of the Jinja files beside this one."""
    return _TEMPLATES.get_template(f"{template}.jinja").render(values)


def notice(*sentences: str) -> str:
    """Return a message that stands in the page and covers nothing. It may be empty."""
    return render("notice.html", sentences=[sentence for sentence in sentences if sentence])
