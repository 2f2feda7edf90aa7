"""The queries of a pass as the C kernels take them. c/tree.h explains their table."""

import torch
from torch import Tensor

from guessgym_train.engine.tree.kernels.library import loaded

_FEW_READERS = 16  # queries that see a key, on average; with more, blocks are the faster


class Ranks:
    """The queries in depth-first order, and the range of them that sees each node."""

    def __init__(self, parents: Tensor, queries: int) -> None:
        """The queries are the last of the nodes that `parents` lists."""
        self.table = torch.empty(5, len(parents), dtype=torch.int32)
        self.table[0] = parents
        loaded().run("rank", self.table, queries)
        _, depths, first_ranks, end_ranks, _ = self.table.numpy()
        readers = end_ranks - first_ranks
        keys = int((readers > 0).sum())
        self.share_few_keys = readers.sum() < _FEW_READERS * keys
        self._scratch_bytes = loaded().attention_scratch_bytes(keys, int(depths.max()) + 1)
        self._scratch = torch.empty(0)

    def scratch(self) -> Tensor:
        """Return a row of working memory for each thread. All layers of the pass share it."""
        threads = torch.get_num_threads()
        if len(self._scratch) < threads:
            self._scratch = torch.empty(threads, self._scratch_bytes, dtype=torch.uint8)
        return self._scratch
