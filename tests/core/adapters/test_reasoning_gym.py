"""reasoning-gym: scorers that would run a reply as Python, and prompts that do not fit."""

import json
from types import SimpleNamespace

import pytest

from guessgym import DataWarning, InputError
from guessgym.adapters import reasoning
from guessgym.loader import open_game
from guessgym_train import train
from guessgym_train.recipe.rules import Trajectory, advantage
from guessgym_train.runs.folder import RunFolder
from recipe_parts import plan_of

RUNNING = """countdown puzzle24 n_queens spiral_matrix binary_matrix string_insertion
simple_integration intermediate_integration polynomial_multiplication""".split()  # noqa: SIM905


@pytest.mark.parametrize("generator", RUNNING)
def test_code_scores_nothing_and_is_not_run_and_right_answers_score(generator, tmp_path, capsys):
    task = open_game(f"reasoning-gym/{generator}", {"size": 6}).task
    for example in task.examples("train"):
        assert task.score(example, example.answer).reward == 1
        for code in ("print(6 * 7)", f"open({str(tmp_path / 'ran')!r}, 'w')", "9**9**9"):
            assert task.score(example, code).reward == 0
    assert "42" not in capsys.readouterr().out and not (tmp_path / "ran").exists()


def test_countdown_takes_any_right_expression():
    task = open_game("reasoning-gym/countdown", {"size": 6}).task
    for example in task.examples("train"):
        assert task.score(example, f"(({example.answer}))").reward == 1


@pytest.mark.slow
def test_someone_elses_long_prompts_are_left_out_and_counted(quick, tmp_path, cli, tiny_model):
    arguments = '{"size": 40, "min_terms": 2, "max_terms": 90}'
    settings = {"env_id": "reasoning-gym/chain_sum", "max_completion_length": 4}
    with pytest.warns(DataWarning) as caught:
        train(quick(**settings, env_args=arguments, max_eval_examples=-1))
    assert any("prompts are too long for the model" in str(each.message) for each in caught)
    scored = len(RunFolder(tmp_path / "run").read_stages()["grpo"])
    status, _, said = cli("eval", "-m", tmp_path / "run")
    assert 0 < scored < 8 and status == 0 and f"{8 - scored} episodes are left out" in said
    all_long = '{"size": 9, "min_terms": 300, "max_terms": 300}'
    with pytest.raises(InputError, match="too long for the model"):
        train(quick("all", **settings, env_args=all_long))
    status, _, said = cli("eval", settings["env_id"], "-a", all_long, "-m", tiny_model)
    assert status == 2 and "Every prompt is too long" in said


def test_a_slow_generator_draws_fewer_unless_a_size_is_given(monkeypatch):
    monkeypatch.setitem(reasoning._SMALLER_SIZES, "chain_sum", 50)
    game = open_game("reasoning-gym/chain_sum", {})
    assert game.size("train") + game.size("eval") == game.origin.arguments["size"] == 50
    assert open_game(game.name, game.origin.arguments).data_hash() == game.data_hash()
    assert open_game(game.name, {"size": 120}).size("train") > 90


def test_repeating_the_question_teaches_far_less_than_a_right_answer(quick):
    game = open_game("reasoning-gym/chain_sum", {"size": 40})
    rule = plan_of(quick(env_id=game.name, env_args=json.dumps(game.origin.arguments))).settings
    example = game.example("train", 0)

    def group(first):
        rewards = [game.task.score(example, reply).reward for reply in (first, "no")]
        return [Trajectory((((1,), (2,)),), reward) for reward in rewards]

    groups = [group(f"{example.text} {example.answer}"), group(example.answer)]
    [echo], _, [right], _ = advantage.samples(groups, SimpleNamespace(settings=rule))
    assert 0 < echo.weight < right.weight / 5


def test_reasoning_gym_takes_a_system_prompt():
    game = open_game("reasoning-gym/chain_sum", {"size": 10, "system_prompt": "Be."})
    assert game.prompt_for("?")[0] == {"role": "system", "content": "Be."}
