"""Muon (Jordan et al., 2024): momentum whose update is made nearly orthogonal."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from guessgym.data.splits import grouped

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_STEPS = 5
_ADAMW_RMS = 0.2  # Updates get this size, so a learning rate means about what it does for AdamW.


class Muon(torch.optim.Optimizer):
    """It does what `torch.optim.Muon` does, which iterates in bf16 and so crawls on most CPUs."""

    def __init__(
        self, params: Iterable[Any], lr: float, momentum: float = 0.9, weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        """Move each weight that has a gradient."""
        for group in self.param_groups:
            # Without a gradient, stale momentum would be scaled up to a full step.
            weights = [weight for weight in group["params"] if _has_gradient(weight)]
            # Matrices of one shape are orthogonalized in one batch.
            for alike in grouped(weights, lambda each: (each.shape, each.dtype, each.device)):
                updates = [self._nesterov_update(weight, group["momentum"]) for weight in alike]
                directions = _orthogonalized(torch.stack(updates))
                step_size = group["lr"] * _ADAMW_RMS * max(alike[0].shape) ** 0.5
                for weight, direction in zip(alike, directions, strict=True):
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.sub_(direction, alpha=step_size)

    def _nesterov_update(self, weight: Tensor, momentum: float) -> Tensor:
        """Add the gradient to the weight's running mean, and return the look-ahead of both."""
        assert weight.grad is not None
        state = self.state[weight]
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        state["momentum"].lerp_(weight.grad, 1 - momentum)
        return torch.lerp(weight.grad, state["momentum"], momentum)


def _has_gradient(weight: Tensor) -> bool:
    return weight.grad is not None and bool(weight.grad.any())


def _orthogonalized(matrices: Tensor) -> Tensor:
    """Push each matrix's singular values towards 1, by a Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:  # The Gram matrix of the short side is smaller.
        return _orthogonalized(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrices @ matrices.mT
        polynomial = gram.baddbmm(gram, gram, beta=b, alpha=c)  # b G + c G²
        matrices = matrices.baddbmm(polynomial, matrices, beta=a)  # a X + (b G + c G²) X
    return matrices
