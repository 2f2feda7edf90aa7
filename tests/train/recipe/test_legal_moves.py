"""Envs that list their legal replies, and credit for each turn."""

import json
import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from guessgym_examples.frozen_lake import FrozenLake
from guessgym_examples.guess_number import GuessNumber
from guessgym_examples.tic_tac_toe import TicTacToe
from gymnasium.utils.env_checker import check_env
from safetensors.torch import load_file

from games import Crossroads, Echo
from guessgym import InputError
from guessgym.loader import game_of
from guessgym.play import play, replying
from guessgym.types import Case
from guessgym_train import Agent, train
from guessgym_train.predict.local import load_policy
from guessgym_train.recipe.rules import ENDED, Move, Trajectory, action_values, credit
from guessgym_train.recipe.rules.replays import moves_of, replay
from guessgym_train.runs.folder import RunFolder
from guessgym_train.runs.reopening import reopen
from pages import demo, expect
from samples import ROOT, read_jsonl

pytestmark = pytest.mark.filterwarnings("ignore::guessgym.DataWarning")
CROSSROADS = f"{ROOT}/tests/support/games.py:Crossroads"


def credited(game, steps):
    """The rule's table and its last samples, after random play. A reply is its own text."""
    rng, memory = random.Random(0), {}
    step = SimpleNamespace(memory=memory, reply=str, replay=partial(replay, game))
    step.score, step.draw = (
        lambda pairs: [0.0] * len(pairs),
        lambda r: Case("train", r.randrange(9999)),
    )
    for number in range(steps):
        episodes = play(game, [Case("train", number)] * 16, replying(lambda e: rng.choice(e.legal)))
        group = [
            Trajectory(
                [(t.messages[-1]["content"], "") for t in e.turns], 0, 0, e.case, moves_of(e)
            )
            for e in episodes
        ]
        samples = [sample for each in credit.samples([group], step) for sample in each]
    return memory, samples


@pytest.mark.slow
def test_the_values_are_the_exact_ones_and_each_turn_gets_its_own_credit():
    memory, samples = credited(game_of(Crossroads()), 12)
    table = action_values.ActionValues(memory)
    values = [table.lower(state, tried) for state, tried in memory["states"].items()]
    values.sort(key=sorted)
    assert values[0] == pytest.approx({"go on": 2, "go": -2}, abs=0.15)
    assert values[1] == pytest.approx({"go": -1 + 0.9 * values[0]["go on"], "stay": 0}, abs=0.1)
    assert [(s.prompt, s.reply) for s in samples] == [("old", "go"), ("red", "go on")]
    assert samples[0].weight == pytest.approx((16 * values[1]["go"]) ** 0.5, abs=0.1)


def test_one_lucky_try_does_not_make_a_state_look_good():
    def tried(first, second, reward):
        return [Move(1, (), first, 0.0, second), Move(second, (), "end", reward, ENDED)]

    table = action_values.ActionValues({})
    table.count(enumerate([tried("often", 2, float(n % 5 > 0)) for n in range(100)]))
    table.count([("once", tried("seldom", 3, 1.0))])
    table.settle()
    values = table.lower(1, ["often", "seldom"])
    assert 0.9 * 0.8 > values["often"] > 0.65 > values["seldom"]


def test_a_line_that_is_little_known_draws_exploration():
    table = action_values.ActionValues({})
    for first, second, replies in (("known", 2, 1), ("new", 3, 50)):
        ends = (Move(second, (), f"end {n % replies}", n % 2, ENDED) for n in range(100))
        table.count(enumerate([Move(1, (), first, 0.0, second), end] for end in ends))
    table.settle()
    lower, upper = table.lower(1, ["known", "new"]), table.upper(1, ["known", "new"])
    assert upper["new"] - lower["new"] > 3 * (upper["known"] - lower["known"]) > 0


@pytest.mark.slow
def test_the_table_is_bounded(monkeypatch):
    monkeypatch.setattr(action_values, "_MOST_STATES", 30)
    assert len(credited(game_of(TicTacToe()), 2)[0]["states"]) == 30


