"""Pays a random model unevenly, over two turns."""

import gymnasium


class Game(gymnasium.Env):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.turn = 0
        return "ab"[self.np_random.integers(2)], {}

    def step(self, action):
        self.turn += 1
        return "c", float(sum(action.encode()) % 5), self.turn == 2, False, {}
