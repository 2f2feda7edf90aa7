"""Sampling under constraints, and scoring by the distribution that was sampled from."""

import copy
import json
import re
from collections import Counter

import jsonschema
import pytest
import torch

from against_transformers import adapted, gradient, own_logits
from guessgym_train.engine.base import ReplySet, Sampling, Scoring
from guessgym_train.engine.constraints import scoring
from guessgym_train.engine.constraints.grammar import GrammarCompiler, GrammarError, json_rule
from guessgym_train.engine.plain import PlainEngine
from guessgym_train.engine.tree import drawing
from guessgym_train.engine.tree.engine import TreeEngine
from tiny import tiny_tokenizer

STOP = 1
ORDER = {
    "type": "object",
    "properties": {
        "item": {"enum": ["lamp", "pivo žluté"]},
        "count": {"type": "integer", "minimum": 0, "maximum": 99},
        "note": {"type": "string", "maxLength": 4},
    },
    "required": ["item", "count", "note"],
    "additionalProperties": False,
}
each_engine = pytest.mark.parametrize("kind", [TreeEngine, PlainEngine])


@pytest.fixture(scope="module")
def compiler():
    return GrammarCompiler(tiny_tokenizer(), [STOP])


@pytest.fixture(autouse=True)
def strings_allow_many_tokens(monkeypatch):
    """Make the tiny vocabulary take the paths that a real one does."""
    monkeypatch.setattr(drawing, "_FEW_TOKENS", 50)
    monkeypatch.setattr(scoring, "_CHOICES_AT_ONCE", 16)


def text_of(reply):
    assert reply[-1] == STOP
    return tiny_tokenizer().decode(reply[:-1])


@each_engine
def test_replies_fit_their_schema_and_are_spaced_as_json_dumps_does(kind, compiler):
    constraints = [compiler.json_schema(ORDER)] * 12
    replies = kind(adapted(), 1024).sample([(5, 6)] * 12, Sampling(80, [STOP], 1.0), constraints)
    assert len(set(replies)) > 6
    for text in map(text_of, replies):
        jsonschema.validate(json.loads(text), ORDER)
        assert re.match(r'\{"item": "[^"]+", "count": \d+, "note": "', text)


def test_both_engines_decode_a_mixed_batch_alike(compiler):
    call = compiler.lark(f'start: "order" arguments\narguments: {json_rule(ORDER)}')
    without_stop = ReplySet([(30, 31), (32,)])
    constraints = [call, None, compiler.lark("start: /[a-c]{3}/"), without_stop, call]
    prompts = [(5, 6), (5, 6), (7,), (8, 9), (10, 11, 12)]
    model = adapted()
    tree, plain = (
        kind(model, 1024, *drafts).sample(prompts, Sampling(70, [STOP]), constraints)
        for kind, drafts in [(TreeEngine, [ReplySet([(9, 9, 9)])]), (PlainEngine, [])]
    )
    assert tree == plain
    assert text_of(tree[0]).startswith('order{"item": "')
    assert tree[1] == TreeEngine(model, 1024).sample([(5, 6)], Sampling(70, [STOP]))[0]
    assert re.fullmatch("[a-c]{3}", text_of(tree[2]))
    assert tree[3] in [(30, 31), (32,)]


@pytest.mark.parametrize(("choices", "passes"), [('"x"', 0), ('("x" | "7")', 1)])
def test_forced_tokens_cost_no_pass(choices, passes, compiler):
    engine = TreeEngine(adapted(), 1024)
    seen = []
    engine.model.get_input_embeddings().register_forward_pre_hook(lambda *_: seen.append(1))
    grammar = compiler.lark(f'start: "The answer of all answers:" {choices} ", and no other."')
    [reply] = engine.sample([(5, 6)], Sampling(60, [STOP], 1.0), [grammar])
    assert re.fullmatch("The answer of all answers:[x7], and no other.", text_of(reply))
    assert len(seen) == passes


@each_engine
def test_a_reply_is_cut_at_the_limit_among_forced_tokens(kind, compiler):
    grammar = compiler.lark('start: "1234567890"')
    [reply] = kind(adapted(), 1024).sample([(5,)], Sampling(3, [STOP]), [grammar])
    assert tiny_tokenizer().decode(reply) == "123"


