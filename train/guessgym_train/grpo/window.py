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
        """`scores` is 2 × tokens, and `sizes` has each micro-batch's number of tokens."""
        copy = scores.detach().requires_grad_()
        earlier_parts = copy.split(list(sizes), dim=1)[:-1]
        last_part = scores.split(list(sizes), dim=1)[-1]
        self._parts = deque([*earlier_parts, last_part])

        def add_earlier_gradients(gradient: Tensor) -> Tensor:
            return gradient if copy.grad is None else gradient + copy.grad

        scores.register_hook(add_earlier_gradients)

    def __bool__(self) -> bool:
        """Tell whether any micro-batch has yet to take its part."""
        return bool(self._parts)

    def take(self) -> Tensor:
        """Return the scores of the next micro-batch."""
        return self._parts.popleft()
