"""Activation ranges: what calibration measures, and the JSON file that keeps it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tdt_deploy import spec, storage
from tdt_deploy.errors import BadInput
from tdt_deploy.files import PathLike
from tdt_deploy.manifest import Calibration, RecordingId
from tdt_deploy.model.checkpoint import Checkpoint
from tdt_deploy.model.folded import FoldedConv, fold_convs
from tdt_deploy.model.network import frame_values
from tdt_deploy.spec import Method, Progress, Variant, no_progress

FORMAT = 1
VALUE_PERCENTILE = 99.99  # of all of a tensor's values, for the `percentile` baseline
FRAME_PERCENTILE = 99.5  # of a channel's peak in each frame: the rarest bursts are not worth coarser steps


@dataclass(frozen=True, kw_only=True)
class Ranges:
    format: int = FORMAT
    checkpoint_sha256: str
    variant: Variant
    calibration: Calibration
    # The largest value that each channel must hold, after each convolution's ReLU and after each pool.
    limits: dict[str, list[Annotated[float, msgspec.Meta(ge=0, le=1e30)]]]


def pooled_name(conv: FoldedConv) -> str:
    return f"{conv.name}_pooled"


def measure_ranges(
    checkpoint: Checkpoint,
    windows: Sequence[np.ndarray],
    method: Method,
    sources: Sequence[RecordingId] = (),
    progress: Progress = no_progress,
) -> Ranges:
    """Run the convolutions in fp32 over `windows`, each (T, C, 60, 80)."""
    convs, frames = fold_convs(checkpoint.network), sum(map(len, windows))
    peaks: dict[str, list[np.ndarray]] = defaultdict(list)  # (T, C) for each window
    tails: dict[str, Tensor] = defaultdict(lambda: torch.zeros(0))  # the values above the percentile
    for done, window in enumerate(windows):
        progress("Calibrating", done, len(windows))
        for name, maps in _activations(convs, window):
            peaks[name].append(maps.amax((1, 2)).numpy())
            if method == "percentile":
                count = 1 + int(maps[0].numel() * frames * (1 - VALUE_PERCENTILE / 100))
                values = torch.cat([tails[name], maps.flatten()])
                tails[name] = values.topk(min(count, len(values)), sorted=False).values

    def limits(name: str) -> np.ndarray:
        by_frame = np.concatenate(peaks[name])
        if method == "resting":
            return np.percentile(by_frame, FRAME_PERCENTILE, axis=0)
        return np.full(
            by_frame.shape[1], float(tails[name].min() if method == "percentile" else by_frame.max())
        )

    return Ranges(
        checkpoint_sha256=checkpoint.sha256,
        variant=checkpoint.network.variant,
        calibration=Calibration(method, tuple(sources), frames),
        limits={name: [float(f"{limit:.5g}") for limit in limits(name)] for name in peaks},
    )


def _activations(convs: Sequence[FoldedConv], window: np.ndarray) -> Iterator[tuple[str, Tensor]]:
    """Every tensor that int8 may round, as (T, H, W, C)."""
    x = frame_values(torch.tensor(window)).permute(0, 2, 3, 1).contiguous()
    for conv in convs:
        weight, bias = torch.from_numpy(conv.weight), torch.from_numpy(conv.bias)
        x = F.conv3d(x[None].movedim(-1, 1), weight, bias, padding="same").relu_()[0].movedim(0, -1)
        yield conv.name, x
        if conv.pooled:
            x = F.avg_pool2d(x.movedim(-1, 1), spec.POOL).movedim(1, -1)
            yield pooled_name(conv), x


def read_ranges(path: PathLike, checkpoint: Checkpoint | None = None) -> Ranges:
    """A ranges file, checked against the checkpoint that it is to serve."""
    ranges = storage.read_json(path, Ranges, FORMAT, "ranges file")
    if checkpoint is None:
        return ranges
    advice = f"Run tdt-deploy calibrate on {checkpoint.path}."
    if ranges.checkpoint_sha256 != checkpoint.sha256:
        raise BadInput(
            f"{path} holds the ranges of another checkpoint (SHA-256 {ranges.checkpoint_sha256[:12]}, "
            f"not {checkpoint.sha256[:12]}). {advice}"
        )
    convs = fold_convs(checkpoint.network)
    channels = {conv.name: len(conv.bias) for conv in convs}
    channels |= {pooled_name(conv): len(conv.bias) for conv in convs if conv.pooled}
    if {name: len(limits) for name, limits in ranges.limits.items()} != channels:
        raise BadInput(f"{path} does not fit this network's convolutions: was --without the same? {advice}")
    return ranges
