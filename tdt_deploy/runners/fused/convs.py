"""The convolution stages: their padded maps, their weights as matrices, and the ways to tile them."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from tdt_deploy import spec
from tdt_deploy.model.weights import FoldedConv, adaptive_pool_matrix
from tdt_deploy.runners.fused.conv_kernels import convolve, pack_frames
from tdt_deploy.runners.fused.launch import Launch, block_size, launch, padded, placed

_VECTOR = 8  # FP16 values in one 16-byte load: every run starts and ends on such a boundary
_PACKED_PIXELS = 1024
_MAX_POOL_VALUES = 1 << 15  # the pool's matrix passes through shared memory


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int  # at most
    group: int
    depth: int
    warps: int
    stages: int


# Each fits the 99 KiB of shared memory that a block has on sm86 and sm89. The GPU picks among them.
TILINGS = (
    Tiling(rows=128, columns=128, group=2, depth=64, warps=8, stages=3),
    Tiling(rows=256, columns=64, group=2, depth=32, warps=8, stages=4),
    Tiling(rows=128, columns=128, group=1, depth=64, warps=4, stages=3),
    Tiling(rows=64, columns=64, group=1, depth=64, warps=4, stages=5),
)


class Map:
    """Activations (B, T, H, W, C) in FP16, inside the zeros that a kernel of this size reads around them."""

    def __init__(self, shape: tuple[int, ...], kernel: tuple[int, ...], device: torch.device) -> None:
        batch, window, height, width, channels = shape
        time, down, across = (size // 2 for size in kernel)
        self.spare_frames = 2 * time
        row = cdiv((width + 2 * across) * channels, _VECTOR) * _VECTOR // channels
        outer = (batch, window + 2 * time, height + 2 * down, row, channels)
        self.whole = torch.zeros(outer, dtype=torch.float16, device=device)
        self.values = self.whole[:, time : time + window, down : down + height, across : across + width]

    def strides(self, prefix: str) -> dict[str, int]:
        names = (f"{prefix}_FRAME", f"{prefix}_ROW", f"{prefix}_PIXEL")
        return dict(zip(names, self.whole.stride()[1:], strict=False))


def plan_convs(convs: list[FoldedConv], frames: Tensor) -> tuple[list[list[Launch]], list[Map]]:
    """For each step, launches that all do the same. The last map is (B, T, 4, 4, C), with no padding."""
    batch, window, channels, height, width = frames.shape
    if frames.dtype == torch.uint8:  # codes are exact in FP16, and code / 15 is not
        convs = [replace(convs[0], weight=convs[0].weight / spec.CODE_SCALE), *convs[1:]]
    # Two channels would need groups of four pixels, and a pooled row of 26 cannot be split into those.
    pixel = max(next_power_of_2(channels), 4 if convs[0].layer.pool > 1 else 1)
    maps = [Map((batch, window, height, width, pixel), convs[0].weight.shape[2:], frames.device)]
    pack = launch(
        "frames", pack_frames, (batch * window, cdiv(height * width, _PACKED_PIXELS)),
        frames=frames, target=maps[0].values, CHANNELS=channels, HEIGHT=height, WIDTH=width,
        PIXELS=_PACKED_PIXELS, **maps[0].strides("TARGET"),
    )  # fmt: skip
    steps = [[pack]]
    for conv, following in zip(convs, [*convs[1:], None], strict=True):
        if following is None:
            height, width = spec.FEATURE_MAP
        else:
            height, width = height // conv.layer.pool, width // conv.layer.pool
        shape = (batch, window, height, width, block_size(len(conv.bias)))
        maps.append(Map(shape, following.weight.shape[2:] if following else (1, 1, 1), frames.device))
        least_group = cdiv(_VECTOR, maps[-2].whole.shape[-1])
        tilings = dict.fromkeys(replace(tiling, group=max(tiling.group, least_group)) for tiling in TILINGS)
        options = [_conv_launch(conv, maps[-2], maps[-1], tiling) for tiling in tilings]
        steps.append([option for option in options if option is not None])
    return steps, maps


def _conv_launch(conv: FoldedConv, source: Map, target: Map, tiling: Tiling) -> Launch | None:
    """None if this tiling does not suit this layer."""
    batch, window, height, width, out_channels = target.values.shape
    group, like = tiling.group, source.whole
    # A patch is the least block of pixels that holds whole groups and whole pools.
    if conv.layer.pool > 1:
        sizes_in, sizes_out = (conv.layer.pool, conv.layer.pool * group), (1, group)
    elif source.values.shape[2:4] != (height, width):  # the adaptive pool's windows overlap
        sizes_in, sizes_out = (source.values.shape[2], source.values.shape[3]), (height, width)
    else:
        sizes_in = sizes_out = (1, group)
    patches = tiling.rows * group // (sizes_in[0] * sizes_in[1])
    out_rows = block_size(patches * sizes_out[0] * sizes_out[1])
    pool, pool_scale = None, 1.0
    if sizes_in != sizes_out:
        if out_rows * tiling.rows * group > _MAX_POOL_VALUES:
            return None
        means = np.kron(*map(adaptive_pool_matrix, sizes_in, sizes_out)).T
        pool_scale = float(means.max())  # applied in FP32, since a ninth is not exact in FP16
        members = torch.from_numpy(np.kron(np.eye(patches), means / pool_scale))
        pool = placed(padded(members, out_rows, tiling.rows * group), like, torch.float16)

    runs = _grouped_weights(conv, like.shape[-1], out_channels, group)
    channels = min(out_channels, tiling.columns // group)
    depth = cdiv(runs.shape[0] * runs.shape[1], tiling.depth) * tiling.depth
    matrix = padded(runs.flatten(0, 1), depth, group, out_channels)
    weight = matrix.unflatten(2, (-1, channels)).permute(2, 0, 1, 3)
    down, across = height // sizes_out[0], width // sizes_out[1]
    count = batch * window * down * across
    return launch(
        conv.layer.name, convolve, (cdiv(count, patches), out_channels // channels),
        source=source.whole, target=target.values, pool=pool, last_patch=count - 1, window=window,
        weight=placed(weight, like, torch.float16),
        bias=placed(padded(torch.tensor(conv.bias), out_channels), like),
        SOURCE_SPARE=source.spare_frames, **source.strides("SOURCE"),
        TARGET_SPARE=target.spare_frames, **target.strides("TARGET"),
        PATCHES=patches, DOWN=down, ACROSS=across, OUT_ROWS=out_rows, POOL_SCALE=pool_scale,
        IN_HEIGHT=sizes_in[0], IN_WIDTH=sizes_in[1], OUT_HEIGHT=sizes_out[0], OUT_WIDTH=sizes_out[1],
        KERNEL_HEIGHT=conv.weight.shape[3], RUNS=runs.shape[0], RUN=runs.shape[1], DEPTH=depth,
        GROUP=group, ROWS=tiling.rows, CHANNELS=channels, BLOCK_DEPTH=tiling.depth,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip


def _grouped_weights(conv: FoldedConv, in_channels: int, out_channels: int, group: int) -> Tensor:
    """(runs, run, group, out_channels): the kernel once for each pixel of a group, shifted to that pixel."""
    kernel = torch.tensor(conv.weight).permute(2, 3, 4, 1, 0).flatten(0, 1)
    runs, width = kernel.shape[:2]
    run = cdiv((width + group - 1) * in_channels, _VECTOR) * _VECTOR
    first = padded(kernel, runs, run // in_channels, in_channels, out_channels)
    return torch.stack([first.roll(pixel, 1) for pixel in range(group)], dim=3).flatten(1, 2)
