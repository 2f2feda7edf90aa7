"""Tic-tac-toe as X, who moves first, against a player who moves at random."""

from typing import Any

import gymnasium

LINES = ["123", "456", "789", "147", "258", "369", "159", "357"]


class TicTacToe(gymnasium.Env[str, str]):
    """A free cell shows its number, which is the move. A win earns 1, and a loss -1."""

    def __init__(self) -> None:
        self.observation_space = self.action_space = gymnasium.spaces.Text(
            200, charset="".join(map(chr, range(10, 127)))
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        self.marks: dict[str, str] = {}
        return self._board(), {"legal_replies": self._free()}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if action not in self._free():
            return "That cell is not free.", -1.0, True, False, {"is_success": False}
        self.marks[action] = "X"
        if not self._has_won("X") and (free := self._free()):
            self.marks[free[self.np_random.integers(len(free))]] = "O"
        reward = self._has_won("X") - self._has_won("O")
        info = {"is_success": reward > 0, "legal_replies": self._free()}
        return self._board(), float(reward), bool(reward) or not self._free(), False, info

    def _free(self) -> list[str]:
        return [cell for cell in "123456789" if cell not in self.marks]

    def _has_won(self, player: str) -> bool:
        own = {cell for cell, mark in self.marks.items() if mark == player}
        return any(own.issuperset(line) for line in LINES)

    def _board(self) -> str:
        return "\n".join(" ".join(self.marks.get(cell, cell) for cell in row) for row in LINES[:3])
