"""A model's forward pass over the new nodes of a tree. Outside such a pass it is left as it is."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from guessgym_train.engine.base import patched
from guessgym_train.engine.safety import without_adapter
from guessgym_train.engine.tree.attention import tree_attention
from guessgym_train.engine.tree.families import design_of, lfm2
from guessgym_train.engine.tree.fused.layer import FusedLayer
from guessgym_train.engine.tree.head import Head
from guessgym_train.engine.tree.tree_pass import TreePass

_IMPLEMENTATION = "prefix_tree"
AttentionInterface.register(_IMPLEMENTATION, tree_attention)

LayerForward = Callable[..., Tensor]


def decoder_layers(model: PreTrainedModel) -> list[nn.Module]:
    """Return the layers of the model's text decoder, from the lowest up."""
    depth = model.config.get_text_config().num_hidden_layers
    # A decoder holds its layers itself, which saves walking thousands of modules in every step.
    for modules in (model.children(), model.modules()):
        stacks = [
            each for each in modules if isinstance(each, nn.ModuleList) and len(each) == depth
        ]
        if stacks:
            return list(stacks[-1])  # A vision tower of the same depth would come first.
    return []


class LowerLayers(NamedTuple):
    """The output of a model's lowest layers, where it is known without running them."""

    depth: int
    output: Tensor


class TreeModel:
    """A model that runs on a tree. It holds until the weights, or the adapters in use, change."""

    def __init__(self, model: PreTrainedModel) -> None:
        base = without_adapter(model)
        self._decoder = base.get_decoder()
        self.device = base.device
        self.head = Head(base.get_output_embeddings(), base.config.get_text_config())
        self.layers = decoder_layers(self._decoder)
        self.fused: dict[nn.Module, FusedLayer] = {}
        self._unfused_convolutions: list[nn.Module] = []
        for layer in self.layers:
            design = design_of(layer)
            fused = FusedLayer.of(layer, design) if design else None
            if fused:
                self.fused[layer] = fused
            else:
                self._unfused_convolutions += lfm2.convolution_blocks(layer)

    def hidden(self, tree_pass: TreePass, below: LowerLayers | None = None) -> Tensor:
        """Return the last hidden state of each node of the pass."""
        if below is None:
            return self._run(tree_pass, {})

        def give_known_output(*_: object, **__: object) -> Tensor:
            return below.output[None]

        return self._run(tree_pass, dict.fromkeys(self.layers[: below.depth], give_known_output))

    def lower_output(self, tree_pass: TreePass, depth: int) -> Tensor:
        """Return the output of the lowest `depth` layers, without running the others."""
        inputs: list[Tensor] = []

        def pass_through(hidden: Tensor, *_: object, **__: object) -> Tensor:
            inputs.append(hidden)
            return hidden

        self._run(tree_pass, dict.fromkeys(self.layers[depth:], pass_through))
        return inputs[0][0]

    def _run(self, tree_pass: TreePass, stand_ins: Mapping[nn.Module, LayerForward]) -> Tensor:
        """Run the decoder on a batch of one row, in which a node's position is its depth."""
        positions = [len(path) - 1 for path in tree_pass.plan.paths]
        tokens = tree_pass.tokens[-len(positions) :]
        with self._mixing_on_tree(), ExitStack() as patches:
            for layer in self.layers:
                patches.enter_context(patched(layer, **self._replacements(layer, stand_ins)))
            output = self._decoder(
                input_ids=torch.tensor([tokens], device=self.device),
                position_ids=torch.tensor([positions], device=self.device),
                # Any 4D mask stops transformers from building a quadratic one of its own.
                attention_mask=torch.ones(1, 1, 1, 1, dtype=torch.bool, device=self.device),
                use_cache=False,
                # The decoder hands these two on to its layers, and they to their attention.
                attention_plan=tree_pass.plan,
                tree_pass=tree_pass,
            )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def _replacements(
        self, layer: nn.Module, stand_ins: Mapping[nn.Module, LayerForward]
    ) -> dict[str, LayerForward]:
        """Return the attributes that the layer has in place of its own during a pass."""
        if layer in stand_ins:
            return {"forward": stand_ins[layer]}
        if layer in self.fused:
            return {"forward": self.fused[layer].forward}
        checkpoint = vars(layer).get("_gradient_checkpointing_func")
        if checkpoint:
            return {"_gradient_checkpointing_func": partial(self._checkpoint_on_tree, checkpoint)}
        return {}

    @contextmanager
    def _mixing_on_tree(self) -> Iterator[None]:
        """Make the model's own attention and convolutions follow the tree."""
        with ExitStack() as patches:
            config = self._decoder.config
            patches.enter_context(patched(config, _attn_implementation_internal=_IMPLEMENTATION))
            for block in self._unfused_convolutions:
                patches.enter_context(patched(block, forward=partial(lfm2.convolve_on_tree, block)))
            yield

    def _checkpoint_on_tree(
        self, checkpoint: LayerForward, forward: LayerForward, *inputs: object
    ) -> Tensor:
        """Checkpoint a layer so that it is on the tree again when the backward pass reruns it."""
        return checkpoint(self._mixing_on_tree()(forward), *inputs)
