"""Computing the layers below the adapter once for each prefix, however often it is seen.

Their output cannot change during training. So they run on one long-lived tree, and in every other
pass they are replaced by a look-up.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from guessgym_train.engine.tree.buffers import NodeBuffers
from guessgym_train.engine.tree.forward import TreeModel
from guessgym_train.engine.tree.layers import TreePass
from guessgym_train.engine.tree.plan import AttentionPlan
from guessgym_train.engine.tree.trie import PrefixTree

# Of a full cache. Its oldest prefixes are those of evaluation, which come again.
_KEPT = 0.7


class FrozenLayerCache:
    def __init__(self, model: Any, megabytes: float) -> None:
        """`depth` is 0 unless the adapter leaves the lowest layers, and all below them, alone."""
        self._model, config = TreeModel(model), model.config.get_text_config()
        trained = {weight for weight in model.parameters() if weight.requires_grad}
        in_layer = [trained.intersection(layer.parameters()) for layer in self._model.layers]
        # With shared keys, upper layers read those of lower ones.
        usable = trained == set().union(*in_layer) and not getattr(
            config, "num_kv_shared_layers", 0
        )
        self.depth = next((n for n, own in enumerate(in_layer) if own), 0) if usable else 0
        heads = config.num_attention_heads
        width = vars(config).get("head_dim") or config.hidden_size // heads
        key_heads = vars(config).get("num_key_value_heads") or heads
        numbers = 2 * self.depth * key_heads * width + config.hidden_size
        self._buffers = NodeBuffers(int(megabytes * 2**20 / (numbers * model.dtype.itemsize)))
        self._tree, self._outputs = PrefixTree(), torch.empty(0)

    def below(self, tokens: Sequence[int], context: TreePass) -> tuple[int, Tensor]:
        plan, tree, device = context.plan, self._tree, self._model.device
        # Only before new work: a later pass, or the update, would compute all of it again.
        begins = plan.total == len(plan.paths) and context.recall is None
        if begins and len(tree) + plan.total > 0.9 * self._buffers.capacity:
            tree.keep_oldest(int(_KEPT * self._buffers.capacity))
        ids, own_node = np.asarray(tokens), np.full(plan.total, -1)
        for path in reversed(plan.paths):  # a leaf's path covers its ancestors
            if own_node[path[-1]] < 0:
                own_node[path] = tree.add(ids[path].tolist())
        if tree.pending:
            own = TreePass(AttentionPlan(tree, self._buffers, device))
            with torch.inference_mode():
                output = self._model.lower_output(tree.tokens, own, self.depth)
                self._outputs = self._buffers.extend("output", [output], len(tree))
        wanted = torch.from_numpy(own_node[-len(plan.paths) :]).to(device)
        return self.depth, self._outputs.index_select(0, wanted)[None]
