"""Each model writes calls, reasoning and the end of its turn in its own format."""

import copy
import re
from importlib.resources import files

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from guessgym import DataWarning, InputError
from guessgym.calls import arguments_of, calls_of, tool_call, tool_result
from guessgym_train.models.codec import ChatCodec
from guessgym_train.models.loading import load_tokenizer
from samples import ROOT
from tiny import tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("error::guessgym.DataWarning")

SHIPPED = {
    file.name.removesuffix(".jinja"): file.read_text("utf-8")
    for file in (files("trl") / "chat_templates").iterdir()
    if file.name.endswith(".jinja")
}
FOR_VISION_MODELS = re.compile("idefics|llava|smolvlm")
# The rest are revisions of these, and are tried only in the slow tests.
FAMILIES = [
    *("cohere2", "deepseek_r1_distill", "deepseekv3", "deepseekv4_1_flash", "gemma3", "gemma4_v10"),
    *("glm4_7", "gptoss", "inkling", "lfm2_2_5", "lfm2_v2", "llama3_2", "mistral_medium_3_5"),
    *("olmo3_instruct_v2", "phi3", "qwen2_5", "qwen3", "qwen3_5_nothink", "smollm2"),
]
EVERY_TEMPLATE = [
    pytest.param(name, marks=() if name in FAMILIES else pytest.mark.slow)
    for name in sorted(SHIPPED)
    if not FOR_VISION_MODELS.match(name)
]
MARK = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|<\w+_of_turn>|</?(?:think|assistant)>|\[/?[A-Z_]{4,}\]"
)


def schema(name, description, **properties):
    described = {key: value | {"description": "Told."} for key, value in properties.items()}
    parameters = {"type": "object", "properties": described, "required": list(properties)[:1]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


TEXT = {"type": "string"}
TOOLS = [
    schema("price", "The price of an item.", item=TEXT, count={"type": "integer"}),
    schema(
        "basket",
        "The price of several.",
        items={"type": "array", "items": TEXT},
        gift={"type": "boolean"},
        parcel={"type": "object", "properties": {"grams": {"type": "number"}, "note": TEXT}},
    ),
]
QUESTION = {"role": "user", "content": "How much?"}
CALLS = [
    ("price", {}),
    ("price", {"item": "75001", "count": -2}),
    ("price", {"item": "kid's mug"}),
    ("price", {"item": 'é "x",\n C:\\new </tool_call>)], <call> <pad>', "count": 2}),
    ("price", {"item": "</think> a <think> b"}),
    ("basket", {"items": ["kid's mug", "</think>"], "gift": False}),
    ("basket", {"parcel": {"grams": 1.5, "note": None}, "items": []}),
]


def codec_with(template, **options):
    """Its tokenizer has the template's marks as special tokens, and an end token of its own."""
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.chat_template = SHIPPED.get(template, template)
    marks = sorted(set(MARK.findall(tokenizer.chat_template)))
    tokenizer.add_special_tokens({"bos_token": "<s>", "extra_special_tokens": marks})
    return ChatCodec(tokenizer, options)


def calling(*calls, content=""):
    made = [tool_call(1, number, *call) for number, call in enumerate(calls)]
    return {"role": "assistant", "content": content, "tool_calls": made}


def answered(message, *results):
    return [message, *map(tool_result, calls_of(message), results)]


def taught(codec, *chat):
    """The text of the reply that teaches the chat's last message."""
    return codec.tokenizer.decode(codec.turn(list(chat), TOOLS)[1])


def read_back(codec, *chat):
    """The message of a model that has learned the chat's last one, and stops where it must."""
    _, reply = codec.turn(list(chat), TOOLS)
    assert [token in codec.stop_tokens(None) for token in reply].index(True) == len(reply) - 1
    return codec.message(reply[:-1], list(chat[:-1]), TOOLS)


def said(codec, text, *chat):
    """The message of a model that writes `text`."""
    return codec.message(codec.tokenizer.encode(text), list(chat) or [QUESTION], TOOLS)


def calls_in(message):
    return [(call["function"]["name"], arguments_of(call)) for call in calls_of(message)]


def meaning(message):
    return message["content"], calls_in(message)


def shown(codec, *chat):
    return codec.tokenizer.decode(codec.prompt(list(chat), TOOLS))


@pytest.mark.parametrize("template", EVERY_TEMPLATE)
@pytest.mark.slow
def test_what_is_taught_reads_back_and_the_prompt_loses_nothing(template):
    codec = codec_with(template)
    for call in CALLS:
        assert meaning(read_back(codec, QUESTION, calling(call))) == ("", [call])
    both = calling(CALLS[1], CALLS[5])
    assert meaning(read_back(codec, QUESTION, both)) == meaning(both)

    chat = [QUESTION, *answered(both, "first result", "second <pad></think>")]
    assert calls_in(read_back(codec, *chat, calling(CALLS[2]))) == [CALLS[2]]
    answer = {"role": "assistant", "content": '[1, 2] is (a) list, and {"name": "Ann"} is not'}
    assert read_back(codec, *chat, answer) == answer
    assert read_back(codec, QUESTION, answer | {"content": "<think>Hm.</think>4"})["content"] == "4"

    rules = [
        {"role": "system", "content": "Be kind."},
        {"role": "developer", "content": "Be brief."},
    ]
    prompt = shown(codec, *rules, *chat)
    for part in ("Be kind.", "Be brief.", "The price of an item.", "How much?", "75001"):
        assert part in prompt
    assert prompt.index("first result") < prompt.index("second <pad></think>")
    assert codec.tokenizer.pad_token_id not in codec.prompt(chat, TOOLS)

    codec.list_tools_briefly()
    brief = shown(codec, *chat)
    assert brief.count("price(item, count: integer): The price of an item.") == 1
    assert "Told." not in brief and "first result" in brief


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("smollm2", '<call>price{"item": "lamp"}<|im_end|>'),
        ("phi3", '<call>price{"item": "lamp"}<|end|>'),
        ("deepseek_r1_distill", '</think><call>price{"item": "lamp"}<｜end▁of▁sentence｜>'),
        ("gemma4_v10", '<|tool_call>call:price{item:<|"|>lamp<|"|>}<tool_call|><|tool_response>'),
        ("llama3_2", '{"name": "price", "parameters": {"item": "lamp"}}<|eot_id|>'),
        ("lfm2_v2", "<|tool_call_start|>[price(item='lamp')]<|tool_call_end|><|im_end|>"),
        (
            "glm4_7",
            "</think><tool_call>price<arg_key>item</arg_key><arg_value>lamp</arg_value>"
            "</tool_call><|observation|>",
        ),
        (
            "gptoss",
            ' to=functions.price<|channel|>commentary json<|message|>{"item": "lamp"}<|call|>',
        ),
    ],
)
def test_the_text_of_a_taught_call(template, text):
    assert taught(codec_with(template), QUESTION, calling(("price", {"item": "lamp"}))) == text


