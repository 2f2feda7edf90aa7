"""How a model sets its reasoning apart from its answer.

Outside this package reasoning always stands between <think> and </think>, whatever marks the
model itself writes.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from guessgym_train.models.formats import probes
from guessgym_train.models.formats.template import ANSWER, QUESTION, TAG, ChatTemplate, between

THINK = "<think>"
END_THINK = "</think>"
_THOUGHT = "probe_thought"
# Templates look for reasoning under one of these names.
_REASONING_FIELDS = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _THOUGHT)


class Reasoned(NamedTuple):
    """A reply in its two parts."""

    reasoning: str | None  # None if the reply does not begin with any
    answer: str | None  # None if the reasoning never ends


@dataclass(frozen=True)
class ReasoningFormat:
    """A reply is `start`, its reasoning and `end`, or none of them; then `lead` and its answer."""

    start: str = THINK
    end: str = END_THINK
    lead: str = ""  # such as the name of the channel that answers go to
    is_native: bool = False  # whether the model is known to reason
    opened_after_user: bool = False  # whether the prompt itself ends with `start`
    opened_after_tool: bool = False

    def split(self, reply: str, opened: bool) -> Reasoned:
        """Take the reasoning off the front of a reply. `opened` says that the prompt began it."""
        if not opened:
            if not reply.lstrip().startswith(self.start.strip()):
                return Reasoned(None, self._without_lead(reply))
            reply = reply.lstrip().removeprefix(self.start.strip())
        reasoning, ended, answer = reply.partition(self.end.strip())
        return Reasoned(reasoning, self._without_lead(answer) if ended else None)

    def written(self, reasoning: str | None, opened: bool) -> str:
        """Return what a reply with this reasoning, or with none, has before its answer or calls."""
        if opened:
            return (reasoning or "") + self.end
        return "" if reasoning is None else self.start + reasoning + self.end

    def _without_lead(self, answer: str) -> str:
        if self.lead and answer.lstrip().startswith(self.lead.strip()):
            return answer.lstrip().removeprefix(self.lead.strip())
        return answer


USUAL_FORMAT = ReasoningFormat()


def in_usual_tags(reply: Reasoned) -> str:
    """Return the reply as one text, with its reasoning between <think> and </think>."""
    if reply.answer is None:
        return f"{THINK}{reply.reasoning}"
    return USUAL_FORMAT.written(reply.reasoning, opened=False) + reply.answer


def learn_reasoning_format(template: ChatTemplate) -> ReasoningFormat:
    """Find the template's marks of reasoning. Where it shows none, they are the usual tags."""
    plain_reply = template.reply_to_question([ANSWER])
    before_answer, shown, _ = plain_reply.partition(ANSWER["content"])
    lead = ""
    # What holds a tag of reasoning is an empty thought, which a reply may leave out.
    if shown and before_answer.strip() and END_THINK not in before_answer:
        lead = before_answer

    prompt = template.probe([QUESTION], prompting=True)
    found = _shown_format(template, prompt, lead) or ReasoningFormat(lead=lead)
    worked_chat = [QUESTION, *probes.answered(probes.calling({}))]
    prompt_after_tool = template.probe(worked_chat, probes.TOOLS, prompting=True)
    opened_after_user = prompt.rstrip().endswith(found.start.strip())
    opened_after_tool = opened_after_user
    if probes.FIRST_TOOL in prompt_after_tool.partition(QUESTION["content"])[2]:
        opened_after_tool = prompt_after_tool.rstrip().endswith(found.start.strip())
    return replace(
        found,
        is_native=found.is_native or opened_after_user,
        opened_after_user=opened_after_user,
        opened_after_tool=opened_after_tool,
    )


def _shown_format(template: ChatTemplate, prompt: str, lead: str) -> ReasoningFormat | None:
    """Return the marks that the template puts around a message's reasoning, if it shows that."""
    reply = template.reply_to_question([ANSWER | _REASONING_FIELDS])
    end = between(reply, _THOUGHT, ANSWER["content"]).removesuffix(lead)
    if _THOUGHT not in reply:  # some templates show only the reasoning that led to a call
        reply = template.reply_to_question([probes.calling({}) | _REASONING_FIELDS], probes.TOOLS)
        next_tag = TAG.search(reply.partition(_THOUGHT)[2])
        end = next_tag[0] if next_tag else ""
    if not end.strip():
        return None
    if end.strip() == END_THINK:
        return ReasoningFormat(lead=lead, is_native=True)
    start = reply.partition(_THOUGHT)[0]
    if not start.strip():  # the prompt has it
        before_thought = prompt.removesuffix(end.strip())
        start = before_thought[before_thought.rfind("<") :]
    return ReasoningFormat(start, end, lead, is_native=True)
