"""The page of a game, and what it tells a player."""

import re

import pytest

from guessgym.loader import open_game
from guessgym.play import play, replying
from guessgym.rollouts import seeded_play
from guessgym.types import Case
from guessgym_train import train
from guessgym_train.demo.telling import can_be_drawn, outcome_of, rules_of
from pages import MARKUP, demo, expect, send
from samples import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::guessgym.DataWarning")

TIC_TAC_TOE = f"{ROOT}/envs/examples/tic_tac_toe.py:TicTacToe"
GAMES = f"{ROOT}/tests/support/games.py"
BRIEFLY = {"max_steps": 1, "format_warmup_steps": 0, "prompts_per_step": 1}


@pytest.mark.slow
def test_a_game_with_moves_is_explained_played_and_watched(quick, browser, tmp_path):
    train(quick("noughts", env_id=TIC_TAC_TOE, env_args=None, max_eval_examples=20, **BRIEFLY))
    with demo(tmp_path / "noughts", browser) as page:
        moves = page.locator("#moves button")
        said = page.locator(".bubble .said")
        message = page.locator("#message")
        outcome = page.locator("#outcome")
        expect(page.locator("#rules")).to_contain_text("A free cell shows its number")
        expect(moves).to_have_count(9)

        send(page, "Your reply", " ")
        expect(message).to_have_text("Type a reply first.")
        send(page, "Your reply", MARKUP)
        expect(message).to_contain_text(f"“{MARKUP}” is not a move. Choose one of 1, 2, 3")
        expect(said).to_have_count(1)

        for free_cells in (7, 5):
            moves.first.click()
            expect(moves).to_have_count(free_cells)
        expect(message).to_be_hidden()
        moves.first.click()
        expect(outcome).to_have_text("You won. The reward is 1.")
        expect(said.last).to_contain_text("X X X")
        send(page, "Your reply", "9")
        expect(message).to_contain_text("This episode is over")

        page.get_by_role("button", name="Next episode").click()
        expect(page.get_by_label("Episode", exact=True)).to_have_value("2")
        expect(moves).to_have_count(9)
        expect(message).to_be_hidden()

        page.get_by_role("button", name="Watch the model").click()
        expect(page.get_by_label("Your reply")).to_be_disabled()
        expect(moves).to_have_count(0)
        expect(outcome).to_have_text(re.compile("The model (won|lost)|It is a draw"))
        expect(outcome).to_be_in_viewport(ratio=1)
        expect(said.last).to_be_in_viewport(ratio=1)
        expect(page.get_by_label("Your reply")).to_be_enabled()


@pytest.mark.slow
def test_a_game_in_free_text_goes_on_after_a_reply_that_breaks_it(
    quick, browser, tmp_path, monkeypatch
):
    train(quick(env_id=f"{GAMES}:Echo", env_args='{"letters": "a"}', **BRIEFLY))
    with demo(tmp_path / "run", browser) as page:
        said = page.locator(".bubble .said")
        monkeypatch.setenv("ECHO_FUSE", "0")
        send(page, "Your reply", "a")
        expect(page.locator("#message")).to_contain_text("could not take that reply")
        monkeypatch.delenv("ECHO_FUSE")

        send(page, "Your reply", MARKUP)
        expect(said).to_have_text(["a", MARKUP, "a"])
        send(page, "Your reply", "a")
        expect(page.locator("#outcome")).to_have_text("You did not solve it. The reward is 1.")
        page.get_by_label("Episode", exact=True).fill("0")
        expect(page.locator("#message")).to_have_text("Choose an episode from 1 to 200.")


def test_a_win_a_draw_and_a_loss_read_differently():
    game = open_game(TIC_TAC_TOE, {})
    cases = game.held_out(60)
    assert can_be_drawn(seeded_play(game, cases))
    episodes = play(game, cases, replying(lambda episode: episode.legal[len(episode.legal) // 2]))
    assert {outcome_of(game, episode, "You", has_draws=True) for episode in episodes} == {
        "You won. The reward is 1.",
        "It is a draw. The reward is 0.",
        "You lost. The reward is -1.",
    }


def test_nothing_earned_is_no_draw_where_a_game_has_no_losses():
    game = open_game(f"{GAMES}:Echo", {"turns": 1})
    assert not can_be_drawn(seeded_play(game, game.held_out(20)))
    [episode] = play(game, [Case("eval", 0)], replying(lambda episode: "z"))
    assert outcome_of(game, episode, "You", False) == "You did not solve it. The reward is 0."


def test_the_rules_include_the_files_docstring_only_if_it_has_one_game():
    assert rules_of(open_game(TIC_TAC_TOE, {})).startswith("Tic-tac-toe as X, who moves first")
    assert rules_of(open_game(f"{GAMES}:Echo", {})) == "Say a letter back, `turns` times."
