"""Muon (Jordan et al., 2024): momentum whose update is made nearly orthogonal."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from guessgym.data.splits import grouped

_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
_ADAMW_RMS = 0.2  # so that a learning rate means about what it does for AdamW


class Muon(torch.optim.Optimizer):
    """As `torch.optim.Muon`, which iterates in bf16 and so crawls on CPUs without it."""

    def __init__(
        self, params: Iterable[Any], lr: float, momentum: float = 0.9, weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            # Without a gradient, stale momentum would be scaled up to a full step.
            moved = [each for each in group["params"] if each.grad is not None and each.grad.any()]
            for alike in grouped(moved, lambda each: (each.shape, each.dtype, each.device)):
                updates = torch.stack([self._update(each, group["momentum"]) for each in alike])
                rate = group["lr"] * _ADAMW_RMS * max(alike[0].shape) ** 0.5
                for weight, direction in zip(alike, _orthogonalized(updates), strict=True):
                    weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=rate)

    def _update(self, weight: Any, momentum: float) -> Tensor:
        state = self.state[weight]
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        return torch.lerp(weight.grad, state["momentum"].lerp_(weight.grad, 1 - momentum), momentum)


def _orthogonalized(matrices: Tensor) -> Tensor:
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalized(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(5):
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), matrices, beta=a)
    return matrices
