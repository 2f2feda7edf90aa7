"""Walk to the goal across a lake with holes. Each episode has a new 4 × 4 map, and ten moves."""

import gymnasium

Cell = tuple[int, int]  # a row and a column
Info = dict[str, object]

SIZE = 4
CELLS = [(row, column) for row in range(SIZE) for column in range(SIZE)]
MOVES = {"left": (0, -1), "down": (1, 0), "right": (0, 1), "up": (-1, 0)}
CHARACTERS = "".join(map(chr, range(10, 127)))  # ASCII, from the line break on


class FrozenLake(gymnasium.Env[str, str]):
    """The player is told what lies on each side or, with `show_map`, sees only the map."""

    player: Cell
    goal: Cell
    holes: set[Cell]

    def __init__(self, show_map: bool = False, holes: float = 0.1, moves: int = 10) -> None:
        self.show_map = show_map
        self.hole_share = holes
        self.moves = moves
        self.observation_space = gymnasium.spaces.Text(200, charset=CHARACTERS)
        self.action_space = self.observation_space

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[str, Info]:
        """Draw maps until one can be crossed in time."""
        super().reset(seed=seed)
        self.turn = 0
        self._draw_map()
        while not self._can_be_crossed():
            self._draw_map()
        return self._view(), {"legal_replies": list(MOVES)}

    def step(self, action: str) -> tuple[str, float, bool, bool, Info]:
        """Move one cell, unless a wall is in the way. Only the goal earns a reward."""
        self.turn += 1
        if action in MOVES and _beside(self.player, action) in CELLS:
            self.player = _beside(self.player, action)
        won = self.player == self.goal
        out_of_moves = self.turn >= self.moves
        info: Info = {"is_success": won, "legal_replies": list(MOVES)}
        if won:
            return "You are there.", 1.0, True, out_of_moves, info
        if self.player in self.holes:
            return "You fell in.", 0.0, True, out_of_moves, info
        return self._view(), 0.0, False, out_of_moves, info

    def _draw_map(self) -> None:
        shuffled = [CELLS[index] for index in self.np_random.permutation(len(CELLS))]
        self.player = shuffled[0]
        self.goal = shuffled[1]
        self.holes = {cell for cell in shuffled[2:] if self.np_random.random() < self.hole_share}

    def _can_be_crossed(self) -> bool:
        ice = set(CELLS) - self.holes
        reached = {self.player}
        for _ in range(self.moves):
            reached = {_beside(cell, move) for cell in reached for move in MOVES} & ice
            if self.goal in reached:
                return True
        return False

    def _view(self) -> str:
        """Return the observation."""
        places = "Goal {},{}. You {},{}.".format(*self.goal, *self.player)
        if self.show_map:
            return f"{self._map()}\n{places}"
        sides = [f"{move} {self._terrain(_beside(self.player, move))}" for move in MOVES]
        return f"{places} {', '.join(sides)}"

    def _map(self) -> str:
        marks = dict.fromkeys(self.holes, "H") | {self.goal: "G", self.player: "P"}
        lines = []
        for row in range(SIZE):
            lines.append(" ".join(marks.get((row, column), ".") for column in range(SIZE)))
        return "\n".join(lines)

    def _terrain(self, cell: Cell) -> str:
        if cell not in CELLS:
            return "wall"
        return "hole" if cell in self.holes else "ice"


def _beside(cell: Cell, move: str) -> Cell:
    """Return the cell that `move` leads to, which may be off the map."""
    row, column = cell
    down, right = MOVES[move]
    return row + down, column + right
