"""The page of a job: ask the agent something, and see its calls."""

import gradio

from guessgym.calls import shown
from guessgym.errors import InputError
from guessgym.jobs.game import tools_named
from guessgym_train.predict.agent import Agent
from guessgym_train.runs.folder import RunFolder
from guessgym_train.runs.trust import require_consent

_EXAMPLES = 4
_SPEAKERS = {"user": "You", "assistant": "Model", "tool": "Tool"}


def add_asking(run: str, folder: RunFolder, device: str | None, trust: bool) -> None:
    require_consent(folder, trust, replaced=["reward"])  # The page runs no reward.
    agent = Agent.load(run, tools_named(folder.read_run().task_arguments.get("tools")), device)
    held_out = [rollout.text for rollout in next(iter(folder.read_stages().values()), [])]

    def ask(question: str) -> tuple[str, str]:
        if not question.strip():
            raise gradio.Error("Type a question first.", print_exception=False)
        try:
            [chat] = agent._transcripts([question])
        except InputError as error:
            raise gradio.Error(str(error), print_exception=False) from None
        steps = (f"{_SPEAKERS.get(turn['role'], turn['role'])}: {shown(turn)}" for turn in chat)
        return chat[-1]["content"], "\n".join(steps)

    question = gradio.Textbox(label="Your question", submit_btn=True)
    answer = gradio.Textbox(label="Reply", interactive=False)
    steps = gradio.Textbox(label="Transcript", lines=8, interactive=False)
    if held_out:
        gradio.Examples(held_out[:_EXAMPLES], question, label="Held-out questions")
    question.submit(ask, question, [answer, steps])
