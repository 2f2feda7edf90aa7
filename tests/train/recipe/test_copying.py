"""Which of the demos' values are varied, and that a varied demo still makes sense."""

import json
import random

from guessgym.calls import arguments_of, tool_call, tool_result
from guessgym_train.recipe.imitation.copying import CopiedValues
from tiny import tiny_tokenizer

THINGS = ["lamp", "tea pot", "chair", "rug"]


def extraction(thing, mood):
    reply = json.dumps({"order": [{"thing": thing, "count": 2}], "mood": mood})
    asked = f"Two of the {thing}, I am glad."
    return [{"role": "user", "content": asked}, {"role": "assistant", "content": reply}]


def look_up(thing):
    call = tool_call(1, 0, "lamp", {"thing": thing})
    return [
        {"role": "user", "content": f"The {thing}? Not the {thing}s."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        tool_result(call, "12"),
        {"role": "assistant", "content": f"The {thing} costs 12."},
    ]


def test_only_a_field_that_every_demo_copies_is_varied():
    chats = list(map(extraction, THINGS, ["glad", "glad", "glad", "happy"]))
    copied, things = CopiedValues(chats, tiny_tokenizer()), set()
    for seed in range(20):
        asked, said = copied.varied(chats[1], random.Random(seed))
        things.add(thing := json.loads(said["content"])["order"][0]["thing"])
        assert [asked, said] == extraction(thing, "glad") and thing.count(" ") == 1
    assert len(things) > 5 and not CopiedValues(chats[:3], tiny_tokenizer()).fields


def test_an_argument_changes_wherever_it_stands_and_its_tool_keeps_its_name():
    chats = list(map(look_up, THINGS))
    varied = CopiedValues(chats, tiny_tokenizer()).varied(chats[0], random.Random(1))
    thing = arguments_of(varied[1]["tool_calls"][0])["thing"]
    assert thing != "lamp" and varied[1:] == look_up(thing)[1:]
    assert varied[0]["content"] == f"The {thing}? Not the lamps."
