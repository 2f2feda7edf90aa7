"""Constraints on replies: which tokens may come next, given the reply so far.

Sampling renormalises over the allowed tokens. Where only one is allowed, that token is forced, and
the tree asks the model nothing. `replies.py` has the constraint to a closed set of replies, and
`grammar.py` that to a JSON Schema or a Lark grammar. `scoring.py` scores replies by the same
distribution that they were sampled from.
"""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

TokenIds = NDArray[np.int64]  # in ascending order


class ConstraintState(Protocol):
    """Where one reply stands. It never changes, so replies that begin alike may share it."""

    @property
    def allowed(self) -> TokenIds:
        """The tokens that may come next. With none, the reply ends here."""

    def after(self, token: int) -> "ConstraintState":
        """Return the state after one of the allowed tokens."""


class Constraint(Protocol):
    """A set of replies. Rows that have the same prompt and the same object share their work."""

    def start(self) -> ConstraintState:
        """Return the state of an empty reply."""
