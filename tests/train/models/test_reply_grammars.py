"""A model's calls fit their schemas in every format, and its answers fit the form that is asked."""

import json
from types import SimpleNamespace

import jsonschema
import pytest
import torch
from test_formats import FAMILIES, QUESTION, SHIPPED, codec_with, schema

from guessgym import DataWarning, InputError
from guessgym.calls import arguments_of, calls_of, tool_call
from guessgym.game import ReplyForm
from guessgym_train import Agent, train
from guessgym_train.engine.base import Sampling
from guessgym_train.models.constraints import ReplyConstraints
from guessgym_train.predict.local import load_policy
from recipe_parts import episode_trainer, next_batch
from samples import write_jsonl

PROPERTIES = {
    "item": {"type": "string"},
    "colour": {"type": "string", "enum": ["red", "blue"]},
    "count": {"type": "integer"},
    "gift": {"type": "boolean"},
}
TOOLS = [schema("price", "The price.", **PROPERTIES), schema("leave", "End the chat.")]
ORDER = {
    "type": "object",
    "properties": {"colour": PROPERTIES["colour"], "gift": PROPERTIES["gift"]},
    "required": ["colour", "gift"],
    "additionalProperties": False,
}


def episode(tools=()):
    return SimpleNamespace(tools=tools, messages=[QUESTION])


def allows(grammar, reply):
    state = grammar.start()
    for token in reply:
        if token not in state.allowed:
            return False
        state = state.after(token)
    return True


@pytest.mark.parametrize("template", [name for name in FAMILIES if name != "inkling"])
def test_right_calls_are_allowed_and_wrong_ones_are_not(template):
    codec = codec_with(SHIPPED[template])
    grammar = ReplyConstraints(codec, sorted(codec.stop_tokens(None)), None).of(episode(TOOLS))

    def is_allowed(*calls, content=""):
        calls = [tool_call(1, number, *call) for number, call in enumerate(calls)]
        message = {"role": "assistant", "content": content, "tool_calls": calls}
        return allows(grammar, codec.turn([QUESTION, message], TOOLS)[1])

    assert is_allowed(content="It is four.")
    assert is_allowed(("leave", {}))
    assert is_allowed(("price", {"item": "old mug"}))
    assert is_allowed(("price", {"item": "mug", "count": 2, "gift": True}))
    assert is_allowed(("price", {"item": "mug", "colour": "red"}))
    if codec.tool_format.syntax.between is not None:
        assert is_allowed(("price", {"item": "mug"}), ("leave", {}))

    assert not is_allowed(("prize", {"item": "mug"}))
    assert not is_allowed(("price", {}))
    assert not is_allowed(("price", {"item": "mug", "colour": "green"}))
    assert not is_allowed(("price", {"item": "mug", "count": "many"}))
    assert not is_allowed(("price", {"item": "mug", "size": 1}))


@pytest.fixture(scope="module")
def policy(tiny_model):
    return load_policy(tiny_model)


def sampled(policy, form, tools=()):
    grammar = ReplyConstraints(policy.codec, policy.stop_tokens, form).of(episode(tools))
    torch.manual_seed(0)
    prompts = [policy.codec.prompt([QUESTION], tools)] * 8
    replies = policy.engine.sample(prompts, Sampling(90, policy.stop_tokens, 1.0), [grammar] * 8)
    whole = [reply[:-1] for reply in replies if reply[-1] in policy.stop_tokens]
    return [policy.codec.message(reply, [QUESTION], tools) for reply in whole]


def test_a_random_model_writes_json_that_fits(policy):
    messages = sampled(policy, ReplyForm(schema=ORDER))
    assert len(messages) == 8
    for message in messages:
        jsonschema.validate(json.loads(message["content"]), ORDER)


def test_a_random_model_follows_a_grammar_or_calls_a_tool(policy):
    tools = [{"type": "function", "function": {"name": "order", "parameters": ORDER}}]
    messages = sampled(policy, ReplyForm(grammar='start: "yes" | "no"'), tools)
    calls = [call for message in messages for call in calls_of(message)]
    assert calls and {message["content"] for message in messages} <= {"yes", "no", ""}
    for call in calls:
        jsonschema.validate(arguments_of(call), ORDER)


def test_a_broken_grammar_is_named(policy):
    with pytest.raises(InputError, match="--constrain false"):
        sampled(policy, ReplyForm(grammar="start: missing"))


def test_a_tool_whose_schema_is_too_hard_can_still_be_called(policy):
    hard = schema("tag", "Tags.", names={"type": "array", "uniqueItems": True})
    with pytest.warns(DataWarning, match="arguments of tag are not held"):
        assert ReplyConstraints(policy.codec, policy.stop_tokens, None).of(episode([hard, *TOOLS]))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::guessgym.DataWarning")
@pytest.mark.parametrize("tree", [True, False], ids=["tree", "plain"])
def test_a_run_updates_on_the_distribution_that_it_sampled_from(tree, quick, tmp_path):
    rows = [{"prompt": f"old {n}", "answer": {"colour": "red", "gift": True}} for n in range(10)]
    (tmp_path / "order.json").write_text(json.dumps(ORDER))
    job = {"dataset": write_jsonl(tmp_path / "rows.jsonl", rows), "env_args": None}
    job |= {"schema": str(tmp_path / "order.json"), "demo_steps": 0, "dtype": "float32"}
    config = quick(**job, share_prefixes=tree, num_generations=32, prompts_per_step=1)
    trainer = episode_trainer(config, None, [0])
    batch = next_batch(trainer)

    trainer._loss_batch = batch | {"advantages": torch.ones(32)}
    logprobs = trainer._get_per_token_logps_and_entropies(trainer.model, None, None, 0)[0]
    chances = {
        tuple(turns): row.sum().exp() for turns, row in zip(batch["turns"], logprobs, strict=True)
    }
    # Scored freely, a random model's JSON would have a chance of nearly 0.
    assert 0.3 < sum(chances.values()) <= 1 + 1e-4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::guessgym.DataWarning")
def test_the_schema_holds_in_training_eval_and_an_agent(quick, tmp_path, cli):
    rows = [{"prompt": f"old {n}", "answer": {"colour": "red", "gift": True}} for n in range(10)]
    (tmp_path / "order.json").write_text(json.dumps(ORDER))
    job = {"dataset": write_jsonl(tmp_path / "rows.jsonl", rows), "env_args": None}
    summary = train(quick(**job, schema=str(tmp_path / "order.json"), demo_steps=0))
    assert summary["stages"]["base"]["format_reward"] == 1
    assert summary["unconstrained"].keys() == summary["stages"]["grpo"].keys()
    assert summary["unconstrained"]["success"] == 0

    jsonschema.validate(json.loads(Agent.load(tmp_path / "run").reply("Hello")), ORDER)
    freely = json.loads(cli("eval", "-m", tmp_path / "run", "--constrain", "false", "--json")[1])
    assert freely["metrics"]["reward"]["mean"] == summary["unconstrained"]["reward"]
