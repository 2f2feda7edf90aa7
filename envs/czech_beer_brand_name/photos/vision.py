"""Have a vision model describe one photo."""

import asyncio
import re
from pathlib import Path

from guessgym.clients.api import CallError, Chat, Completion
from guessgym.data.images import data_url, image_part, read_photo
from guessgym.replies import split_reasoning

_LONGEST_SIDE = 1024
_REQUEST = (
    "Describe this beer bottle in two or three sentences: its shape and glass, the colours of the "
    "label and cap, the logo, and any distinctive features. Do not name the brand, and say nothing "
    "about taste."
)


async def describe_photo(chat: Chat, path: Path, max_tokens: int, temperature: float = 0.0) -> str:
    """Return the model's description of the photo, with its brand not yet masked."""
    url = await asyncio.to_thread(_photo_url, path)
    content = [{"type": "text", "text": _REQUEST}, image_part(url)]
    messages = [{"role": "user", "content": content}]
    completion = await chat.complete(messages, max_tokens, temperature)
    return plain_text(completion)


def plain_text(completion: Completion) -> str:
    """Return the reply on one line, without reasoning or a last sentence that was cut off."""
    if completion.refused:
        raise CallError("the model refused, or a content filter held its reply back", retry=False)
    visible = split_reasoning(completion.content)[0]
    text = " ".join(visible.split())
    whole_sentences = re.match(r".*[.!?](?= )", text)
    if completion.cut_off and whole_sentences:
        text = whole_sentences[0]
    if not any(char.isalnum() for char in text):
        raise CallError("the reply holds no text; a reasoning model may need more --max-tokens")
    return text


def _photo_url(path: Path) -> str:
    return data_url(read_photo(path, _LONGEST_SIDE))
