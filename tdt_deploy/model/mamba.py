"""The Mamba block, with its selective scan in plain PyTorch."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tdt_deploy.architecture import MambaSizes
from tdt_deploy.spec import NORM_EPS


def selective_scan(x: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """From h = 0: h ← exp(ΔA)·h + Δ·B·x, and y = C·h.

    x, delta and the result are (B, T, inner); a is (inner, state); b and c are (B, T, state).
    """
    decays = torch.exp(delta[..., None] * a)
    inputs = (delta * x)[..., None] * b[:, :, None]
    states = [torch.zeros_like(inputs[:, 0])]
    for decay, value in zip(decays.unbind(1), inputs.unbind(1), strict=True):
        states.append(torch.addcmul(value, decay, states[-1]))
    return (torch.stack(states[1:], 1) @ c[..., None]).squeeze(-1)


def initial_a_log(inner: int, state: int) -> Tensor:
    return torch.arange(1, state + 1, dtype=torch.float32).log().repeat(inner, 1)


class Mixer(nn.Module):
    def __init__(self, width: int, sizes: MambaSizes) -> None:
        super().__init__()
        inner, state, rank = sizes.inner, sizes.state, sizes.rank
        self.splits = [rank, state, state]
        self.in_proj = nn.Linear(width, 2 * inner, bias=False)
        self.conv1d = nn.Conv1d(inner, inner, sizes.kernel, groups=inner)
        self.x_proj = nn.Linear(inner, sum(self.splits), bias=False)
        self.dt_proj = nn.Linear(rank, inner)
        self.out_proj = nn.Linear(inner, width, bias=False)
        self.A_log = nn.Parameter(torch.empty(inner, state))
        self.D = nn.Parameter(torch.ones(inner))
        if not self.D.is_meta:  # arithmetic there imports PyTorch's compiler, which takes over a second
            delta = torch.empty(inner).uniform_(math.log(0.001), math.log(0.1)).exp()
            self.A_log.data = initial_a_log(inner, state)
            self.dt_proj.bias.data = delta.expm1().log()  # the inverse of softplus

    def forward(self, u: Tensor) -> Tensor:
        return self.scan(*self.select(u))

    def select(self, u: Tensor) -> tuple[Tensor, ...]:
        """What each frame brings to the scan: x, Δ, B, C and the gate z."""
        x, z = self.in_proj(u).chunk(2, dim=-1)
        past = self.conv1d.kernel_size[0] - 1
        x = F.silu(self.conv1d(F.pad(x.transpose(1, 2), (past, 0))).transpose(1, 2))
        delta, b, c = self.x_proj(x).split(self.splits, dim=-1)
        return x, F.softplus(self.dt_proj(delta)), b, c, z

    def scan(self, x: Tensor, delta: Tensor, b: Tensor, c: Tensor, z: Tensor) -> Tensor:
        y = selective_scan(x, delta, -self.A_log.exp(), b, c)
        return self.out_proj((y + self.D * x) * F.silu(z))


class Mamba(nn.Module):
    """(B, T, width) to the same."""

    def __init__(self, width: int, sizes: MambaSizes) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width, eps=NORM_EPS)
        self.mixer = Mixer(width, sizes)

    def forward(self, u: Tensor) -> Tensor:
        return u + self.mixer(self.norm(u))
