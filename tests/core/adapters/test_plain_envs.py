"""Environments as people write them, and other people's generators."""

import copy
import gc
import json
import signal
import threading

import pytest

import user_envs
from guessgym.adapters.verifiers.bridge import Problem, bridged_game
from guessgym.evaluation.trial import on_threads_if_it_waits, try_out
from guessgym.loader import open_game
from guessgym.play import openings, play, replying
from guessgym.rollouts import scripted
from guessgym_train import train
from guessgym_train.models.codec import ChatCodec
from guessgym_train.runs.folder import RunFolder
from guessgym_train.runs.reopening import reopen
from loopback import completion
from tiny import tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::guessgym.DataWarning")


def game(name):
    return open_game(f"user_envs:{name}", {})


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("IgnoresSeed", "super().reset(seed=seed)"),
        ("GlobalDice", "side by side"),
        ("SharedState", "side by side"),
        ("MeantToBeRandom", None),
        ("Plain", None),
    ],
)
def test_unlike_episodes_are_found_and_the_change_is_named(name, advice):
    said = list(try_out(game(name)))
    assert advice in said[0] if advice else not said


@pytest.mark.parametrize(
    ("name", "together"), [("SlowWithAConnection", True), ("SlowWithASharedConnection", False)]
)
@pytest.mark.slow
def test_slow_steps_wait_side_by_side_where_the_env_allows(name, together):
    assert not list(try_out(game(name)))
    slow = on_threads_if_it_waits(game(name))
    user_envs.SlowWithAConnection.now = user_envs.SlowWithAConnection.most = 0
    assert [r.reward for r in scripted(slow, slow.held_out(4), lambda _: "a")] == [2] * 4
    assert (user_envs.SlowWithAConnection.most > 1) == together


@pytest.mark.slow
def test_a_run_opens_few_envs_and_closes_all(quick):
    train(quick(env_id="user_envs:Counted", env_args=None, max_eval_examples=100, max_steps=1))
    gc.collect()
    assert user_envs.Counted.most <= 65 and user_envs.Counted.open == 0


def test_a_chat_that_is_not_kept_up_gets_the_new_observation():
    [rollout] = scripted(stale := game("SameChat"), stale.held_out(1), lambda _: "a")
    assert [turn["content"] for turn in rollout.transcript[1:4]] == ["a", "Again.", "a"]


def test_calls_in_an_envs_chat_are_rendered():
    [episode], codec = (
        openings(calling := game("CallsInItsChat"), calling.held_out(1)),
        ChatCodec(copy.deepcopy(tiny_tokenizer())),
    )
    assert codec.text(codec.prompt(episode.messages)) == '?<call>look{"at": "lamp"}<result>bright='


@pytest.mark.parametrize("name", ["Prints", "OddMetric"])
def test_json_stays_valid(name, server, cli):
    output = cli("eval", f"user_envs:{name}", "-m", "m", "-b", server.url, "-n", 6, "--json")[1]
    assert json.loads(output, parse_constant=pytest.fail)["rollouts"] == 6


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("OldGym", "terminated, truncated, info"),
        ("NoReward", "reward None"),
        ("Exits", "sys.exit(0)"),
    ],
)
@pytest.mark.slow
def test_a_wrong_return_is_one_message_with_its_episode(name, cause, tiny_model, cli):
    status, _, errors = cli(
        "train", "--env", f"user_envs:{name}", "--model_name_or_path", tiny_model
    )
    assert status == 2 and cause in errors and "seed=1000000" in errors


@pytest.mark.slow
def test_an_env_that_hangs_is_stopped_and_says_where(quick):
    main = threading.main_thread().ident
    pay = user_envs.Hangs.pay

    def signalling(self, action):
        threading.Timer(0.05, signal.pthread_kill, [main, signal.SIGTERM]).start()
        pay(self, action)

    with pytest.raises(KeyboardInterrupt, match="was running in train episode seed=1000000"):
        train(quick(env_args=None), type("Hanging", (user_envs.Hangs,), {"pay": signalling})())


def test_an_apis_reasoning_is_kept_from_the_env_but_not_from_the_transcript(server, cli, tmp_path):
    server.respond = lambda request: completion("a", reasoning="Hm.")
    flags = ["-a", {"letters": "a"}, "-m", "m", "-b", server.url, "-n", 1, "-o", tmp_path, "--json"]
    assert json.loads(cli("eval", "games:Echo", *flags)[1])["metrics"]["success"]["mean"] == 1
    assert "<think>Hm.</think>a" in (tmp_path / "rollouts.jsonl").read_text()


@pytest.mark.slow
def test_an_argument_given_to_eval_wins_over_the_runs_eval_arguments(quick, tmp_path):
    train(quick(env_id="games:Echo", env_args=None, eval_env_args='{"turns": 3}', max_steps=0))
    again = reopen(RunFolder(tmp_path / "run"), None, {"turns": 1})
    assert len(play(again, again.held_out(1), replying(lambda _: "a"))[0].turns) == 1


@pytest.mark.parametrize(
    ("name", "junk"), [("game_of_life_halting", "banana"), ("complex_arithmetic", "nan")]
)
@pytest.mark.slow
def test_junk_that_earns_full_reward_is_warned_of(name, junk):
    assert any(
        repr(junk) in said for said in try_out(open_game(f"reasoning-gym/{name}", {"size": 20}))
    )


@pytest.mark.parametrize(
    ("name", "reply"), [("prime_factorization", "seven"), ("boxnet", "1"), ("game_of_life", "{}")]
)
def test_a_reply_that_a_scorer_cannot_parse_scores_0_and_is_counted(name, reply):
    task = open_game(f"reasoning-gym/{name}", {"size": 3}).task
    assert task.score(task.examples("eval")[0], reply).metrics == {
        "score": 0,
        "success": 0,
        "unparsed": 1,
    }


def test_generators_without_one_answer_get_room_and_a_composite_works():
    colouring = open_game("reasoning-gym/graph_color", {"size": 5})
    solution = json.dumps(colouring.example("train", 0).data["metadata"]["possible_answer"])
    assert colouring.training.settings["max_completion_length"] > len(solution) > 32
    mixed = open_game(
        "reasoning-gym/composite", {"size": 20, "datasets": ["gcd", {"name": "chain_sum"}]}
    )
    assert {r.reward for r in scripted(mixed, mixed.held_out(-1), lambda e: e.example.answer)} == {
        1
    }


@pytest.mark.slow
def test_a_taskset_whose_default_is_its_test_set_trains_on_train():
    own, foreign = open_game("word_count", {}), open_game("verifiers/word_count", {})
    assert [foreign.size(s) for s in ("train", "eval")] == [own.size(s) for s in ("train", "eval")]


def test_repeated_problems_stay_on_one_side():
    problems = [Problem(n, {"prompt": n % 10, "idx": n}, str(n % 10), None) for n in range(100)]
    bridged = bridged_game(problems, [])
    sides = [
        {bridged.example(s, n).answer for n in range(bridged.size(s))} for s in ("train", "eval")
    ]
    assert list(map(len, sides)) == [8, 2] and sides[0].isdisjoint(sides[1])
