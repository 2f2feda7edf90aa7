"""The page of a job, with a scripted model whose replies depend on all that it is shown."""

import json

import pytest

from guessgym.calls import tool_call
from guessgym.play import replying
from guessgym.types import Reply
from guessgym_train import TrainConfig, train
from guessgym_train.demo.chat import Assistant, Chat
from guessgym_train.models.policy import Policy
from guessgym_train.runs.card import Card
from pages import MARKUP, demo, expect, send
from samples import ROOT, write_jsonl

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::guessgym.DataWarning")]

JOB_FILES = ROOT / "tests/support/job_files.py"
COUNTER = '''
class Counter:
    def reset(self, **row):
        self.calls = 0

    def price(self, item: str) -> int:
        """Count the calls.

        Args:
            item: Anything.
        """
        self.calls += 1
        return self.calls
'''


def shopkeeper(episode):
    """Ask for the price of the question's last word until there is one, and count the questions."""
    questions = [message["content"] for message in episode.messages if message["role"] == "user"]
    last = episode.messages[-1]
    if questions[-1] in (MARKUP, "silence"):
        return questions[-1].replace("silence", "")
    if last["role"] == "tool" and not last["content"].startswith("Error"):
        return f"Question {len(questions)}: {last['content']}"
    call = tool_call(len(episode.messages), 0, "price", {"item": questions[-1].split()[-1]})
    return Reply("", message={"role": "assistant", "content": "", "tool_calls": [call]})


@pytest.fixture(scope="module")
def job_run(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("job")
    rows = [{"question": f"What costs {n}?", "answer": n} for n in range(10)]
    config = TrainConfig(
        model_name_or_path=tiny_model,
        dataset=str(write_jsonl(folder / "rows.jsonl", rows)),
        reward="exact",
        tools=f"{JOB_FILES}:price",
        output_dir=str(folder / "shop"),
        max_steps=1,
        max_turns=4,
        max_completion_length=2,
        prompts_per_step=1,
        report_to="none",
    )
    train(config)
    return folder / "shop"


@pytest.fixture
def scripted(monkeypatch):
    monkeypatch.setattr(Policy, "player", lambda *_, **__: replying(shopkeeper))


def test_the_chat_remembers_shows_its_calls_and_says_why_it_has_no_reply(
    job_run, scripted, browser
):
    with demo(job_run, browser) as page:
        said = page.locator(".bubble .said")
        expect(page.locator(".tools")).to_contain_text("price(item, count) The price of an item.")
        send(page, "Your message", "How much is a")
        first = ["How much is a", 'price(item="a")', 'Question 1: {"price": 1}']
        expect(said).to_have_text(first)
        expect(page.locator(".bubble.call .result")).to_have_text('Result: {"price": 1}')
        expect(page.get_by_label("Your message")).to_have_value("")

        send(page, "Your message", "And the sofa")
        expect(said.last).to_contain_text("still calling tools after its 4 turns")
        expect(said.last).to_be_in_viewport()
        failed = page.locator(".bubble.call").last
        expect(failed).to_contain_text("Tool call, 3 times")
        expect(failed).to_contain_text("The tool failed (KeyError: 'sofa').")

        send(page, "Your message", "What about b")
        expect(said.last).to_have_text('Question 2: {"price": 2}')
        expect(said.last).to_be_in_viewport()

        page.get_by_role("button", name="New chat").click()
        expect(said).to_have_count(0)
        send(page, "Your message", "How much is a")
        expect(said).to_have_text(first)
        send(page, "Your message", MARKUP)
        expect(said).to_have_text([*first, MARKUP, MARKUP])

        page.get_by_role("button", name="What costs").first.click()
        expect(page.get_by_label("Your message")).not_to_have_value("")


def answers(run, tools, *chats_and_texts):
    assistant = Assistant(str(run), Card.of(run), tools, device=None)
    for chat, text in chats_and_texts:
        assistant.answer(chat, text)


def test_calls_of_schemas_are_shown_and_not_run(job_run, scripted, tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps(Card.of(job_run).tools))
    chat = Chat()
    answers(job_run, str(tmp_path / "tools.json"), (chat, "buy a"), (chat, "now b"))
    calls = [(bubble.text, bubble.result) for bubble in chat.bubbles if bubble.kind != "given"]
    assert calls == [('price(item="a")', "It was not run."), ('price(item="b")', "It was not run.")]
    assert [message["role"] for message in chat.messages] == ["user", "assistant"] * 2


def test_each_chat_keeps_its_own_instance_of_a_class(job_run, scripted, tmp_path):
    (tmp_path / "counter.py").write_text(COUNTER)
    mine = Chat()
    theirs = Chat()
    answers(job_run, f"{tmp_path}/counter.py:Counter", (mine, "a"), (theirs, "a"), (mine, "a"))
    assert mine.bubbles[-1].text == "Question 2: 2"
    assert theirs.bubbles[-1].text == "Question 1: 1"


def test_an_empty_reply_is_told_and_forgotten(job_run, scripted):
    chat = Chat()
    answers(job_run, f"{JOB_FILES}:price", (chat, "silence"))
    assert "reply was empty" in chat.bubbles[-1].text
    assert chat.messages == []


def test_a_chat_that_the_model_cannot_hold_is_told(job_run):
    chat = Chat()
    answers(job_run, f"{JOB_FILES}:price", (chat, "old red goat " * 5000))
    assert chat.bubbles[-1].speaker == "No reply"
    assert "tokens" in chat.bubbles[-1].text
