"""One pass of the model for all the micro-batches of an optimizer step."""

from collections import deque
from collections.abc import Sequence

from torch import Tensor


class Window:
    """Hands each micro-batch its part of scores that were computed together.

    The earlier micro-batches get a detached copy, on which their gradients gather. The last one's
    backward pass takes those along through the model. So every micro-batch has the very loss that
    TRL gives it, and a group shares its prefixes wherever shuffling has put its rows.
    """

    def __init__(self, scores: Tensor, sizes: Sequence[int]) -> None:
        copy = scores.detach().requires_grad_()
        self._parts = deque([*copy.split(list(sizes), 1)[:-1], scores.split(list(sizes), 1)[-1]])
        scores.register_hook(lambda own: own if copy.grad is None else own + copy.grad)

    def __bool__(self) -> bool:
        return bool(self._parts)

    def take(self) -> Tensor:
        return self._parts.popleft()
