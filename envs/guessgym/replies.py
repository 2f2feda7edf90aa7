"""Reading the answer out of a reply, in time linear in its length."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from guessgym.limits import MAX_REPLY_CHARS

_THINK_TAG = re.compile(r"</?think>")
# What may stand around an answer, each as its opening and its closing mark.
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
    """Return the text outside reasoning, and whether the reply has finished, non-empty reasoning.

    A reply over the limit on its length has neither.
    """
    if len(reply) > MAX_REPLY_CHARS:
        return "", False
    if "think>" not in reply:
        return reply, False

    visible: list[str] = []
    start = 0  # of the text since the last tag that counted
    is_thinking = False
    has_reasoned = False
    for tag in _THINK_TAG.finditer(reply):
        if tag[0] == "</think>":
            if not is_thinking:  # the chat template opened it, so all before was reasoning
                visible.clear()
            if reply[start : tag.start()].strip():
                has_reasoned = True
            is_thinking = False
            start = tag.end()
        elif not is_thinking:
            visible.append(reply[start : tag.start()])
            is_thinking = True
            start = tag.end()
    if not is_thinking:
        visible.append(reply[start:])
    return " ".join(visible), has_reasoned


def asks_for_reasoning(messages: Sequence[Mapping[str, Any]]) -> bool:
    """Tell whether a chat's instructions speak of <think> tags, which a reward may then check."""
    instructions = [each for each in messages if each["role"] in ("system", "developer", "user")]
    return any("<think>" in str(message.get("content")) for message in instructions)


def said_to(messages: Sequence[Mapping[str, Any]], reply: str) -> str:
    """Return a reply as a reward sees it: without its reasoning, unless the chat asks for that."""
    if not _THINK_TAG.search(reply) or asks_for_reasoning(messages):
        return reply
    visible, _ = split_reasoning(reply)
    return visible.strip()


def last_tag(text: str, tag: str) -> str | None:
    """Return the untrimmed content of the last complete `tag`, or None if there is none."""
    opener = f"<{tag}>"
    closer = f"</{tag}>"
    last_closer_at = text.rfind(closer)
    if last_closer_at < 0:
        return None
    opener_at = text.rfind(opener, 0, last_closer_at)
    if opener_at < 0:
        return None
    start = opener_at + len(opener)
    return text[start : text.index(closer, start)]


def read_answer(reply: str, tag: str = "answer") -> str:
    """Return the trimmed answer in the last complete `tag` outside reasoning, or else ""."""
    visible, _ = split_reasoning(reply)
    answer = last_tag(visible, tag) or ""
    return answer.strip()


def readings(answer: str) -> Iterator[str]:
    """Yield the answer, and then again without each layer of emphasis, quotes, brackets or stops.

    A task tries them in order, since such a mark may belong to the right answer.
    """
    yield answer
    for _ in range(_MAX_WRAPPERS):
        answer = _unwrapped(answer)
        if not answer:
            return
        yield answer


def _unwrapped(answer: str) -> str:
    """Return what is inside the answer's outermost wrapper, or "" if it has none."""
    if answer[-1:] not in _LAST_MARKS:  # most answers, and much quicker
        return ""
    for opener, closer in _WRAPPERS:
        if answer.startswith(opener) and answer.endswith(closer):
            return answer[len(opener) : -len(closer)].strip()
    return ""


def undecorated(answer: str) -> str:
    """Return the last of the answer's `readings`, so that `**13**.` becomes `13`."""
    return list(readings(answer))[-1]


def with_reasoning(content: str | None, reasoning: str | None) -> str:
    """Join into one reply an API's message whose reasoning came in a field of its own."""
    if not reasoning:
        return content or ""
    return f"<think>{_THINK_TAG.sub('', reasoning)}</think>{content or ''}"


def listing(legal: Sequence[str]) -> str:
    """Return the sentence that tells an API model or a person which replies are legal."""
    request = "Reply with exactly one of these:"
    if any("," in reply for reply in legal):
        return "\n".join([request, *legal])
    return f"{request} {', '.join(legal)}"
