"""Tasks as Gymnasium's vector environments."""

import gymnasium
import pytest

import guessgym  # noqa: F401


def test_sync_and_async_give_the_same_czech_text():
    seen = []
    for mode in ("sync", "async"):
        envs = gymnasium.make_vec("CzechBeer-v0", num_envs=2, vectorization_mode=mode)
        seen.append([envs.reset(seed=seed)[0] for seed in (0, 5)])
        envs.close()
    assert seen[0] == seen[1]
    assert "Krušovice" in seen[1][0][0] and seen[1][0] != seen[1][1]


@pytest.mark.parametrize("mode", [None, "async"])
def test_every_action_counts(mode):
    explicit = {"vectorization_mode": mode, "vector_kwargs": {"autoreset_mode": "SameStep"}}
    envs = gymnasium.make_vec("CzechBeer-v0", num_envs=2, **(explicit if mode else {}))
    envs.reset(seed=0)
    for _ in range(4):
        _, rewards, terminated, _, info = envs.step(("", "<guess>no brand</guess>"))
        assert list(rewards) == pytest.approx([-0.1, -0.05]) and terminated.all()
        assert list(info["final_info"]["metrics"]["format_reward"]) == [0, 1]
    envs.close()
