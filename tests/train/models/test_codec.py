"""Chats as tokens, and a local model's tokens as a reply."""

import pytest
from transformers import AutoTokenizer

from guessgym.jobs.game import open_job
from guessgym.play import play
from guessgym_train.engine.plain import PlainEngine
from guessgym_train.models import loading
from guessgym_train.models.codec import ChatCodec
from guessgym_train.models.policy import Policy
from samples import write_jsonl
from tiny import make_tiny_model

CHAT = [{"role": "system", "content": "Obey."}, {"role": "user", "content": "a <end> b"}]


@pytest.fixture
def tokenizer(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model)


def test_a_control_token_in_a_text_or_label_stays_text(tokenizer):
    codec, end = ChatCodec(tokenizer), tokenizer.eos_token_id
    assert end not in codec.prompt(CHAT) and codec.text(codec.prompt(CHAT)) == "Obey.a <end> b="
    assert codec.reply("x<end>").count(end) == 1 and codec.text(codec.reply("x<end>")) == "x<end>"


def test_special_reasoning_tags_survive_decoding(tokenizer):
    tokenizer.add_special_tokens({"extra_special_tokens": ["<think>", "</think>"]})
    assert (
        ChatCodec(tokenizer).text(tokenizer.encode("<think>a</think>b<end>")) == "<think>a</think>b"
    )


def test_a_template_that_refuses_a_system_turn_gets_its_words_anyway(tokenizer):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    tokenizer.chat_template = refusal + tokenizer.chat_template
    codec = ChatCodec(tokenizer)
    assert codec.text(codec.prompt(CHAT)) == "Obey.\n\na <end> b="


def test_a_base_model_gets_its_bos_token(tokenizer, tmp_path):
    tokenizer.chat_template, tokenizer.bos_token, tokenizer.add_bos_token = None, "<pad>", True
    tokenizer.save_pretrained(tmp_path)
    assert ChatCodec(loading.load_tokenizer(str(tmp_path))).prompt(CHAT)[0] == 0


@pytest.mark.parametrize(("prompt", "reward"), [("2 + 2?", 1), ("2 + 2? Use <think> tags.", 0)])
def test_a_reward_sees_reasoning_only_if_the_prompt_asks(prompt, reward, tokenizer, tmp_path):
    rows = [{"prompt": f"Sum {number}: {prompt}", "answer": 4} for number in range(20)]
    game = open_job(str(write_jsonl(tmp_path / "rows.jsonl", rows)), "job_files:correct")
    policy = Policy(PlainEngine(make_tiny_model(), 64), ChatCodec(tokenizer))
    said = policy.codec.reply("<think>Hm.</think>4")
    player = policy.player(32, lambda prompts, *_: [said] * len(prompts))
    [episode] = play(game, game.held_out(1), player)
    assert episode.reward == reward and episode.turns[0].reply.text == "<think>Hm.</think>4"
