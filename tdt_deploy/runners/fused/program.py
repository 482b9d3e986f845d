"""A network at one shape, as buffers on a device and the launches that fill them."""

import torch

from tdt_deploy.architecture import Architecture, paper_network
from tdt_deploy.model.network import TDTracker
from tdt_deploy.runners.fused.convs import plan_convs
from tdt_deploy.runners.fused.sequence import SequencePlan


def unsupported(network: Architecture) -> str | None:
    """What the kernels cannot run, if anything. They take any width, on the paper's maps."""
    paper = paper_network()
    for conv in network.convs:
        if conv.stride > 1 or any(before != after for before, after in conv.padding):
            return f"the strided, causal or even kernel of {conv.name}"
    if set(network.map_sizes) != set(paper.map_sizes) or network.convs[-1].pool > 1:
        return "pools other than the paper's two of 3×3"
    if not network.bidirectional:
        return "a GRU of one direction"
    if network.features < 256 or network.features.bit_count() > 1:
        return f"{network.features} features, which is not a power of two from 256 up"
    return None


class Program:
    """Reads `frames` (B, T, C, 60, 80). Each of `steps` lists launches that do the same: run one of each."""

    @torch.no_grad()
    def __init__(self, network: TDTracker, frames: torch.Tensor) -> None:
        convs = network.weights().convs()
        self.frames = frames
        self.steps, self.maps = plan_convs(convs, frames)
        self.sequence = SequencePlan(network, self.maps[-1].values, len(convs[-1].bias))
        self.steps += [[launch] for launch in self.sequence.launches]
