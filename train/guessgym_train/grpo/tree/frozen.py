"""Computing the layers below the adapter once for each prefix, however often it is seen.

Their output cannot change during training. So they run on one long-lived tree, and in every other
pass they are replaced by a look-up.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from guessgym_train.grpo.tree.plan import AttentionPlan
from guessgym_train.grpo.tree.store import NodeStore
from guessgym_train.grpo.tree.support import decoder_layers
from guessgym_train.grpo.tree.trie import PrefixTree

# Of a full cache. Its oldest prefixes are those of evaluation, which come again.
_KEPT = 0.7


class _LastFrozenLayerDone(Exception):
    pass


def cache_frozen_layers(model: Any, megabytes: float) -> None:
    """Install the cache on a PEFT model whose adapter leaves the lowest layers alone."""
    layers = decoder_layers(model)
    trained = [any(p.requires_grad for p in layer.parameters()) for layer in layers]
    in_layers = {p for layer in layers for p in layer.parameters()}
    if getattr(model.config.get_text_config(), "num_kv_shared_layers", 0):
        return  # upper layers read the keys of lower ones
    if any(trained) and all(p in in_layers for p in model.parameters() if p.requires_grad):
        frozen = layers[: trained.index(True)]
        if frozen and megabytes > 0:
            _FrozenLayers(model.get_base_model().base_model, frozen, megabytes)


class _FrozenLayers:
    def __init__(self, backbone: Any, layers: list[torch.nn.Module], megabytes: float) -> None:
        config = backbone.config.get_text_config()
        heads = config.num_attention_heads
        width = getattr(config, "head_dim", None) or config.hidden_size // heads
        key_heads = getattr(config, "num_key_value_heads", None) or heads
        numbers = 2 * len(layers) * key_heads * width + config.hidden_size
        self._capacity = int(megabytes * 2**20 / (numbers * backbone.dtype.itemsize))
        self._backbone, self._depth = backbone, len(layers)
        self._store = NodeStore(self._capacity)
        self._tree = PrefixTree(self._store)
        self._outputs = torch.empty(0)
        for depth, layer in enumerate(layers):
            layer.forward = partial(self._forward, depth, layer.forward)

    def _forward(
        self, depth: int, compute: Callable[..., Tensor], hidden: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        plan = kwargs.get("attention_plan")
        if plan is not None and plan.store is not self._store:
            return self._look_up(plan) if depth == 0 else hidden
        output = compute(hidden, *args, **kwargs)
        if plan is not None and depth == self._depth - 1:
            self._outputs = self._store.extend(self, [output[0]], plan.total)
            raise _LastFrozenLayerDone
        return output

    def _look_up(self, plan: AttentionPlan) -> Tensor:
        # Only before new work: a later pass, or the update, would compute all of it again.
        begins = plan.total == len(plan.paths) and plan.recall is None
        if begins and len(self._tree) + plan.total > 0.9 * self._capacity:
            self._tree.keep_oldest(int(_KEPT * self._capacity))
        known, tokens = len(self._tree), np.asarray(plan.tokens)
        own_node = np.full(plan.total, -1)
        for path in reversed(plan.paths):  # a leaf's path covers its ancestors
            if own_node[path[-1]] < 0:
                own_node[path] = self._tree.add(tokens[path].tolist())
        device = self._backbone.device
        if len(self._tree) > known:
            inputs = self._tree.inputs([], device)
            del inputs["logits_to_keep"]
            with torch.inference_mode(), suppress(_LastFrozenLayerDone):
                self._backbone(**inputs)
        wanted = torch.from_numpy(own_node[-len(plan.paths) :]).to(device)
        return self._outputs.index_select(0, wanted)[None]
