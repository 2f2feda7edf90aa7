"""Computing the layers below the adapter once for each prefix, however often it is seen.

Their output cannot change during training. So they run on one long-lived tree, and in every other
pass they are replaced by a look-up.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from guessgym_train.engine.tree.buffers import NodeBuffers
from guessgym_train.engine.tree.forward import LowerLayers, TreeModel
from guessgym_train.engine.tree.tree_pass import TreePass
from guessgym_train.engine.tree.trie import NO_NODE, PrefixTree

# These are shares of the capacity. A full cache keeps its oldest prefixes, since those are of
# evaluation, and come again.
_FULL = 0.9
_KEPT = 0.7


class FrozenLayerCache:
    """The output of the lowest `depth` layers for each prefix. `depth` is 0 if none is frozen."""

    def __init__(self, model: PreTrainedModel, megabytes: float) -> None:
        self._model = TreeModel(model)
        self.depth = _frozen_depth(model, self._model.layers)
        numbers = _numbers_per_node(model.config.get_text_config(), self.depth)
        self._buffers = NodeBuffers(int(megabytes * 2**20 / (numbers * model.dtype.itemsize)))
        self._tree = PrefixTree()
        self._outputs = torch.empty(0)

    def below(self, tree_pass: TreePass) -> LowerLayers:
        """Return the frozen layers' output for the nodes of a pass, computing what is new."""
        self._make_room(tree_pass)
        nodes = self._add(tree_pass)
        if self._tree.pending:
            own_pass = TreePass(self._tree, self._buffers, self._model.device)
            with torch.inference_mode():
                output = self._model.lower_output(own_pass, self.depth)
                self._outputs = self._buffers.extend("output", [output], len(self._tree))
        rows = torch.from_numpy(nodes).to(self._model.device)
        return LowerLayers(self.depth, self._outputs.index_select(0, rows))

    def _make_room(self, tree_pass: TreePass) -> None:
        """Evict only before new work, as a later pass or the update would compute it all again."""
        plan = tree_pass.plan
        is_new_work = plan.total == len(plan.paths) and tree_pass.recall is None
        if is_new_work and len(self._tree) + plan.total > _FULL * self._buffers.capacity:
            self._tree.keep_oldest(int(_KEPT * self._buffers.capacity))

    def _add(self, tree_pass: TreePass) -> NDArray[np.int64]:
        """Add the pass's prefixes to the cache's own tree, and return their nodes there."""
        plan = tree_pass.plan
        tokens = np.asarray(tree_pass.tokens)
        own_nodes = np.full(plan.total, NO_NODE)
        for path in reversed(plan.paths):  # A leaf's path covers its ancestors.
            if own_nodes[path[-1]] == NO_NODE:
                own_nodes[path] = self._tree.add(tokens[path].tolist())
        return own_nodes[-len(plan.paths) :]


def _frozen_depth(model: PreTrainedModel, layers: Sequence[nn.Module]) -> int:
    """Count the lowest layers whose output no trained weight can change."""
    if getattr(model.config.get_text_config(), "num_kv_shared_layers", 0):
        return 0  # Upper layers read the keys of lower ones, so those must run.
    trained = {weight for weight in model.parameters() if weight.requires_grad}
    in_layers = {weight for layer in layers for weight in layer.parameters()}
    if not trained <= in_layers:
        return 0
    for depth, layer in enumerate(layers):
        if not trained.isdisjoint(layer.parameters()):
            return depth
    return 0


def _numbers_per_node(config: PreTrainedConfig, depth: int) -> int:
    """Count what the cache holds of one node: each frozen layer's state, and their output."""
    settings = vars(config)
    head_width = settings.get("head_dim") or config.hidden_size // config.num_attention_heads
    key_heads = settings.get("num_key_value_heads") or config.num_attention_heads
    convolutions = (settings.get("layer_types") or [])[:depth].count("conv")
    keys_and_values = 2 * key_heads * head_width * (depth - convolutions)
    return keys_and_values + (convolutions + 1) * config.hidden_size
