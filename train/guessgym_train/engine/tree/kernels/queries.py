"""The queries of one pass, arranged as each kernel of attention needs them."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from guessgym_train.engine.tree.kernels.blocks import Blocks
from guessgym_train.engine.tree.kernels.ranks import Ranks
from guessgym_train.engine.tree.kernels.spans import Spans
from guessgym_train.engine.tree.trie import Path


class Queries:
    """They are the last of a tree's `total` nodes, and each attends to the nodes of its path.

    An arrangement is made when the first layer asks for it, and serves all the others.
    """

    def __init__(
        self, paths: list[Path], parents: Sequence[int], for_update: bool, device: torch.device
    ) -> None:
        self.paths = paths
        self.total = len(parents)
        self._parents = np.array(parents)  # a copy, since the tree goes on growing
        self._for_update = for_update
        self._device = device

    @cached_property
    def ranks(self) -> Ranks:
        """The arrangement for the C kernels."""
        return Ranks(torch.from_numpy(self._parents), len(self.paths))

    @cached_property
    def blocks(self) -> Blocks:
        """The arrangement for PyTorch's attention on copies of the keys."""
        return Blocks(self.paths, self._for_update, self._device)

    @cached_property
    def spans(self) -> Spans | None:
        """The arrangement for PyTorch's attention on the cache itself, where that is the faster."""
        if self._for_update or not Spans.pay_off(self.paths, self.total, self._device):
            return None
        return Spans(self.paths, self.total, self._device)
