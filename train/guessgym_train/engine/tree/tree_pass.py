"""One pass of a model over the new nodes of a prefix tree, and what its layers share."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from guessgym_train.engine.tree.activations import ActivationCache, Recall
from guessgym_train.engine.tree.buffers import NodeBuffers
from guessgym_train.engine.tree.plan import AttentionPlan
from guessgym_train.engine.tree.trie import NO_NODE, PrefixTree


class Rotation(NamedTuple):
    """The rotary position embedding, with a row for each node of a pass."""

    cosine: Tensor
    sine: Tensor


class TreePass:
    """A pass over the tree's pending nodes, which are the last of its nodes.

    `kv_cache` holds what earlier passes computed. Without one, the pass covers the whole tree.
    A pass for sampling may write its activations to `recording`, and the pass for the update may
    then read them through `recall`.
    """

    def __init__(
        self,
        tree: PrefixTree,
        kv_cache: NodeBuffers | None,
        device: torch.device,
        recording: ActivationCache | None = None,
        recall: Recall | None = None,
    ) -> None:
        self.tokens = tree.tokens
        self.plan = AttentionPlan(tree, kv_cache, device)
        self.recording = recording
        self.recall = recall
        self._kv_cache = kv_cache
        self._device = device
        self._rotations: dict[Tensor, Rotation] = {}
        self._windows: dict[int, Tensor] = {}

    def rotation(self, cosine: Tensor, sine: Tensor) -> Rotation:
        """Return transformers' position embeddings in the form that the kernels take."""
        # Gemma's sliding and full layers rotate differently, so there may be more than one.
        if cosine not in self._rotations:
            self._rotations[cosine] = Rotation(cosine[0].contiguous(), sine[0].contiguous())
        return self._rotations[cosine]

    def with_earlier_nodes(self, key: object, rows: Tensor) -> Tensor:
        """Return a row for every node of the tree, given those of this pass, and cache them."""
        if self._kv_cache is None:
            return rows
        return self._kv_cache.extend(key, [rows], self.plan.total)

    def windows(self, size: int) -> Tensor:
        """Return the last `size` nodes of each path, padded on the left with `NO_NODE`."""
        if size not in self._windows:
            windows = np.full((len(self.plan.paths), size), NO_NODE, dtype=np.int64)
            for window, path in zip(windows, self.plan.paths, strict=True):
                nodes = path[-size:]
                window[-len(nodes) :] = nodes
            self._windows[size] = torch.from_numpy(windows).to(self._device)
        return self._windows[size]
