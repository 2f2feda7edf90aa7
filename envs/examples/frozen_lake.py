"""Walk to the goal across a lake with holes. Each episode has a new 4 × 4 map, and ten moves."""

from typing import Any

import gymnasium

MOVES = {"left": (0, -1), "down": (1, 0), "right": (0, 1), "up": (-1, 0)}
CELLS = [(row, column) for row in range(4) for column in range(4)]


class FrozenLake(gymnasium.Env[str, str]):
    """The player is told what lies on each side or, with `show_map`, sees only the map."""

    def __init__(self, show_map: bool = False, holes: float = 0.1, moves: int = 10) -> None:
        self.show_map, self.hole_share, self.moves = show_map, holes, moves
        self.observation_space = self.action_space = gymnasium.spaces.Text(
            200, charset="".join(map(chr, range(10, 127)))
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        self.turn = 0
        while True:
            self.player, self.goal, *rest = (CELLS[n] for n in self.np_random.permutation(16))
            self.holes = {cell for cell in rest if self.np_random.random() < self.hole_share}
            if self._can_be_crossed():
                return self._view(), {"legal_replies": list(MOVES)}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        self.turn += 1
        if action in MOVES and (cell := _beside(self.player, action)) in CELLS:
            self.player = cell
        won, fell = self.player == self.goal, self.player in self.holes
        info = {"is_success": won, "legal_replies": list(MOVES)}
        said = "You are there." if won else "You fell in." if fell else self._view()
        return said, float(won), won or fell, self.turn >= self.moves, info

    def _view(self) -> str:
        places = "Goal {},{}. You {},{}.".format(*self.goal, *self.player)
        if self.show_map:
            marks = dict.fromkeys(self.holes, "H") | {self.goal: "G", self.player: "P"}
            rows = (" ".join(marks.get((r, c), ".") for c in range(4)) for r in range(4))
            return "\n".join([*rows, places])
        sides = ((move, _beside(self.player, move)) for move in MOVES)
        return f"{places} {', '.join(f'{move} {self._kind(cell)}' for move, cell in sides)}"

    def _kind(self, cell: tuple[int, int]) -> str:
        return "hole" if cell in self.holes else "ice" if cell in CELLS else "wall"

    def _can_be_crossed(self) -> bool:
        reached, ice = {self.player}, set(CELLS) - self.holes
        for _ in range(self.moves):
            if self.goal in (
                reached := {_beside(c, move) for c in reached for move in MOVES} & ice
            ):
                return True
        return False


def _beside(cell: tuple[int, int], move: str) -> tuple[int, int]:
    return cell[0] + MOVES[move][0], cell[1] + MOVES[move][1]
