"""Tic-tac-toe as X, who moves first, against a player who moves at random."""

import gymnasium

Info = dict[str, object]

CELLS = "123456789"
ROWS = ["123", "456", "789"]
LINES = [*ROWS, "147", "258", "369", "159", "357"]
CHARACTERS = "".join(map(chr, range(10, 127)))  # ASCII, from the line break on


class TicTacToe(gymnasium.Env[str, str]):
    """A free cell shows its number, which is the move. A win earns 1, and a loss -1."""

    def __init__(self) -> None:
        self.observation_space = gymnasium.spaces.Text(200, charset=CHARACTERS)
        self.action_space = self.observation_space

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[str, Info]:
        """Clear the board."""
        super().reset(seed=seed)
        self.marks: dict[str, str] = {}
        return self._board(), {"legal_replies": self._free_cells()}

    def step(self, action: str) -> tuple[str, float, bool, bool, Info]:
        """Play X in the cell that `action` names, and then O, unless the game is over."""
        if action not in self._free_cells():
            return "That cell is not free.", -1.0, True, False, {"is_success": False}
        self.marks[action] = "X"
        won = self._has_won("X")
        free = self._free_cells()
        if free and not won:
            cell = free[self.np_random.integers(len(free))]
            self.marks[cell] = "O"

        info: Info = {"is_success": won, "legal_replies": self._free_cells()}
        if won:
            return self._board(), 1.0, True, False, info
        if self._has_won("O"):
            return self._board(), -1.0, True, False, info
        is_draw = not self._free_cells()
        return self._board(), 0.0, is_draw, False, info

    def _free_cells(self) -> list[str]:
        return [cell for cell in CELLS if cell not in self.marks]

    def _has_won(self, player: str) -> bool:
        own = {cell for cell, mark in self.marks.items() if mark == player}
        return any(own.issuperset(line) for line in LINES)

    def _board(self) -> str:
        lines = []
        for row in ROWS:
            lines.append(" ".join(self.marks.get(cell, cell) for cell in row))
        return "\n".join(lines)
