"""Gymnasium's envs with numbered actions are refused with a remedy, and the remedy works."""

import json
import re

import gymnasium
import pytest
from guessgym_examples.toy_text import AsText, frozen_lake, taxi

from guessgym import InputError
from guessgym.loader import open_game
from guessgym.rollouts import scripted
from samples import ROOT


@pytest.mark.parametrize(
    ("name", "wrapped"), [("Taxi-v4", "taxi"), ("FrozenLake-v1", "frozen_lake")]
)
def test_the_refusal_names_a_wrapper_that_can_be_evaluated(name, wrapped, server, cli):
    remedy = f"guessgym_examples.toy_text:{wrapped}"
    status, _, errors = cli("audit", name)
    assert status == 2 and remedy in errors

    server.respond = lambda request: request["messages"][-1]["content"].split()[-1]
    flags = ["-m", "m", "-b", server.url, "-n", 2, "--max-turns", 3, "--json"]
    metrics = json.loads(cli("eval", remedy, *flags)[1])["metrics"]
    assert metrics["illegal_reply"]["mean"] == metrics["success"]["mean"] == 0


def test_each_of_taxis_states_has_a_text_of_its_own_and_its_mask_is_obeyed():
    env = taxi()
    env.reset(seed=0)
    inner = env.unwrapped
    names = ["south", "north", "east", "west", "pickup", "dropoff"]
    texts = set()
    for state in range(500):
        inner.P[inner.s][0] = [(1.0, state, -1, False)]  # The next step leads to `state`.
        text, *_, info = env.step("south")
        texts.add(text)
        assert text in env.observation_space
        assert [name in info["legal_replies"] for name in names] == list(inner.action_mask(state))
    assert len(texts) == 500


def test_a_delivery_is_a_success_and_nothing_before_it():
    env = taxi()
    env.reset(seed=0)
    env.unwrapped.s = env.unwrapped.encode(1, 0, 4, 0)  # The passenger is aboard, just south of R.
    assert not env.step("north")[-1]["is_success"]
    assert env.step("dropoff")[-1]["is_success"]


def test_the_lake_shows_the_player_and_can_be_crossed():
    env = frozen_lake(is_slippery=False)
    assert env.reset(seed=0)[0] == "[S]FFF\nFHFH\nFFFH\nHFFG"
    assert env.step("down")[0] == "SFFF\n[F]HFH\nFFFH\nHFFG"

    game = open_game("guessgym_examples.toy_text:frozen_lake", {"is_slippery": False})
    for path, success in [("down down right right down right", 1), ("down right", 0)]:
        moves = iter(path.split())
        [rollout] = scripted(game, game.held_out(1), lambda episode, moves=moves: next(moves))
        assert rollout.reward == rollout.metrics["success"] == success


def test_the_documented_wrapper_plays(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/games.md").read_text(), re.DOTALL)
    [source] = [block for block in blocks if "AsText" in block]
    (tmp_path / "cliff.py").write_text(source)
    game = open_game(f"{tmp_path}/cliff.py:make", {})
    moves = iter(["up", *["right"] * 11, "down"])
    [rollout] = scripted(game, game.held_out(1), lambda episode: next(moves))
    assert (rollout.reward, rollout.metrics["success"]) == (-13, 1)


def test_too_few_names_are_refused():
    with pytest.raises(ValueError, match="one name for each action"):
        AsText(gymnasium.make("FrozenLake-v1"), ["left", "right"])


def test_a_mask_without_legal_replies_is_refused():
    game = open_game("user_envs:Masked", {})
    with pytest.raises(InputError, match=r"action_mask.*legal_replies"):
        scripted(game, game.held_out(1), lambda episode: "a")
