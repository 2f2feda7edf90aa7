"""Counting words by numbering them."""

from guessgym.demos import demos_of_rows
from guessgym.loader import open_game
from guessgym.task import Example, fingerprints_of
from word_count.aloud import WordCountAloud


def test_the_gold_reply_numbers_each_word_and_earns_the_most():
    task = WordCountAloud()
    example = Example("one", "Later,  in\n1987.", "3")
    reply = task.gold_reply(example)
    assert reply == "Later, 1 in 2 1987. 3 <word_count>3</word_count>"
    assert task.score(example, reply).reward == task.max_reward(example)


def test_only_train_texts_are_demos():
    game = open_game("word_count.aloud:WordCountAloud", {"num_examples": 30}, {})
    demos = demos_of_rows(game)
    held_out = {each for example in game.rows.eval for each in fingerprints_of(example)}
    assert len(demos) == 30 and all(held_out.isdisjoint(demo.fingerprints) for demo in demos)
    for demo, example in zip(demos, game.rows.train, strict=True):
        assert demo.prompt[-1]["content"].endswith(example.text)
        assert demo.completion[0]["content"].endswith(f">{example.answer}</word_count>")


def test_the_plain_task_has_no_demos():
    assert not demos_of_rows(open_game("WordCount-v0", {}, {}))
