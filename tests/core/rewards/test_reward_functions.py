"""Users' reward functions that exit, give huge values or are graded, and how they are named."""

import pytest

from guessgym.errors import InputError
from job_play import job_with_answer, played, rewards_of

BY_REPLY = "def pay(completions):\n    return [float(reply) for reply in completions]\n"


def job(folder, source, names="{file}:pay", **options):
    (folder / "checks.py").write_text(source)
    return job_with_answer(folder, 1, names.format(file=folder / "checks.py"), **options)


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_reward_that_exits_in_the_middle_of_a_run_is_an_error(kind, tmp_path):
    source = f"import sys\n{kind} pay(completions):\n"
    source += "    return [sys.exit(0) if reply == 'bye' else 1 for reply in completions]"
    game = job(tmp_path, source)
    with pytest.raises(InputError, match=r"The reward pay called sys.exit\(0\)"):
        played(game, "bye")
    assert rewards_of(game, "hello") == [1]


@pytest.mark.parametrize("name", ["{file}:pay", "checks:pay"])
def test_a_file_that_exits_on_import_is_an_error(name, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=r"On import, .*checks.* called sys.exit"):
        job(tmp_path, "import sys\nsys.exit()", name)


@pytest.mark.parametrize("value", ["1e39", "-1e20", "10**400", "'1'"])
def test_a_value_that_training_cannot_use_is_refused(value, tmp_path):
    with pytest.raises(InputError, match="not None or a number between"):
        job(tmp_path, f"def pay(prompts):\n    return [{value}] * len(prompts)")


def test_weights_cannot_take_a_reward_out_of_range(tmp_path):
    with pytest.raises(InputError, match="add up to 1e\\+20"):
        played(job(tmp_path, BY_REPLY, reward_weights=[1e10]), "1e10")
    with pytest.raises(InputError, match="--reward_weights must be numbers"):
        job(tmp_path, BY_REPLY, reward_weights=[float("nan")])


def test_only_the_first_functions_values_other_than_0_and_1_are_graded(tmp_path):
    rollouts = played(job(tmp_path, BY_REPLY), "0", "1", "0.9", "-1", "2")
    assert [rollout.metrics.get("graded") for rollout in rollouts] == [None, None, 1, 1, 1]
    assert [rollout.metrics["success"] for rollout in rollouts] == [0, 1, 0, 0, 1]
    [rollout] = played(job(tmp_path, BY_REPLY, "exact,{file}:pay"), "0.9")
    assert "graded" not in rollout.metrics and rollout.reward == 0.9


def test_ready_made_rewards_mix_with_functions_and_a_files_own_names_win(tmp_path):
    assert rewards_of(job(tmp_path, BY_REPLY, "{file}:pay,exact,pay"), "1", "3") == [3, 6]
    assert rewards_of(job(tmp_path, BY_REPLY + "exact = pay", "{file}:pay,exact"), "3") == [6]
