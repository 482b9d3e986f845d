"""The paper's loss, and one that teaches the convolutions directly."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tdt_deploy.architecture import Architecture

_BINS, _SIGMA_BINS = 4, 2 / 3  # along each side of a map's cell


def heatmap_loss(logits_x: Tensor, logits_y: Tensor, xy: Tensor, sigma_px: float) -> Tensor:
    """KL divergence of each head from a Gaussian around the label, added, as a mean over labelled frames.

    The logits are (B, T, bins). xy is (B, T, 2) on the grid, and NaN where a frame has no label.
    """
    labelled = ~xy.isnan().any(-1)
    total = xy.new_zeros(())
    for logits, centre in zip((logits_x, logits_y), xy.nan_to_num().unbind(-1), strict=True):
        distance = torch.arange(logits.shape[-1], device=xy.device) - centre[..., None]
        target = (-0.5 * (distance / sigma_px) ** 2).log_softmax(-1)
        divergence = F.kl_div(logits.float().log_softmax(-1), target, reduction="none", log_target=True)
        total = total + (divergence.sum(-1) * labelled).sum()
    return total / labelled.sum().clamp(min=1)


class MapLoss(nn.Module):
    """Each cell of the last maps says where in it the pupil is, through one layer that all cells share.

    The heads learn each place of the picture apart. This makes the convolutions one detector for all places,
    which a short run carries over to new eyes far better. The layer is no part of the network.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(_BINS**2, architecture.convs[-1].width, 1, 1))
        self.bin_px = math.prod(conv.stride * conv.pool for conv in architecture.convs) / _BINS

    def forward(self, maps: Tensor, xy: Tensor) -> Tensor:
        """Cross-entropy with a Gaussian around the label, for maps (B, T, C, H, W) and xy (B, T, 2)."""
        logits = F.pixel_shuffle(F.conv2d(maps.flatten(0, 1), self.weight), _BINS)[:, 0]
        logs = logits.flatten(1).log_softmax(1).view_as(logits)
        centres = xy.flatten(0, 1) / self.bin_px - 0.5
        labelled = ~centres.isnan().any(-1)
        across, down = (
            (-0.5 * ((torch.arange(bins, device=xy.device) - centre[:, None]) / _SIGMA_BINS) ** 2).softmax(1)
            for bins, centre in zip(logits.shape[:0:-1], centres.nan_to_num().unbind(1), strict=True)
        )
        each = (down[:, :, None] * logs * across[:, None]).sum((1, 2))
        return -(each * labelled).sum() / labelled.sum().clamp(min=1)
