"""Log-probabilities of replies, computed on a prefix tree."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from accelerate.utils import extract_model_from_parallel
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from guessgym_train.tree.trie import PrefixTree, Tokens, within_budget

Pair = tuple[Tokens, Tokens]  # a prompt and a reply


def reply_logprobs(
    model: torch.nn.Module,
    pairs: Sequence[Pair],
    width: int,
    token_budget: int,
    temperature: float = 1.0,
    entropy_gradient: bool = False,
) -> tuple[Tensor, Tensor]:
    """Log-probability and entropy at each reply token, as rows padded with zeros to `width`.

    A pair with an empty reply costs nothing. Past `token_budget` nodes the batch is cut into
    several trees, and all but the last are computed again in the backward pass to bound memory.
    """
    device = next(model.parameters()).device
    # With nothing to score the model still runs, as other processes wait for its gradients.
    distinct = sorted({pair for pair in pairs if pair[1]}) or [((0,), (0,))]
    chunks = list(within_budget([prompt + reply[:-1] for prompt, reply in distinct], token_budget))
    results = []
    for chunk in chunks:
        arguments = (distinct[chunk], device, temperature, entropy_gradient)
        if chunk is chunks[-1] or not torch.is_grad_enabled():
            results.append(_score(model, *arguments))
        else:  # DDP allows one forward pass for each backward pass
            bare = extract_model_from_parallel(model)
            results.append(checkpoint(_score, bare, *arguments, use_reentrant=False))
    flat = torch.cat([*results, results[0].new_zeros(2, 1)], dim=1)
    ends = np.cumsum([len(reply) for _, reply in distinct])
    end_of = dict(zip(distinct, ends.tolist(), strict=True))
    index = np.full((len(pairs), width), flat.shape[1] - 1)
    for row, pair in enumerate(pairs):
        if length := len(pair[1]):
            index[row, :length] = range(end_of[pair] - length, end_of[pair])
    logprobs, entropies = flat.index_select(1, torch.from_numpy(index).flatten().to(device))
    return logprobs.view(-1, width), entropies.view(-1, width)


def _score(
    model: Any,
    pairs: Sequence[Pair],
    device: torch.device,
    temperature: float,
    entropy_gradient: bool,
) -> Tensor:
    tree = PrefixTree()
    paths = {}
    predictors = []
    for prompt, reply in pairs:
        if prompt not in paths:
            paths[prompt] = tree.add(prompt)
        predictors.append(tree.add(reply[:-1], paths[prompt])[len(prompt) - 1 :])
    nodes, inverse = np.unique(np.concatenate(predictors), return_inverse=True)
    logits = model(**tree.inputs(nodes.tolist(), device)).logits.squeeze(0).float()
    logprobs = (logits if temperature == 1 else logits / temperature).log_softmax(dim=-1)
    with torch.set_grad_enabled(entropy_gradient and torch.is_grad_enabled()):
        entropy = -torch.linalg.vecdot(logprobs.exp(), logprobs)
    rows = torch.from_numpy(inverse).to(device)
    targets = torch.tensor([token for _, reply in pairs for token in reply], device=device)
    chosen = logprobs.flatten().index_select(0, rows * logprobs.shape[1] + targets)
    return torch.stack([chosen, entropy[rows]])