@each_engine
def test_suppressed_tokens_bind_only_free_replies(kind):
    sampling = Sampling(2, [STOP], 1.0, suppress_tokens=range(10, len(tiny_tokenizer())))
    among = ReplySet([(30, STOP), (31, STOP)])
    constrained, free = kind(adapted(), 1024).sample([(5,), (6,)], sampling, [among, None])
    assert constrained in [(30, STOP), (31, STOP)]
    assert max(free) < 10


@each_engine
def test_scores_are_the_frequencies_that_sampling_gives(kind, compiler):
    engine = kind(adapted(), 4096)
    grammar = compiler.lark('start: "1" | "2" ("3" | "45" | "6")')
    torch.manual_seed(0)
    seen = Counter(engine.sample([(5,)] * 2000, Sampling(9, [STOP], 0.7), [grammar] * 2000))
    how = Scoring(temperature=0.7, constraints={(5,): grammar})
    with torch.no_grad():
        chances = [engine.score([((5,), reply)], how).logprobs.sum().exp().item() for reply in seen]
    assert len(seen) == 4
    assert sum(chances) == pytest.approx(1, abs=1e-5)
    assert [count / 2000 for count in seen.values()] == pytest.approx(chances, abs=0.035)


def expected_scores(model, prompt, reply, constraint):
    """Return each token's log-probability and entropy, by masking transformers' own logits."""
    state = constraint and constraint.start()
    for logits, token in zip(own_logits(model, prompt, reply), reply, strict=True):
        if state and token not in state.allowed:
            state = None
        ids = state.allowed.tolist() if state else list(range(len(logits)))
        logprobs = logits[ids].log_softmax(dim=0)
        yield torch.stack([logprobs[ids.index(token)], -(logprobs.exp() * logprobs).sum()])
        state = state and state.after(token)


@each_engine
@pytest.mark.parametrize("budget", [60, 1024], ids=["several passes", "one pass"])
def test_the_gradient_is_that_of_the_masked_distribution(kind, budget, compiler):
    model = adapted()
    engine = kind(model, budget)
    engine.reset(budget)
    constraints = {(5, 6): compiler.json_schema(ORDER), (7,): ReplySet([(30, 31, 1), (30, 32, 1)])}
    prompts = [(5, 6)] * 3 + [(7,), (8,)]
    replies = engine.sample(prompts, Sampling(50, [STOP], 1.0), list(map(constraints.get, prompts)))
    breaks_its_constraint = (7,), (30, 99, 1)
    pairs = [*zip(prompts, replies, strict=True), breaks_its_constraint]

    scores = engine.score(pairs, Scoring(entropy_gradient=True, constraints=constraints))
    actual = torch.stack([scores.logprobs, scores.entropy], dim=1).flatten()
    expected = torch.cat(
        [each for pair in pairs for each in expected_scores(model, *pair, constraints.get(pair[0]))]
    )
    assert (scores.logprobs == 0).sum() > 20
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        gradient(model, actual), gradient(model, expected), atol=1e-3, rtol=1e-3
    )


def test_replies_that_are_wholly_forced_have_a_gradient_of_zero():
    model = adapted()
    how = Scoring(constraints={(5,): ReplySet([(30, STOP)])})
    logprobs = TreeEngine(model, 1024).score([((5,), (30, STOP))], how).logprobs
    assert not logprobs.any()
    assert not gradient(model, logprobs).any()


def test_an_added_token_is_text_and_a_special_one_only_by_name():
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.add_tokens(["<call>"])
    compiler = GrammarCompiler(tokenizer, [STOP])
    engine = TreeEngine(adapted(vocab_size=len(tokenizer)), 1024)

    def reply(body):
        return engine.sample([(5,)], Sampling(30, [STOP]), [compiler.lark(f"start: {body}")])[0]

    text = '<call>"ž😀"\n<pad>'
    assert reply(compiler.literal(text)) == (*tokenizer.encode(text), STOP)
    spelt_out = reply('"<call><pad>"')
    assert spelt_out[0] == tokenizer.convert_tokens_to_ids("<call>")
    assert tokenizer.decode(spelt_out, skip_special_tokens=True) == "<call><pad>"


def test_a_bad_schema_or_grammar_is_refused_with_its_cause(compiler):
    with pytest.raises(GrammarError, match="colour"):
        compiler.json_schema({"type": "colour"})
    with pytest.raises(GrammarError, match="missing"):
        compiler.lark("start: missing")