@pytest.mark.parametrize("template", ["qwen2_5", "smollm2", "qwen3_thinking_2507"])
def test_a_template_that_trl_does_not_know_gets_calls_that_transformers_parses(template, tmp_path):
    codec = codec_with("{# Edited. #}" + SHIPPED[template])
    message = calling(CALLS[1], CALLS[5], content="Let me see.")
    prompt, reply = codec.turn([QUESTION, message], TOOLS)
    assert ("<tool_call>" in codec.tokenizer.decode(reply)) == template.startswith("qwen")
    codec.save(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    parsed = tokenizer.parse_response(list(reply), prefix=list(prompt), tools=TOOLS)
    calls = [(c["function"]["name"], c["function"]["arguments"]) for c in parsed["tool_calls"]]
    assert calls == [CALLS[1], CALLS[5]] and parsed["content"] == "Let me see."
    assert ChatCodec(tokenizer).turn([QUESTION, message], TOOLS) == (prompt, reply)


def test_only_a_new_plain_format_gets_longer_for_an_argument_called_name():
    greet = schema("greet", "Greets.", guests={"items": {"properties": {"name": TEXT}}})
    call = calling(("price", {"item": "lamp"}))
    codec = codec_with("smollm2")
    codec.tool_format.suit(TOOLS)
    stored = codec_with(codec.tokenizer.chat_template)
    stored.tool_format.suit([greet])
    assert taught(stored, QUESTION, call) == '<call>price{"item": "lamp"}<|im_end|>'

    codec.tool_format.suit([greet])
    wrapped = '<call>{"name": "price", "arguments": {"item": "lamp"}}</call><|im_end|>'
    assert taught(codec, QUESTION, call) == wrapped
    assert calls_in(read_back(codec, QUESTION, calling(*CALLS))) == CALLS
    prompt, reply = codec.turn([QUESTION, calling(CALLS[1], CALLS[6])], TOOLS)
    parsed = codec.tokenizer.parse_response(list(reply), prefix=list(prompt), tools=TOOLS)
    assert [each["function"]["arguments"] for each in parsed["tool_calls"]] == [
        CALLS[1][1],
        CALLS[6][1],
    ]


@pytest.fixture(scope="module")
def stored_codec():
    return ChatCodec(load_tokenizer(str(ROOT / "tests/released/1a617a3/job-finished")))


def test_a_stored_run_keeps_the_format_that_it_learned(stored_codec):
    template = stored_codec.tokenizer.chat_template
    call = calling(("price", {"item": "lamp"}))
    assert taught(stored_codec, QUESTION, call) == '[price(item="lamp")]<end>'
    assert shown(stored_codec, QUESTION, *answered(call, "4")).endswith(
        '=[price(item="lamp")]\n4\n'
    )
    assert read_back(stored_codec, QUESTION, calling(*CALLS)) == calling(*CALLS)
    stored_codec.list_tools_briefly()
    assert stored_codec.tokenizer.chat_template == template


def test_a_broken_call_in_a_list_spoils_no_other(stored_codec):
    message = said(stored_codec, '[price(item=), price(item="a"), price(item="b')
    assert [arguments for _, arguments in calls_in(message)] == [None, {"item": "a"}, None]


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("smollm2", '<call>price{"item": <call>price{"item": "a"}<call>price{"item": "b'),
        (
            "qwen2_5",
            '<tool_call>{"name": </tool_call><tool_call>{"name": "price", "arguments": '
            '{"item": "a"}}</tool_call><tool_call>{"name": "price", "arguments": {}}',
        ),
    ],
)
def test_broken_and_cut_off_calls_are_kept_apart_from_a_good_one(template, text):
    calls = calls_in(said(codec_with(template), text))
    assert [arguments for _, arguments in calls] == [None, {"item": "a"}, None]


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("qwen2_5", '<tool_call>{\n "name":"price",\n "arguments":{"item":"a"}\n}</tool_call>'),
        ("qwen2_5", r'<tool_call>{"name": "price", "arguments": "{\"item\": \"a\"}"}</tool_call>'),
        ("lfm2_v2", '<|tool_call_start|>[price( item = "a" )]<|tool_call_end|>'),
        ("lfm2_2_5", '<|tool_call_start|>[price(item="a")]<|tool_call_end|>'),
    ],
)
def test_a_model_may_space_and_quote_a_call_in_its_own_way(template, text):
    message = said(codec_with(template), f"Sure. {text}")
    assert calls_in(message) == [("price", {"item": "a"})] and message["content"] == "Sure."


