"""reasoning-gym's scorers that would run a reply as Python."""

import pytest

from guessgym.loader import open_game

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
