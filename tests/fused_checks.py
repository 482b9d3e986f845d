"""The fused kernels' side of test_fused.py.

Triton chooses between compiling and interpreting when it is imported, so these run in worker processes.
Each error is the largest difference from the PyTorch network, over the reference's largest value.
"""

import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
import triton
from seeded import seeded_network
from torch.nn import functional as F
from triton.backends.compiler import GPUTarget

from tdt_deploy.architecture import paper_network
from tdt_deploy.decoding import decode as decode_arrays
from tdt_deploy.model.network import TDTracker, frame_values
from tdt_deploy.model.probe import probe_frames
from tdt_deploy.runners.base import RunOptions
from tdt_deploy.runners.fused.convs import plan_convs
from tdt_deploy.runners.fused.program import Program
from tdt_deploy.runners.fused.sequence import SequencePlan
from tdt_deploy.runners.open import open_runner


def decode(*logits):
    return [torch.from_numpy(part) for part in decode_arrays(*map(np.asarray, logits))]


def _error(got, wanted):
    return float((got.float() - wanted).abs().max() / wanted.abs().max())


@torch.no_grad()
def conv_errors(variant, widths, batch, window, every_tiling):
    network = seeded_network(variant, widths)
    frames = torch.from_numpy(probe_frames(batch * window, variant.representation)).unflatten(
        0, (batch, window)
    )
    (pack, *steps), maps = plan_convs(network.weights().convs(), frames)
    pack[0]()
    errors, x = {}, frame_values(frames).transpose(1, 2)
    for block, options, target in zip(network.conv_blocks, steps, maps[1:], strict=True):
        x = block(x)
        if target is maps[-1]:
            x = F.adaptive_avg_pool3d(x, (window, 4, 4))
        # The whole buffer is compared, so a write into the padding shows.
        target.values[..., : x.shape[1]] = x.permute(0, 2, 3, 4, 1)
        wanted = target.whole.float()
        for index, launch in enumerate(options if every_tiling else options[:1]):
            target.values.fill_(torch.nan)
            launch()
            errors[f"{block.layer.name}, tiling {index}"] = _error(target.whole, wanted)
    return errors


@torch.no_grad()
def sequence_errors(variant, widths, batch, window):
    network, channels = seeded_network(variant, widths), widths.temporal[-1]
    maps = torch.rand(batch, window, 4, 4, channels, generator=torch.Generator().manual_seed(0)).half()
    plan = SequencePlan(network, maps, channels)
    for launch in plan.launches:
        launch()

    seen = {}
    network.layernorm.register_forward_pre_hook(lambda _, given: seen.update(features=given[0]))
    network.gru.register_forward_hook(lambda _, given, taken: seen.update(gru=taken[0]))
    if network.mamba:
        network.mamba.mixer.out_proj.register_forward_pre_hook(lambda _, given: seen.update(scan=given[0]))
    logits_x, logits_y = network.logits(network.features(maps.float().permute(0, 1, 4, 2, 3)))
    got_x, got_y = plan.logits[None, :, 0, :80], plan.logits[None, :, 1, :60]
    units = max(16, triton.next_power_of_2(widths.gru))
    pairs = {
        "features": (plan.features.view(-1, 16, 128).transpose(1, 2), seen["features"]),
        "gru": (plan.states[:, : 2 * units].unflatten(1, (2, -1))[..., : widths.gru], seen["gru"]),
        "logits_x": (got_x, logits_x),
        "logits_y": (got_y, logits_y),
        "xy": (plan.positions[:, :2], decode(got_x, got_y)[0]),  # from its own logits, since bins may tie
        "confidence": (plan.positions[:, 2], decode(logits_x, logits_y)[1]),
    }
    if network.mamba:
        pairs["scan"] = plan.states[:, 2 * units :][:, : widths.mamba_inner], seen["scan"]
    return {name: _error(got.flatten(), wanted.flatten()) for name, (got, wanted) in pairs.items()}


def run_fused(checkpoint, frames):
    with open_runner(
        f"fused:{checkpoint}", RunOptions(batch=frames.shape[0], window=frames.shape[1])
    ) as runner:
        runner.run(np.ones_like(frames))  # whatever this leaves in the buffers must not matter
        return runner.run(frames), runner.logits(frames), runner.notes


class _CompileOnly:
    """Enough of a Triton driver to compile a launch just as it would be on that GPU."""

    def __init__(self, arch):
        self.arch = arch

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        return self.arch  # Triton caches its target by device

    def get_current_stream(self, device):
        return 0


def compiled_resources(arch, variant, widths):
    """For every launch: its stage, shared memory and spilled bytes, and its PTX."""
    triton.runtime.driver.set_active(_CompileOnly(arch))
    frames = torch.from_numpy(probe_frames(100, variant.representation))[None]
    found = []
    for launch in (
        launch
        for step in Program(TDTracker(paper_network(variant, widths)).eval(), frames).steps
        for launch in step
    ):
        kernel = launch.kernel.warmup(grid=launch.grid, **launch.arguments)
        with tempfile.TemporaryDirectory() as folder:
            (cubin := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
            usage = subprocess.check_output(
                [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True
            )
        spilled = int(re.search(r"STACK:(\d+)", usage)[1])
        found.append((launch.stage, kernel.metadata.shared, spilled, kernel.asm["ptx"]))
    return found
