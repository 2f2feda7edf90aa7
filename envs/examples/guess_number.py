"""Find a number in four turns from "higher" and "lower". The best play finds 15 of the 16."""

import math
import random

import gymnasium

Info = dict[str, object]

CHARACTERS = "".join(map(chr, range(32, 127)))  # printable ASCII


class GuessNumber(gymnasium.Env[str, str]):
    """Half of the reward is for finding the number, and half for narrowing it down."""

    metadata = {"history": "all"}

    def __init__(self, largest: int = 16, turns: int = 4) -> None:
        self.largest = largest
        self.turns = turns
        self.observation_space = gymnasium.spaces.Text(200, charset=CHARACTERS)
        self.action_space = self.observation_space

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[str, Info]:
        """Choose a number, and tell the rules."""
        super().reset(seed=seed)
        self.secret = int(self.np_random.integers(1, self.largest + 1))
        self.possible = range(1, self.largest + 1)
        self.turn = 0
        rules = (
            f"Find my number from 1 to {self.largest}. I say higher or lower, and you have "
            f"{self.turns} guesses. Reply with a number."
        )
        return rules, {"legal_replies": self._numbers()}

    def step(self, action: str) -> tuple[str, float, bool, bool, Info]:
        """Answer a guess. One that is no number, or is already ruled out, ends the game."""
        self.turn += 1
        before = self.possible
        if action.strip() not in map(str, before):
            return "That cannot be it.", 0.0, True, False, {"is_success": False}

        guess = int(action)
        if guess < self.secret:
            hint = "higher"
            self.possible = range(guess + 1, before.stop)
        elif guess > self.secret:
            hint = "lower"
            self.possible = range(before.start, guess)
        else:
            hint = "right"
            self.possible = range(guess, guess + 1)

        # Over a game that leaves one number, these logarithms add up to 1.
        reward = math.log(len(before) / len(self.possible), self.largest) / 2
        found = guess == self.secret
        if found:
            reward += 0.5
        terminated = found or self.turn == self.turns
        info: Info = {"is_success": found, "legal_replies": self._numbers()}
        return hint, reward, terminated, False, info

    def blind_reply(self, rng: random.Random) -> str:
        """Return a well-formed reply that is chosen without knowing the number."""
        return str(rng.randint(1, self.largest))

    def _numbers(self) -> list[str]:
        return [str(number) for number in range(1, self.largest + 1)]
