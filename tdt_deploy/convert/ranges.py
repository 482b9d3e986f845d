"""Activation ranges: what calibration measures, and the JSON file that keeps it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from tdt_deploy import spec, storage
from tdt_deploy.convert.convs import ConvStack, Maps, window_taps
from tdt_deploy.convert.graph import Graph
from tdt_deploy.convert.quantize import float_plan, pooled_name
from tdt_deploy.cpus import available_cpus
from tdt_deploy.errors import BadInput
from tdt_deploy.files import PathLike
from tdt_deploy.manifest import Calibration, RecordingId
from tdt_deploy.model.weights import Origin, Weights
from tdt_deploy.runtimes import DEFAULT_RUNTIME, STYLES
from tdt_deploy.spec import Method, Progress, Variant, no_progress

FORMAT = 1
VALUE_PERCENTILE = 99.99  # of all of a tensor's values, for the `percentile` baseline
FRAME_PERCENTILE = 99.5  # of a channel's peak in each frame: the rarest bursts are not worth coarser steps


@dataclass(frozen=True, kw_only=True)
class Ranges:
    format: int = FORMAT
    checkpoint_sha256: str
    weights: str | None = None  # which of the checkpoint's sets, if not its first
    variant: Variant
    calibration: Calibration
    # The largest value that each channel must hold, after each convolution's ReLU and after each pool.
    limits: dict[str, list[Annotated[float, msgspec.Meta(ge=0, le=1e30)]]]


def measure_ranges(
    weights: Weights,
    origin: Origin,
    windows: Sequence[np.ndarray],
    method: Method,
    sources: Sequence[RecordingId] = (),
    progress: Progress = no_progress,
) -> Ranges:
    """Run the convolutions in fp32 over `windows`, each (T, C, 60, 80)."""
    frames = sum(map(len, windows))
    peaks: dict[str, list[np.ndarray]] = defaultdict(list)  # (T, C) for each window
    tails: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(0, np.float32))  # values above the percentile
    for done, activations in enumerate(_activations(weights, windows)):
        progress("Calibrating", done, len(windows))
        for name, maps in activations.items():
            peaks[name].append(maps.max((2, 3)))
            if method == "percentile":
                values = np.append(tails[name], maps)
                count = min(1 + int(maps[0].size * frames * (1 - VALUE_PERCENTILE / 100)), len(values))
                tails[name] = np.partition(values, -count)[-count:]

    def limits(name: str) -> np.ndarray:
        by_frame = np.concatenate(peaks[name])
        if method == "resting":
            return np.percentile(by_frame, FRAME_PERCENTILE, axis=0)
        return np.full(by_frame.shape[1], tails[name].min() if method == "percentile" else by_frame.max())

    return Ranges(
        checkpoint_sha256=origin.sha256,
        weights=origin.weights,
        variant=weights.architecture.variant,
        calibration=Calibration(method, tuple(sources), frames),
        limits={name: [float(f"{limit:.5g}") for limit in limits(name)] for name in peaks},
    )


def _activations(weights: Weights, windows: Sequence[np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
    """For each window, every tensor that int8 may round, as (T, C, H, W)."""
    import onnxruntime

    g, length, shape = Graph(), max(map(len, windows)), spec.frame_shape(weights.architecture.representation)
    style, plan = STYLES[DEFAULT_RUNTIME["graph"].name], float_plan(weights.convs())
    stack = ConvStack(g, weights.architecture, plan, style, np.float32, window_taps(g, length, 1))
    tensors = dict(stack.each(Maps(g.input("codes", np.float32, (length, *shape)), np.float32, shape)))
    for name, maps in tensors.items():
        g.output(name, maps.value, np.float32, (length, *maps.shape))
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = available_cpus()
    session = onnxruntime.InferenceSession(g.model().SerializeToString(), settings, ["CPUExecutionProvider"])
    for window in windows:
        codes = np.zeros((length, *shape), np.float32)
        codes[: len(window)] = window if window.dtype == np.uint8 else window * spec.CODE_SCALE
        found = session.run(None, {"codes": codes})
        yield {name: maps[: len(window)] for name, maps in zip(tensors, found, strict=True)}


def read_ranges(path: PathLike) -> Ranges:
    return storage.read_json(path, Ranges, FORMAT, "ranges file")


def check_ranges(ranges: Ranges, path: Path, weights: Weights, origin: Origin) -> Ranges:
    """`ranges`, once they are known to be those of these weights."""
    advice = "Run tdt-deploy calibrate on this checkpoint, with the same --without and --weights."
    if ranges.checkpoint_sha256 != origin.sha256:
        raise BadInput(
            f"{path} holds the ranges of another checkpoint (SHA-256 {ranges.checkpoint_sha256[:12]}, "
            f"not {origin.sha256[:12]}). {advice}"
        )
    layers = weights.architecture.convs
    channels = {layer.name: layer.width for layer in layers}
    channels |= {pooled_name(layer): layer.width for layer in layers if layer.pool > 1}
    found = {name: len(limits) for name, limits in ranges.limits.items()}
    if (ranges.weights, found) != (origin.weights, channels):
        raise BadInput(f"{path} holds the ranges of other convolutions of this checkpoint. {advice}")
    return ranges
