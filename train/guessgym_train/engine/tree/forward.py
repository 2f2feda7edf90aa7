"""A model's forward pass over the new nodes of a tree. Outside such a pass it is left as it is."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from guessgym_train.engine.base import patched
from guessgym_train.engine.safety import without_adapter
from guessgym_train.engine.tree.attention import tree_attention
from guessgym_train.engine.tree.head import Head
from guessgym_train.engine.tree.layers import FusedLayer, TreePass

_IMPLEMENTATION = "prefix_tree"
AttentionInterface.register(_IMPLEMENTATION, tree_attention)


def decoder_layers(model: Any) -> list[Any]:
    depth = model.config.get_text_config().num_hidden_layers
    lists = [m for m in model.modules() if isinstance(m, nn.ModuleList) and len(m) == depth]
    return list(lists[-1]) if lists else []  # a vision tower comes first


class TreeModel:
    """It holds until the weights, or the adapters in use, change."""

    def __init__(self, model: Any) -> None:
        base = without_adapter(model)
        self._decoder, self.device = base.get_decoder(), base.device
        self.head = Head(base.get_output_embeddings(), base.config.get_text_config())
        self.layers = decoder_layers(self._decoder)
        self.fused = {layer: fused for layer in self.layers if (fused := FusedLayer.of(layer))}

    def hidden(
        self, tokens: Sequence[int], context: TreePass, below: tuple[int, Tensor] | None = None
    ) -> Tensor:
        """The last hidden state of each node. `below` is a number of layers, and their output."""
        depth, known = below or (0, None)
        stand_ins = {layer: lambda *_, **__: known for layer in self.layers[:depth]}
        return self._run(tokens, context, stand_ins)

    def lower_output(self, tokens: Sequence[int], context: TreePass, depth: int) -> Tensor:
        """That of the lowest `depth` layers."""
        seen: list[Tensor] = []
        skip = lambda hidden, *_, **__: seen.append(hidden) or hidden  # type: ignore[func-returns-value]  # noqa: E731
        self._run(tokens, context, dict.fromkeys(self.layers[depth:], skip))
        return seen[0][0]

    def _run(self, tokens: Sequence[int], context: TreePass, stand_ins: dict[Any, Any]) -> Tensor:
        depths = [len(path) - 1 for path in context.plan.paths]
        with self._attending(), ExitStack() as stack:
            for layer in self.layers:
                if layer in stand_ins or layer in self.fused:
                    forward = stand_ins.get(layer) or partial(self.fused[layer].forward, context)
                    stack.enter_context(patched(layer, forward=forward))
                elif checkpoint := vars(layer).get("_gradient_checkpointing_func"):
                    again = partial(self._checkpointed, checkpoint)
                    stack.enter_context(patched(layer, _gradient_checkpointing_func=again))
            output = self._decoder(
                input_ids=torch.tensor([tokens[-len(depths) :]], device=self.device),
                position_ids=torch.tensor([depths], device=self.device),
                # Any 4D mask stops transformers from building a quadratic one of its own.
                attention_mask=torch.ones(1, 1, 1, 1, dtype=torch.bool, device=self.device),
                use_cache=False,
                attention_plan=context.plan,
            )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    @contextmanager
    def _attending(self) -> Iterator[None]:
        with patched(self._decoder.config, _attn_implementation_internal=_IMPLEMENTATION):
            yield

    def _checkpointed(self, checkpoint: Callable[..., Any], layer: Any, *args: Any) -> Any:
        """The backward pass runs the layer again, long after this pass has ended."""
        return checkpoint(self._attending()(layer), *args)
