"""Hold a graph against the PyTorch network that it came from."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from tdt_deploy import spec
from tdt_deploy.convert.selection import Selection
from tdt_deploy.decoding import decode
from tdt_deploy.manifest import Drift, Manifest
from tdt_deploy.metrics import accuracy, distances_px
from tdt_deploy.model.checkpoint import Checkpoint
from tdt_deploy.model.live import LIVE_LOGITS, clip_features
from tdt_deploy.model.network import TDTracker
from tdt_deploy.runners.base import Runner
from tdt_deploy.simulator.recordings import eye_pool, simulate_frames
from tdt_deploy.spec import SIMULATED, Progress, Representation
from tdt_deploy.tracking.tracker import fill_windows

_INT8_FRAMES, _FLOAT_FRAMES, _LIVE_FRAMES = 1_200, 300, 400
_FP16_LIMIT = float(np.finfo(np.float16).max) / 8  # room for bursts larger than any in the check's frames
_EYE_FRAMES = 100
_TRACKED_PX, _FEWEST_TRACKED = 5, 200


def frames_to_check(precision: spec.Precision, live: bool) -> int:
    if precision != "int8":
        return _FLOAT_FRAMES
    return _LIVE_FRAMES if live else _INT8_FRAMES


@dataclass(frozen=True)
class Sample:
    frames: np.ndarray
    truth_xy: np.ndarray  # NaN where there is none
    name: str
    simulated: int = 0  # how many of the frames, from the first on

    @classmethod
    def of(cls, selection: Selection, count: int, labelled: bool = False) -> "Sample":
        starts = itertools.accumulate(map(len, selection.check), initial=0)
        windows = [window for window, start in zip(selection.check, starts, strict=False) if start < count]
        windows.sort(key=lambda window: (window.recording.name if window.recording else "", window.start))
        truths = {one: one.truth() if one and labelled else None for one in {w.recording for w in windows}}
        truth_xy = [
            truth.xy[w.start :][: len(w)] if (truth := truths[w.recording]) else np.full((len(w), 2), np.nan)
            for w in windows
        ]
        name = "held-out movement" if selection.held_out else "movement in the calibration data"
        return cls(np.concatenate([window.frames for window in windows]), np.concatenate(truth_xy), name)

    @classmethod
    def of_eyes(cls, representation: Representation, count: int) -> "Sample":
        eye = partial(simulate_frames, 0, slices=_EYE_FRAMES, representation=representation)
        with eye_pool() as pool:
            eyes = pool.map(eye, range(count // _EYE_FRAMES))
            frames, truth_xy = map(np.concatenate, zip(*eyes, strict=True))
        return cls(frames, truth_xy, SIMULATED, len(frames))

    @classmethod
    def for_int8(
        cls, selection: Selection, representation: Representation, count: int, labelled: bool = False
    ) -> "Sample":
        """Half is simulated: a network is surer of the people that it learnt from, and drifts less there."""
        eyes, real = cls.of_eyes(representation, count // 2), cls.of(selection, count // 2, labelled)
        frames, truth_xy = (
            np.concatenate([eyes.frames, real.frames]),
            np.concatenate([eyes.truth_xy, real.truth_xy]),
        )
        return cls(frames, truth_xy, f"{real.name} and {SIMULATED}", eyes.simulated)


class Reference:
    """PyTorch's positions on a sample, in the shape that `manifest` has: by window, or tick by tick."""

    def __init__(
        self, checkpoint: Checkpoint, manifest: Manifest, sample: Sample, progress: Progress
    ) -> None:
        network, self.sample = checkpoint.whole or checkpoint.network, sample
        self._live, self._whole = manifest.live, checkpoint.whole is not None
        window = spec.FILTER_WINDOW if network.filter else manifest.window
        frames = torch.from_numpy(self._stream(window, network.filter is not None))
        if self._live:
            form = "sliding" if network.filter else self._live.form
            late = min(self._live.lookahead, window - 1) if network.filter else self._live.lookahead
            logits = LIVE_LOGITS[form](network, frames, window, late)
        else:
            logits = (
                network.logits(clip) for clip in clip_features(network, frames.unflatten(0, (-1, window)))
            )
        found: list[np.ndarray] = []
        with torch.inference_mode(), _peaks(network, watch=manifest.precision == "fp16") as peaks:
            for x, y in logits:
                found.append(decode(x.numpy(), y.numpy()).xy.reshape(-1, 2))
                progress("Checking against PyTorch", len(found) * len(found[0]), len(frames))
        self._frames, self.peak = frames.numpy(), max(peaks, default=None)
        self.xy = np.concatenate(found)[: len(sample.frames)]
        # Where the network has lost an eye unlike its own, far-apart bins tie, and any rounding jumps.
        errors = distances_px(self.xy, sample.truth_xy)[: sample.simulated]
        limit = (
            _TRACKED_PX
            if len(errors) < len(self.xy)
            else max(_TRACKED_PX, np.sort(errors)[:_FEWEST_TRACKED][-1])
        )
        self._counted = np.append(errors <= limit, np.ones(len(self.xy) - len(errors), bool))
        self._truth_xy = np.vstack([np.full((len(errors), 2), np.nan), sample.truth_xy[len(errors) :]])
        self.labelled = not np.isnan(self._truth_xy).all()

    @property
    def overflows_fp16(self) -> bool:
        """Known only if `manifest` is fp16's."""
        return self.peak is not None and not self.peak <= _FP16_LIMIT

    def _stream(self, window: int, filtered: bool) -> np.ndarray:
        """The sample, and what must surround it for every frame of it to be answered."""
        frames = self.sample.frames
        if not self._live:
            return frames.take(range(-(-len(frames) // window) * window), 0, mode="wrap")
        before = max(window - 1 - self._live.lookahead, 0) if filtered else 0
        return frames.take(range(-before, len(frames) + self._live.lookahead), 0, mode="wrap")

    def positions(self, runner: Runner) -> np.ndarray:
        step = runner.batch * runner.window
        calls = (self._frames[start : start + step] for start in range(0, len(self._frames), step))
        xy = np.concatenate(
            [runner.run(fill_windows(call, runner.batch, runner.window)).xy.reshape(-1, 2) for call in calls]
        )
        return xy[-len(self.xy) :] if self._live else xy[: len(self.xy)]

    def drift(self, xy: np.ndarray) -> Drift:
        distances = distances_px(xy, self.xy)[self._counted]
        return Drift(float(distances.mean()), len(distances), self.sample.name, self.peak, self._whole)

    def loss_px(self, xy: np.ndarray) -> float:
        """The growth of the mean error or, without labels, the drift."""
        if not self.labelled:
            return self.drift(xy).mean_px
        return accuracy(xy, self._truth_xy).mean_px - accuracy(self.xy, self._truth_xy).mean_px


@contextmanager
def _peaks(network: TDTracker, watch: bool) -> Iterator[list[float]]:
    """Collects the size of the values that an fp16 graph holds. A CPU run would not show their overflow."""
    peaks: list[float] = []

    def record(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        tensors = (*inputs, output) if isinstance(module, nn.Linear) else (output,)
        peaks.extend(abs(float(bound)) for tensor in tensors for bound in tensor.aminmax())

    watched = [
        m for m in network.modules() if watch and isinstance(m, nn.BatchNorm3d | nn.LayerNorm | nn.Linear)
    ]
    hooks = [module.register_forward_hook(record) for module in watched]
    try:
        yield peaks
    finally:
        for hook in hooks:
            hook.remove()