@pytest.mark.parametrize(
    "value", ["NaN", r'"\ud800"', "[" * 2000 + "]" * 2000], ids=lambda v: v[:9]
)
def test_a_value_that_cannot_be_passed_on_is_a_broken_call(value):
    [(_, arguments)] = calls_in(said(codec_with("smollm2"), f'<call>price{{"item": {value}}}'))
    assert arguments is None


@pytest.fixture(scope="module", params=["smollm2", "lfm2_v2", "qwen3_5_nothink", "gemma4_v10"])
def codec(request):
    return codec_with(request.param)


@given(item=st.text("ab \n\\'\"{}[]()<>,:=é", max_size=12), count=st.integers())
def test_any_text_reads_back(codec, item, count):
    message = calling(("price", {"item": item, "count": count}))
    assert calls_in(read_back(codec, QUESTION, message)) == calls_in(message)


@given(data=st.data())
def test_a_garbled_call_raises_nothing_and_a_cut_one_is_never_run(codec, data):
    _, reply = codec.turn([QUESTION, calling(CALLS[6])], TOOLS)
    cut = data.draw(st.integers(0, len(reply) - 2))
    calls = calls_in(codec.message(reply[:cut], [QUESTION], TOOLS))
    assert all(arguments is None for _, arguments in calls)
    resumed = data.draw(st.integers(0, len(reply) - 1))
    assert codec.message(reply[:cut] + reply[resumed:-1], [QUESTION], TOOLS)["role"] == "assistant"


def test_a_model_that_makes_one_call_at_a_time_is_taught_two_turns():
    lamp, kettle = calls_of(calling(("price", {"item": "lamp"}), ("price", {"item": "kettle"})))
    message = {"role": "assistant", "content": "", "tool_calls": [lamp, kettle]}
    chat = [QUESTION, message, tool_result(kettle, "6"), tool_result(lamp, "4")]
    turns = codec_with("llama3_2").as_turns(chat)
    assert [calls_of(each) or each["content"] for each in turns[1:]] == [[kettle], "6", [lamp], "4"]
    assert codec_with("qwen2_5").as_turns(chat) == chat