@pytest.mark.slow
def test_a_game_is_learned_resumed_and_played(quick, tmp_path, cli, browser):
    settings = {"env_id": CROSSROADS, "env_args": None, "dtype": "float32", "learning_rate": 0.01}
    settings |= {"max_eval_examples": 20, "lr_scheduler_type": "constant", "save_steps": 10}
    summary = train(quick(max_steps=20, **settings))
    assert (summary["config"]["objective"], summary["config"]["history"]) == ("credit", "last")
    assert (
        summary["stages"]["base"]["illegal_reply"] == 0
        and summary["stages"]["grpo"]["success"] == 1
    )
    assert summary["baselines"]["chance"]["success"]["mean"] == pytest.approx(0.25, abs=0.1)
    again = [
        "--resume_from_checkpoint",
        tmp_path / "run/checkpoint-10",
        "--output_dir",
        tmp_path / "b",
    ]
    assert cli("train", *again)[0] == 0
    weights = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("run", "b"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    agent = Agent.load(tmp_path / "run")
    assert agent.reply("red", legal_replies=["go", "go on"]) == "go on"
    assert (
        agent.reply("red", legal_replies=[" Žluťoučký <end> kůň " * 5])
        == " Žluťoučký <end> kůň " * 5
    )
    with demo(tmp_path / "run", browser) as page:
        for move in ("go", "go on"):
            page.get_by_role("button", name=move, exact=True).click()
        expect(page.locator("#outcome")).to_contain_text("You solved it.")


@pytest.mark.parametrize(("flags", "roles"), [([], 2), (["--history", "all"], 4)])
def test_an_api_model_is_shown_the_list_and_an_unlisted_reply_fails(
    flags, roles, server, cli, tmp_path
):
    server.respond = lambda r: (
        "<think>Hm.</think> GO\n" if "stay" in r["messages"][-1]["content"] else "fly"
    )
    flags = [*flags, "-m", "m", "-b", server.url, "-n", 1, "-o", tmp_path, "--json"]
    metrics = json.loads(cli("eval", CROSSROADS, *flags)[1])["metrics"]
    assert [metrics[name]["mean"] for name in ("illegal_reply", "success", "reward")] == [1, 0, -1]
    last = server.requests[-1]["messages"]
    assert len(last) == roles and last[-1]["content"].endswith("go on, go")
    [saved] = read_jsonl(tmp_path / "rollouts.jsonl")
    assert [turn["role"][0] for turn in saved["transcript"]] == list("suauau")


def test_an_empty_list_in_a_game_that_goes_on_is_the_envs_error():
    with pytest.raises(InputError, match="is empty, though the episode has not ended"):
        play(game_of(Crossroads(second=())), [Case("eval", 0)], replying(lambda _: "go"))


def test_a_stored_run_follows_an_env_that_has_come_to_list_its_replies(tmp_path):
    run = json.loads((ROOT / "tests/released/8d63f24/game-interrupted/run.json").read_text())
    run |= {"env_id": "guessgym_examples.guess_number:GuessNumber", "task_arguments": {}}
    (tmp_path / "run.json").write_text(json.dumps(run))
    [episode] = play(reopen(RunFolder(tmp_path)), [Case("eval", 0)], replying(lambda _: "x"))
    assert episode.illegal
    assert len(GuessNumber().reset()[1]["legal_replies"]) == 16


@pytest.mark.slow
def test_long_histories_cost_in_proportion_to_their_turns(tiny_model):
    def tokens_a_turn(turns):
        game, computed = game_of(Echo(turns, [f"old {n} red goat" for n in range(50)])), []
        game, policy = game.with_turns(turns, None), load_policy(tiny_model)
        policy.engine.token_budget = 120
        policy.model.get_input_embeddings().register_forward_pre_hook(
            lambda _, ids: computed.append(ids[0].numel())
        )
        episodes = play(game, game.held_out(16), policy.player(1))
        assert {len(episode.turns) for episode in episodes} == {turns}
        return sum(computed) / turns

    assert tokens_a_turn(40) < 3 * tokens_a_turn(4)


@pytest.mark.slow
def test_the_examples_are_plain_gymnasium_and_random_play_scores_what_is_known():
    rng = random.Random(0)
    for env, chance in ((TicTacToe(), 0.585), (FrozenLake(), 0.22), (FrozenLake(True), 0.22)):
        check_env(env, skip_render_check=True)
        episodes = play(
            game := game_of(env), game.held_out(1500), replying(lambda e: rng.choice(e.legal))
        )
        assert sum(e.info["is_success"] for e in episodes) / 1500 == pytest.approx(chance, abs=0.04)
