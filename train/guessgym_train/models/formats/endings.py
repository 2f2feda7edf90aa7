"""The tokens with which a model ends its turn."""

from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from guessgym.calls import Message
from guessgym_train.models.formats import probes
from guessgym_train.models.formats.reasoning import ReasoningFormat
from guessgym_train.models.formats.template import ANSWER, QUESTION, ChatTemplate

_LAST_VALUE = "probe_last_value"


class Endings(NamedTuple):
    """The token that ends a turn with an answer, and the one that ends a turn with calls."""

    answer: int
    calls: int


def learn_endings(template: ChatTemplate, reasoning: ReasoningFormat) -> Endings:
    """Find the tokens in the template. Where it has none, the tokenizer's end token stands in."""
    tokenizer = template.tokenizer
    call = probes.calling({probes.FIRST_KEY: _LAST_VALUE})
    after_answer = _text_after(template, ANSWER["content"], [ANSWER])
    after_call = _text_after(template, _LAST_VALUE, [call])
    has_end_marks = bool(after_answer.strip())
    if not has_end_marks:  # then a turn ends where the next one's header begins
        after_answer = _text_after(template, ANSWER["content"], [ANSWER, QUESTION])

    # A token that also ends reasoning must not stop the reply.
    marks = [
        token
        for token in _added_tokens_in(after_answer, tokenizer)
        if tokenizer.decode([token]) not in reasoning.end
    ]
    answer_end = marks[0] if marks else tokenizer.eos_token_id

    if has_end_marks:
        marks = _added_tokens_in(after_call, tokenizer)
        if answer_end in marks or not marks:
            return Endings(answer_end, answer_end)
        ends_with_mark = after_call.rstrip().endswith(tokenizer.decode(marks[-1:]))
        return Endings(answer_end, marks[-1] if ends_with_mark else answer_end)
    with_result = _text_after(template, _LAST_VALUE, probes.answered(call))
    marks = _added_tokens_in(with_result.removeprefix(after_call), tokenizer)
    return Endings(answer_end, marks[0] if marks else answer_end)


def _text_after(template: ChatTemplate, word: str, messages: list[Message]) -> str:
    return template.probe([QUESTION, *messages], probes.TOOLS).partition(word)[2]


def _added_tokens_in(text: str, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the text's tokens that were added to the vocabulary, as marks are, spaces aside."""
    added = tokenizer.added_tokens_decoder
    tokens = tokenizer.encode(text, add_special_tokens=False)
    return [token for token in tokens if token in added and added[token].content.strip()]
