"""The Muon optimiser (Jordan et al., 2024), scaled so that AdamW's learning rates suit it.

PyTorch's own always multiplies in bf16. On a CPU that has to emulate it, that takes six times as long as the
rest of a student's step.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

_MOMENTUM = 0.9
_ROUNDS, _QUINTIC = 5, (3.4445, -4.7750, 2.0315)
_ADAMW_RMS = 0.2


class Muon(torch.optim.Optimizer):
    """Each parameter counts as a matrix with a row for each output."""

    def __init__(self, parameters: Iterable[Tensor], weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(parameters, {"lr": 0, "weight_decay": weight_decay})
        self._dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        [group] = self.param_groups
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            gradient, state = parameter.grad.flatten(1), self.state[parameter]
            mean = state.setdefault("momentum_buffer", torch.zeros_like(gradient))
            mean.lerp_(gradient, 1 - _MOMENTUM)
            update = _orthogonal(gradient.lerp(mean, _MOMENTUM).to(self._dtype))
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
            rate = group["lr"] * _ADAMW_RMS * math.sqrt(max(update.shape))
            parameter.sub_(update.reshape(parameter.shape), alpha=rate)


def _orthogonal(x: Tensor) -> Tensor:
    """X ← aX + (bG + cG²)X, with G = XXᵀ, takes every singular value to about 1."""
    if x.shape[0] > x.shape[1]:  # the smaller G is the cheaper
        return _orthogonal(x.T).T
    a, b, c = _QUINTIC
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(_ROUNDS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
