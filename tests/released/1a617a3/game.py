"""Two players take sticks in turn, and the env lists the legal moves."""

import gymnasium


class Game(gymnasium.Env):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sticks = int(self.np_random.integers(5, 10))
        return f"{self.sticks} left", {"legal_replies": self.moves()}

    def step(self, action):
        self.sticks -= int(action)
        if not self.sticks:
            return "won", 1.0, True, False, {}
        self.sticks -= int(self.np_random.choice(self.moves()))
        if not self.sticks:
            return "lost", -1.0, True, False, {}
        return f"{self.sticks} left", 0.0, False, False, {"legal_replies": self.moves()}

    def moves(self):
        return [str(count) for count in (1, 2, 3) if count <= self.sticks]
