"""Gymnasium's own Taxi and FrozenLake as text, and the wrapper that does that for any such env."""

import re
from collections.abc import Callable, Sequence
from typing import Any, SupportsFloat

import gymnasium

_COLOURED = re.compile(r"\x1b\[[\d;]+m(.)\x1b\[0m")
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]+m")
_LAST_ACTION = re.compile(r"^ +\(\w+\)$", re.MULTILINE)
_LONGEST_TEXT = 10_000
_TAXI_STANDS = "RGYB"

Describe = Callable[[gymnasium.Env[Any, Any], Any], str]


def picture(env: gymnasium.Env[Any, Any], observation: object) -> str:
    """Return what an env with `render_mode="ansi"` draws, with a coloured cell in brackets."""
    marked = _COLOURED.sub(r"[\1]", _drawing(env))
    return _COLOUR_CODE.sub("", marked)


class AsText(gymnasium.Wrapper[str, str, Any, Any]):
    """It names the actions of an env that numbers them, and describes its observations."""

    env: gymnasium.Env[Any, Any]

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        actions: Sequence[str],
        describe: Describe = picture,
        is_win: Callable[[float], bool] | None = None,
    ) -> None:
        """Wrap `env`, whose actions have these names in the order of their numbers.

        `describe` turns the env and an observation into text, which must hold the whole state.
        `is_win` tells by the reward of an episode's last step whether the episode was won.
        """
        super().__init__(env)
        space = env.action_space
        if not isinstance(space, gymnasium.spaces.Discrete) or space.n != len(set(actions)):
            raise ValueError(f"Give one name for each action of {space}, not {list(actions)}.")
        self._actions = list(actions)
        self._first_action = int(space.start)
        self._describe = describe
        self._is_win = is_win
        characters = "".join(chr(code) for code in range(10, 127))
        self.observation_space = gymnasium.spaces.Text(_LONGEST_TEXT, charset=characters)
        self.action_space = gymnasium.spaces.Text(_LONGEST_TEXT, charset=characters)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        """Begin an episode."""
        observation, info = self.env.reset(seed=seed, options=options)
        return self._describe(self.env, observation), self._with_legal_replies(info)

    def step(self, action: str) -> tuple[str, SupportsFloat, bool, bool, dict[str, Any]]:
        """Take the action of this name."""
        number = self._first_action + self._actions.index(action)
        observation, reward, terminated, truncated, info = self.env.step(number)
        info = self._with_legal_replies(info)
        if self._is_win:
            info["is_success"] = terminated and self._is_win(float(reward))
        return self._describe(self.env, observation), reward, terminated, truncated, info

    def _with_legal_replies(self, info: dict[str, Any]) -> dict[str, Any]:
        """Add the names of the actions that the env's mask allows, or of all if it has none."""
        mask = info.get("action_mask", [True] * len(self._actions))
        legal = [name for name, allowed in zip(self._actions, mask, strict=True) if allowed]
        return {**info, "legal_replies": legal}


def frozen_lake(**arguments: Any) -> AsText:
    """Return FrozenLake-v1, in which the player's cell is drawn in brackets."""
    env = gymnasium.make("FrozenLake-v1", render_mode="ansi", **arguments)
    return AsText(env, ["left", "down", "right", "up"], is_win=lambda reward: reward > 0)


def taxi(**arguments: Any) -> AsText:
    """Return Taxi-v4, which is won by dropping the passenger off, however long that takes."""
    env = gymnasium.make("Taxi-v4", render_mode="ansi", **arguments)
    actions = ["south", "north", "east", "west", "pickup", "dropoff"]
    return AsText(env, actions, _describe_taxi, is_win=lambda reward: reward > 0)


def _describe_taxi(env: Any, observation: int) -> str:
    """Return the map and the state. Taxi's own picture shows the state only by its colours."""
    row, column, passenger, destination = env.unwrapped.decode(observation)
    is_waiting = passenger < len(_TAXI_STANDS)
    place = f"at {_TAXI_STANDS[passenger]}" if is_waiting else "in the taxi"
    return (
        f"{_COLOUR_CODE.sub('', _drawing(env)).replace('_', ' ')}\n"
        f"The taxi is in row {row}, column {column}, counted from 0. "
        f"The passenger is {place}, and wants to go to {_TAXI_STANDS[destination]}."
    )


def _drawing(env: gymnasium.Env[Any, Any]) -> str:
    """Return what the env draws, without the last action, which is no part of the state."""
    drawn = env.render()
    if not isinstance(drawn, str):
        raise ValueError('Make the env with render_mode="ansi", or give AsText a `describe`.')
    return _LAST_ACTION.sub("", drawn).strip("\n")
