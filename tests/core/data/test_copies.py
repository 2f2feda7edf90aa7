"""Which texts and chats count as copies of each other."""

import pytest

from guessgym.data.copies import chat_fingerprint, fingerprint


@pytest.mark.parametrize(
    ("text", "copy"),
    [
        ("Where is it?", "  WHERE is\r\nit"),
        ("Where is it?", "“Where is it?”"),
        ("Where is it?", "- (Where is it?)"),
        ("it's café", "it’s cafe\u0301"),
        ("Straße 12", "\ufeffSTRAS\u00adSE\u00a0１２\u200b"),
        ("1+2", "1 + 2."),
        ("-5", "−5"),
        ("你好世界", "你好\n世界。"),
    ],
)
def test_trivial_copies_share_a_fingerprint(text, copy):
    assert fingerprint(text) == fingerprint(copy)


def test_other_texts_do_not():
    texts = ["1+2", "1-2", "12", "1 2", "1.2", "5", "-5", ".5", "5%", "C", "C#", "ma", "má"]
    texts += ["ok :)", "ok :(", "?", "!", "", "(1+2)*(3+4)", "1+2*3+4", "\ud800"]
    assert len(set(map(fingerprint, texts))) == len(texts)


def test_a_lone_question_has_its_texts_fingerprint_under_any_system_message():
    chat = [{"role": "system", "content": "Be."}, {"role": "user", "content": "Why?"}]
    in_parts = [{"role": "user", "content": [{"type": "text", "text": "why"}]}]
    assert chat_fingerprint(chat) == chat_fingerprint(in_parts) == fingerprint("Why")
    assert chat_fingerprint(chat, with_system=True) != fingerprint("Why")


def test_earlier_turns_and_calls_count_but_not_their_ids():
    def chat(arguments, call_id):
        call = {"id": call_id, "function": {"name": "order", "arguments": arguments}}
        turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "user", "content": "Yes"}]
        return chat_fingerprint(turns)

    assert chat('{"n": 8}', "a") == chat({"n": 8}, "b") != chat({"n": 9}, "a") != fingerprint("Yes")


def test_stored_fingerprints_stay_valid():
    assert fingerprint("Where is it?") == "3436f080ce6984e6"