def test_a_new_run_ends_its_replies_as_the_template_does(tmp_path):
    codec = codec_with("gemma3")
    assert codec.tokenizer.decode(codec.reply("4")) == "4<end>"
    codec.adopt_end_of_turn()
    codec.save(tmp_path)
    saved = ChatCodec(load_tokenizer(str(tmp_path)))
    assert saved.tokenizer.decode(saved.reply("4")) == "4<end_of_turn>"


def test_calls_end_without_a_template(tmp_path):
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.chat_template = None
    tokenizer.save_pretrained(tmp_path)
    codec = ChatCodec(load_tokenizer(str(tmp_path)))
    assert read_back(codec, QUESTION, calling(CALLS[1])) == calling(CALLS[1])


def test_a_format_that_cannot_be_read_is_replaced_with_a_warning():
    names_only = (
        "{% for m in messages %}{{ m.content }}"
        "{% for call in m.tool_calls or [] %}{{ call.function.name }}{% endfor %}{% endfor %}"
    )
    with pytest.warns(DataWarning, match="can't be read"):
        assert read_back(codec_with(names_only), QUESTION, calling(CALLS[1])) == calling(CALLS[1])


@pytest.mark.parametrize("template", list(filter(FOR_VISION_MODELS.match, sorted(SHIPPED))))
def test_a_vision_models_template_takes_text_and_refuses_tools(template, monkeypatch):
    monkeypatch.setattr(ChatCodec, "sees", True)
    codec = codec_with(template)
    assert "How much?" in codec.text(codec.prompt([QUESTION]))
    assert codec.text(codec.reply("4")) == "4"
    with pytest.raises(InputError, match="cannot call tools"):
        codec.prompt([QUESTION], TOOLS)


def test_the_short_listing_has_one_line_for_a_tool_with_its_choices_and_types():
    colour = {"$ref": "#/$defs/Colour"}
    sheets = {"anyOf": [{"type": "integer"}, {"type": "null"}]}
    wrap = schema("wrap", "Wraps it.\n\n  In paper.", colour=colour, sheets=sheets, anything={})
    wrap["function"]["parameters"]["$defs"] = {"Colour": {"enum": ["red", "blue"]}}
    bare = {"type": "function", "function": {"name": "ping"}}
    codec = codec_with("smollm2")
    assert (
        "Tools:\n"
        "wrap(colour: red|blue, sheets: integer|null, anything: any): Wraps it. In paper.\n"
        "basket(items: [string], gift: boolean, parcel: {grams: number, note}): "
        "The price of several.\n"
        "ping()<|im_end|>"
    ) in codec.tokenizer.decode(codec.prompt([QUESTION], [wrap, TOOLS[1], bare]))


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("smollm2", "<think>Hm.</think>4"),
        ("deepseek_r1_distill", "Hm.</think>4"),
        ("gemma4", "<|channel>thought\nHm.<channel|>4"),
        ("mistral_medium_3_5", "[THINK]Hm.[/THINK]4"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>4",
        ),
    ],
)
def test_reasoning_stays_in_the_text_and_leaves_the_message_unless_asked_for(template, text):
    codec = codec_with(template)
    whole = codec.text(codec.tokenizer.encode(text))
    assert whole.replace("\n", "") == "<think>Hm.</think>4"
    assert said(codec, text)["content"] == "4"
    assert said(codec, text.partition("Hm.")[0] + "Hm. 4")["content"] == ""
    asking = {"role": "user", "content": "Reason in <think> tags."}
    assert said(codec, text, asking)["content"] == whole


def test_a_call_within_reasoning_is_not_made():
    message = said(codec_with("smollm2"), '<think><call>price{"item": "a"}</think>4')
    assert message == {"role": "assistant", "content": "4"}


@pytest.mark.parametrize(("template", "reasons"), [("qwen3", True), ("smollm2", False)])
def test_a_demos_reasoning_is_taught_only_to_a_model_that_reasons(template, reasons):
    codec = codec_with(template)
    for message in (calling(CALLS[1]), {"role": "assistant", "content": "4"}):
        text = taught(codec, QUESTION, message | {"reasoning_content": "Hm."})
        assert text.startswith("<think>Hm.</think>") == reasons == codec.reasons
