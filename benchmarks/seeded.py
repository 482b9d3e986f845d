"""A repeatable network that needs no file, for tests and benchmarks."""

import torch
from torch import nn

from tdt_deploy.architecture import Architecture, Widths, paper_network
from tdt_deploy.model.network import TDTracker
from tdt_deploy.model.probe import probe_frames
from tdt_deploy.spec import Variant

SMALL = Widths(spatial=(16, 16, 32), temporal=(16, 16, 32), gru=32, head=32, mamba_inner=64, mamba_state=8)


def seeded_network(variant: Variant = Variant(), widths: Widths = Widths(), seed: int = 0) -> TDTracker:
    """The paper's layers, seeded."""
    return seeded(paper_network(variant, widths), seed)


def seeded(architecture: Architecture, seed: int = 0) -> TDTracker:
    """Random weights in every block, with batch norms that fit `probe_frames`. It tracks nothing."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        network = TDTracker(architecture)
        for parameter in network.parameters():
            parameter.mul_(1 + 0.1 * torch.randn_like(parameter))
        if network.filter is not None:
            network.filter.weight.add_(0.2 * torch.randn_like(network.filter.weight))
        for module in network.modules():
            if isinstance(module, nn.BatchNorm3d | nn.LayerNorm):
                nn.init.normal_(module.bias, 0, 0.1)
            if isinstance(module, nn.BatchNorm3d):
                module.momentum = None  # a plain average, so that one batch sets the statistics
        network.convolve(torch.from_numpy(probe_frames(6, architecture.representation, seed))[None])
    return network.eval()
