"""Reading the answer out of a reply, in time linear in its length."""

import re
from collections.abc import Iterator, Sequence

from guessgym.limits import MAX_REPLY_CHARS

_THINK_TAG = re.compile(r"<(/?)think>")
_WRAPPERS = [
    *((mark, mark) for mark in "*_`\"'$"),
    *zip("“„‘«「(（[{", "”“’»」)）]}", strict=True),
    *((f"\\{command}{{", "}") for command in ("boxed", "text", "textbf", "mathrm", "mathbf")),
    ("\\(", "\\)"),
    ("\\[", "\\]"),
    *(("", stop) for stop in ".!。"),
]
_LAST_MARKS = frozenset(closer[-1] for _, closer in _WRAPPERS)
_MAX_WRAPPERS = 12


def split_reasoning(reply: str) -> tuple[str, bool]:
    """The text outside reasoning, and whether the reply holds finished, non-empty reasoning."""
    if len(reply) > MAX_REPLY_CHARS:
        return "", False
    if "think>" not in reply:
        return reply, False
    visible: list[str] = []
    start, thinking, reasoned = 0, False, False
    for tag in _THINK_TAG.finditer(reply):
        if tag[1]:
            if not thinking:  # the chat template opened it, so all before was reasoning
                visible.clear()
            reasoned = reasoned or bool(reply[start : tag.start()].strip())
            start, thinking = tag.end(), False
        elif not thinking:
            visible.append(reply[start : tag.start()])
            start, thinking = tag.end(), True
    if not thinking:
        visible.append(reply[start:])
    return " ".join(visible), reasoned


def last_tag(text: str, tag: str) -> str | None:
    """The untrimmed content of the last complete `tag`, or None."""
    opener, closer = f"<{tag}>", f"</{tag}>"
    start = text.rfind(opener, 0, max(text.rfind(closer), 0))
    if start < 0:
        return None
    start += len(opener)
    return text[start : text.index(closer, start)]


def read_answer(reply: str, tag: str = "answer") -> str:
    """The trimmed answer in the last complete `tag` outside reasoning; empty if there is none."""
    return (last_tag(split_reasoning(reply)[0], tag) or "").strip()


def readings(answer: str) -> Iterator[str]:
    """The answer, then with one more layer of emphasis, quotes, brackets or full stop removed.

    A task tries them in order, since such a mark may belong to the right answer.
    """
    yield answer
    for _ in range(_MAX_WRAPPERS):
        if answer[-1:] not in _LAST_MARKS:
            return
        insides = (
            answer[len(opener) : -len(closer)].strip()
            for opener, closer in _WRAPPERS
            if answer.startswith(opener) and answer.endswith(closer)
        )
        if not (answer := next(insides, "")):
            return
        yield answer


def undecorated(answer: str) -> str:
    """The last of `readings`: `**13**.` is `13`."""
    *_, last = readings(answer)
    return last


def with_reasoning(content: str | None, reasoning: str | None) -> str:
    """One reply from an API message whose reasoning came in a field of its own."""
    if not reasoning:
        return content or ""
    return f"<think>{_THINK_TAG.sub('', reasoning)}</think>{content or ''}"


def listing(legal: Sequence[str]) -> str:
    """For an API model or a person."""
    apart = "\n" if any("," in move for move in legal) else ", "
    return f"Reply with exactly one of these:{apart[-1]}{apart.join(legal)}"
