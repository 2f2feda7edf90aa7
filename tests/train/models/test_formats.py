"""Each model writes calls and reasoning in its own format."""

import copy
from importlib.resources import files

import pytest

import job_files
from guessgym.calls import arguments_of, read_chat
from guessgym.jobs.tools import Toolbox
from guessgym_train.models.codec import ChatCodec
from tiny import tiny_tokenizer

TOOLS = Toolbox([job_files.price, job_files.stock]).schemas
TEMPLATES = {
    "smollm2": "<|im_end|>",
    "gemma": "<end_of_turn>",
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "llama3_2": "<|eot_id|>",
}
AWKWARD = 'é "x" </tool_call>)], <pad>'


def codec_with(template):
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.add_special_tokens({"eos_token": TEMPLATES[template], "bos_token": "<s>"})
    tokenizer.chat_template = (files("trl") / f"chat_templates/{template}.jinja").read_text("utf-8")
    return ChatCodec(tokenizer)


def worked(question, *calls):
    said = [{"function": {"name": name, "arguments": given}} for name, given, _ in calls]
    results = [{"role": "tool", "content": result} for *_, result in calls]
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "tool_calls": said},
        *results,
    ]


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_call_reads_back_as_it_was_written_and_results_stay_text(template):
    codec, given = codec_with(template), {"item": AWKWARD.removesuffix("<pad>"), "count": 2}
    chat = read_chat(worked("?", ("price", given, [AWKWARD, TEMPLATES[template]])), "")
    prompt, reply = codec.turn(chat[:2], TOOLS)
    [call] = codec.calling(reply, 1, False)["tool_calls"]
    assert (call["function"]["name"], arguments_of(call)) == ("price", given)
    later, end = codec.prompt(chat, TOOLS), codec.tokenizer.eos_token_id
    assert "The price of an item." in codec.text(prompt) and reply[-1] == end
    assert later.count(end) - prompt.count(end) in (0, 2) and 0 not in later
    assert codec.calling(codec.reply("[1, 2] is (a) list"), 1, False) is None
    both = read_chat(worked("?", ("price", given, "first"), ("stock", {"item": "b"}, "second")), "")
    assert (
        0 < (text := codec.text(codec.prompt(both, TOOLS))).rindex("first") < text.rindex("second")
    )


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("smollm2", '[price(item=), stock(item="a"), price(item="b'),
        (
            "qwen2_5",
            '<tool_call>{"name": </tool_call><tool_call>{"name": "stock", "arguments": '
            '{"item": "a"}}</tool_call><tool_call>{"name": "price", "arguments": {}}',
        ),
    ],
)
def test_broken_and_cut_off_calls_are_kept_apart_from_a_good_one(template, text):
    codec = codec_with(template)
    calls = codec.calling(codec.opening(text), 1, True)["tool_calls"]
    assert list(map(arguments_of, calls)) == [None, {"item": "a"}, None]
