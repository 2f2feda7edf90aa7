"""Find a number in four turns from "higher" and "lower". The best play finds 15 of the 16."""

import math
import random
from typing import Any

import gymnasium


class GuessNumber(gymnasium.Env[str, str]):
    """Half of the reward is for finding the number, and half for narrowing it down."""

    metadata = {"history": "all"}

    def __init__(self, largest: int = 16, turns: int = 4) -> None:
        self.largest, self.turns = largest, turns
        self.observation_space = self.action_space = gymnasium.spaces.Text(
            200, charset="".join(map(chr, range(32, 127)))
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        self.secret = int(self.np_random.integers(1, self.largest + 1))
        self.possible, self.turn = range(1, self.largest + 1), 0
        rules = f"I say higher or lower, and you have {self.turns} guesses. Reply with a number."
        return f"Find my number from 1 to {self.largest}. {rules}", self._offer()

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        self.turn += 1
        before = self.possible
        if action.strip() not in map(str, before):  # no number, or one that is ruled out
            return "That cannot be it.", 0.0, True, False, {"is_success": False}
        guess = int(action)
        if guess < self.secret:
            said, self.possible = "higher", range(guess + 1, before.stop)
        elif guess > self.secret:
            said, self.possible = "lower", range(before.start, guess)
        else:
            said, self.possible = "right", range(guess, guess + 1)
        found = guess == self.secret
        reward = (math.log(len(before) / len(self.possible), self.largest) + found) / 2
        info = {"is_success": found, **self._offer()}
        return said, reward, found or self.turn == self.turns, False, info

    def _offer(self) -> dict[str, Any]:
        return {"legal_replies": [str(number) for number in range(1, self.largest + 1)]}

    def blind_reply(self, rng: random.Random) -> str:
        return str(rng.randint(1, self.largest))
