"""Log-probabilities of replies, computed on a prefix tree."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from accelerate.utils import extract_model_from_parallel
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from guessgym_train.grpo.tree.memory import TreeMemory
from guessgym_train.grpo.tree.softmax import TokenScores
from guessgym_train.grpo.tree.trie import (
    PrefixTree,
    Tokens,
    count_nodes,
    tree_logits,
    within_budget,
)

Pair = tuple[Tokens, Tokens]  # a prompt and a reply
_MOST_RECALLED = 4096  # nodes to which a tree may grow if all its layers are looked up


def token_scores(
    model: torch.nn.Module,
    pairs: Sequence[Pair],
    token_budget: int,
    temperature: float = 1.0,
    entropy_gradient: bool = False,
    memory: TreeMemory | None = None,
) -> Tensor:
    """Two rows: the log-probability and the entropy at the tokens of all replies in turn.

    Past `token_budget` nodes the batch is cut into several trees, and all but the last are
    computed again in the backward pass to bound memory.
    """
    device = next(model.parameters()).device
    # With nothing to score the model still runs, as other processes wait for its gradients.
    distinct = sorted({pair for pair in pairs if pair[1]}) or [((0,), (0,))]
    sequences = [prompt + reply[:-1] for prompt, reply in distinct]
    chunks, bare = list(within_budget(sequences, token_budget)), extract_model_from_parallel(model)
    if memory:
        for chunk in chunks:
            memory.complete(bare, sequences[chunk])
        if memory.holds_every_layer(bare):  # then it is mostly logits that take memory
            logits = sum(len(reply) for _, reply in distinct)
            roomier = min(token_budget * count_nodes(sequences) // logits, _MOST_RECALLED)
            chunks = list(within_budget(sequences, max(roomier, token_budget)))
    results = []
    for chunk in chunks:
        arguments = (distinct[chunk], device, temperature, entropy_gradient, memory)
        if chunk is chunks[-1] or not torch.is_grad_enabled():
            results.append(_score(model, *arguments))
        else:  # DDP allows one forward pass for each backward pass
            results.append(checkpoint(_score, bare, *arguments, use_reentrant=False))
    ends = np.cumsum([len(reply) for _, reply in distinct]).tolist()
    spans = {pair: range(end - len(pair[1]), end) for pair, end in zip(distinct, ends, strict=True)}
    index = [position for pair in pairs for position in spans.get(pair, ())]
    return torch.cat(results, dim=1)[:, torch.tensor(index, dtype=torch.int64, device=device)]


def _score(
    model: Any,
    pairs: Sequence[Pair],
    device: torch.device,
    temperature: float,
    entropy_gradient: bool,
    memory: TreeMemory | None,
) -> Tensor:
    tree = PrefixTree()
    paths = {}
    predictors = []
    for prompt, reply in pairs:
        if prompt not in paths:
            paths[prompt] = tree.add(prompt)
        predictors.append(tree.add(reply[:-1], paths[prompt])[len(prompt) - 1 :])
    nodes, inverse = np.unique(np.concatenate(predictors), return_inverse=True)
    inputs = tree.inputs(nodes.tolist(), device)
    if memory is not None:
        memory.lend(tree, inputs["attention_plan"], device)
    logits = tree_logits(model, inputs)
    rows = torch.from_numpy(inverse).to(device)
    targets = torch.tensor([token for _, reply in pairs for token in reply], device=device)
    with torch.autocast(device.type, enabled=False):
        scores: Tensor = TokenScores.apply(logits, rows, targets, temperature, entropy_gradient)
    return scores
