"""What sampling has computed with the present weights, so that nothing is computed twice.

Until the weights change, a layer gives the same output for the same node. Later turns attend to
the kept keys, and the update looks up each layer's output and runs only its backward pass.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from guessgym_train.grpo.tree.plan import AttentionPlan
from guessgym_train.grpo.tree.store import NodeStore
from guessgym_train.grpo.tree.trie import PrefixTree, Tokens, tree_logits

# In token budgets. A node's products take a third of the memory that autograd would, and its
# outputs a tenth of that.
_PRODUCT_BUDGETS, _OUTPUT_BUDGETS = 3, 8


class Tape:
    """Each trained layer's output and matrix products. Its buffers serve step after step."""

    def __init__(self) -> None:
        self._outputs, self._products = NodeStore(), NodeStore()
        self.rewind(0)

    def rewind(self, token_budget: int) -> None:
        self._budget = token_budget
        self._outputs.capacity = _OUTPUT_BUDGETS * token_budget
        self._products.capacity = _PRODUCT_BUDGETS * token_budget
        self.outputs: dict[object, Tensor] = {}
        self.products: dict[object, tuple[Tensor, list[int]]] = {}

    def has_room(self, nodes: int) -> bool:
        return nodes <= _OUTPUT_BUDGETS * self._budget

    def record(self, layer: object, output: Tensor, products: Sequence[Tensor], total: int) -> None:
        """For the last nodes of `total`."""
        self.outputs[layer] = self._outputs.extend(layer, [output], total)
        if products and total <= _PRODUCT_BUDGETS * self._budget:
            widths = [product.shape[1] for product in products]
            self.products[layer] = self._products.extend(layer, products, total), widths


class Recall:
    """Looks up a tape for the nodes of another tree."""

    def __init__(self, tape: Tape, nodes: list[int], device: torch.device) -> None:
        # Rewinding empties neither, so `_tape.outputs` shows whether these still hold.
        self._tape, self._outputs, self._products = tape, tape.outputs, tape.products
        self._nodes, self._last = torch.tensor(nodes, device=device), max(nodes)

    def output(self, layer: object) -> Tensor | None:
        return self._rows(self._outputs.get(layer))

    def products(self, layer: object) -> Sequence[Tensor]:
        kept, widths = self._products.get(layer, (None, []))
        return () if (rows := self._rows(kept)) is None else rows.split(widths, dim=1)

    def _rows(self, kept: Tensor | None) -> Tensor | None:
        if kept is None or len(kept) <= self._last or self._tape.outputs is not self._outputs:
            return None
        return kept.index_select(0, self._nodes)


class TreeMemory:
    def __init__(self, tape: Tape | None = None) -> None:
        self.tree, self._tape = PrefixTree(NodeStore()), tape

    def restart(self) -> None:
        self.tree, self._tape = PrefixTree(NodeStore()), None

    def inputs(self, logits_at: list[int], device: torch.device) -> dict[str, Any]:
        """The tree's next pass, which is recorded while there is room."""
        if self._tape and not self._tape.has_room(len(self.tree)):
            self._tape = None
        inputs = self.tree.inputs(logits_at, device)
        inputs["attention_plan"].tape = self._tape
        return inputs

    @torch.inference_mode()
    def complete(self, model: Any, sequences: Iterable[Tokens]) -> None:
        """Record what sampling has passed over, such as a reply's forced end."""
        if self._tape and self._tape.outputs:
            for sequence in sequences:
                self.tree.add(sequence)
            if self.tree.pending:
                tree_logits(model, self.inputs([], model.device))

    def holds_every_layer(self, model: Any) -> bool:
        depth = model.config.get_text_config().num_hidden_layers
        return bool(self._tape and len(self._tape.outputs) == depth)

    def lend(self, tree: PrefixTree, plan: AttentionPlan, device: torch.device) -> None:
        """To the one pass over a tree whose sequences are complete."""
        if self._tape and self._tape.outputs and self.tree.store:
            plan.recall = Recall(self._tape, tree.nodes_in(self.tree), device)
            plan.projections = self.tree.store.projections
