"""The page of a job: a chat with the model that shows its tool calls."""

from collections.abc import Iterator, Sequence

import gradio

from guessgym_train.demo.chat import Assistant, Chat
from guessgym_train.demo.events import Updates, handle
from guessgym_train.demo.markup import Bubble, notice, render
from guessgym_train.runs.card import Card
from guessgym_train.runs.folder import RunFolder
from guessgym_train.runs.trust import require_consent

_MOST_EXAMPLES = 4


class ChatPage:
    """Each visitor has a chat of their own."""

    def __init__(
        self, run: str, card: Card, folder: RunFolder, device: str | None, trust: bool
    ) -> None:
        require_consent(folder, trust, replaced=["reward"])  # The page runs no reward.
        self._assistant = Assistant(run, card, folder.read_run().arguments.get("tools"), device)
        self._tools = [schema["function"] for schema in card.tools]
        self._examples = _opening_questions(folder)

    def lay_out(self) -> None:
        """Add the page's components and their events."""
        chat = gradio.State(Chat())
        self._chat = chat
        self._transcript = gradio.HTML(_transcript([]), elem_id="chat")
        self._notice = gradio.HTML(notice())
        self._message = gradio.Textbox(
            label="Your message", placeholder="Ask something", submit_btn="Send"
        )
        new_chat = gradio.Button("New chat")
        if self._examples:
            gradio.Examples(
                self._examples, self._message, label="Questions that it did not train on"
            )
        if self._tools:
            can_run = self._assistant.runs_tools
            gradio.HTML(render("tools.html", tools=self._tools, can_run=can_run))

        outputs = [chat, self._transcript, self._notice, self._message]
        handle([self._message.submit], self._send, [chat, self._message], outputs)
        handle([new_chat.click], self._start_again, [], outputs)

    def close(self) -> None:
        """Stop the tools' servers."""
        self._assistant.close()

    def _send(self, chat: Chat, text: str) -> Iterator[Updates]:
        """Show the message at once, and the answer when it comes."""
        if not text.strip():
            yield {self._notice: notice("Type a message first.")}
            return
        waiting = [*chat.bubbles, Bubble("given", "You", text), Bubble("reply", "Model", "…")]
        yield {self._transcript: _transcript(waiting), self._notice: notice(), self._message: ""}
        self._assistant.answer(chat, text)
        yield {self._chat: chat, self._transcript: _transcript(chat.bubbles)}

    def _start_again(self) -> Updates:
        return {self._chat: Chat(), self._transcript: _transcript([]), self._notice: notice()}


def _transcript(bubbles: Sequence[Bubble]) -> str:
    return render("transcript.html", bubbles=bubbles)


def _opening_questions(folder: RunFolder) -> list[str]:
    """Return a few held-out questions. One from the middle of a chat would make no sense alone."""
    questions = []
    for rollout in folder.read_stages().get("base", []):
        asked = [message for message in rollout.transcript if message["role"] == "user"]
        questions.append(asked[0]["content"] if asked else rollout.text)
    return list(dict.fromkeys(questions))[:_MOST_EXAMPLES]
