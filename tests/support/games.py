"""Environments as a user would write them, named in tests as `tests/support/games.py:Name`."""

import os

import gymnasium

from guessgym import Example, Task


class Echo(gymnasium.Env):
    """Say a letter back, `turns` times."""

    def __init__(self, turns=2, letters="ab"):
        self.turns, self.letters = turns, letters

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.turn = self.right = 0
        self.letter = self.letters[self.np_random.integers(len(self.letters))]
        return self.letter, {}

    def step(self, action):
        if (fuse := os.environ.get("ECHO_FUSE")) and self._burn(int(fuse)):
            raise ZeroDivisionError("the game broke")
        reward = float(action == self.letter)
        self.turn, self.right = self.turn + 1, self.right + reward
        info = {"is_success": self.right == self.turns, "metrics": {"right": self.right}}
        return self.letter, reward, self.turn == self.turns, False, info

    def blind_reply(self, rng):
        return rng.choice(self.letters)

    def _burn(self, left):
        os.environ["ECHO_FUSE"] = str(left - 1)
        return left <= 0


class Noisy(Echo):
    """Pays a random model unevenly."""

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(sum(action.encode()) % 5), *rest


class Short(Task):
    """A reward, and no labels."""

    weights = {"brevity": 1.0}

    def load(self):
        examples = [Example(id=str(n), text=f"Say something about {n}.") for n in range(12)]
        return examples[4:], examples[:4]

    def judge(self, example, reply):
        return reply, {"brevity": 1 / (1 + len(reply))}


class PartlyLabelled(Task):
    """Every second row has an answer, and a long one."""

    weights = {"exact_match": 1.0}

    def load(self):
        rows = [Example(str(n), f"Row {n}.", "zq " * 30 * (n % 2)) for n in range(12)]
        return rows[4:], rows[:4]

    def judge(self, example, reply):
        return reply, {"exact_match": float(reply == self.gold_reply(example))}


class WordCount(Short):
    """Named as an installed task is."""


class Crossroads(gymnasium.Env):
    """Going costs 1. Then `go on` wins 4 half of the time, and `go` loses 2. `stay` ends it."""

    def __init__(self, second=("go on", "go")):
        self.second = list(second)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.gone = False
        chat = [{"role": "system", "content": "Play."}, {"role": "user", "content": "old"}]
        return "old", {"legal_replies": ["go", "stay"], "messages": chat}

    def step(self, action):
        assert action in (self.second if self.gone else ["go", "stay"])
        if action == "stay":
            return "", 0.0, True, False, {}
        if not self.gone:
            self.gone = True
            return "red", -1.0, False, False, {"legal_replies": self.second}
        reward = 4.0 * (self.np_random.random() < 0.5) if action == "go on" else -2.0
        return "", reward, True, False, {"is_success": action == "go on"}
