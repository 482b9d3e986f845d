"""Hold an exported graph against the PyTorch network that it came from."""

import itertools
import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from tdt_deploy.convert.selection import spread
from tdt_deploy.dataset import Data, Recording
from tdt_deploy.files import write_atomic
from tdt_deploy.manifest import Drift, Manifest
from tdt_deploy.metrics import drift_px
from tdt_deploy.model.live import carried_logits, clip_features, sliding_logits
from tdt_deploy.model.network import TDTracker, decode
from tdt_deploy.runners.base import Runner
from tdt_deploy.runners.open import open_runner
from tdt_deploy.simulator.recordings import simulate
from tdt_deploy.spec import DEFAULT_WINDOW, Progress, Representation

REAL_FRAMES = 600
_LIVE_TICKS = 150
_RECORDINGS = 6


def real_frames(recordings: Sequence[Recording], representation: Representation) -> np.ndarray:
    """A few seconds of a few recordings, end to end."""
    recordings = spread(recordings, _RECORDINGS)
    count = math.ceil(REAL_FRAMES / DEFAULT_WINDOW / len(recordings))
    samples = (recording.sample(count, DEFAULT_WINDOW, representation) for recording in recordings)
    return np.concatenate([slices.frames for _, slices in itertools.chain(*samples)])


@contextmanager
def open_graph(graph: bytes, manifest: Manifest) -> Iterator[Runner]:
    """A graph on its own runtime or, for TensorRT's, which may have no GPU here, on ONNX Runtime."""
    with tempfile.TemporaryDirectory(prefix="tdt-deploy-") as folder:
        path = Path(folder, "graph.onnx")
        write_atomic(path, graph)
        with open_runner(f"onnxruntime:{path}" if manifest.runtime == "tensorrt" else path) as runner:
            yield runner


@torch.inference_mode()
def measure_drift(
    network: TDTracker,
    graph: bytes,
    manifest: Manifest,
    frames: np.ndarray,
    measured_on: str,
    progress: Progress,
) -> Drift:
    with open_graph(graph, manifest) as runner, _peaks(network, watch=manifest.precision == "fp16") as peaks:
        positions = _by_window if manifest.lookahead is None else _by_tick
        got, wanted = positions(network, runner, manifest, frames, progress)
    return Drift(drift_px(got, wanted), len(got), measured_on, max(peaks, default=None))


def _by_window(
    network: TDTracker, runner: Runner, manifest: Manifest, frames: np.ndarray, progress: Progress
) -> tuple[np.ndarray, np.ndarray]:
    calls = max(len(frames) // (manifest.batch * manifest.window), 1)
    frames = np.resize(frames, (calls, *runner.signature.frames.shape))
    got, wanted = [runner.run(call).xy for call in frames], []
    for done, features in enumerate(clip_features(network, torch.from_numpy(frames).flatten(0, 1))):
        progress("Checking against PyTorch", done, calls * manifest.batch)
        wanted.append(decode(*network.logits(features))[0].numpy())
    return np.concatenate(got).reshape(-1, 2), np.concatenate(wanted).reshape(-1, 2)


def _by_tick(
    network: TDTracker, runner: Runner, manifest: Manifest, frames: np.ndarray, progress: Progress
) -> tuple[np.ndarray, np.ndarray]:
    lookahead = manifest.lookahead or 0
    count = min(len(frames), _LIVE_TICKS) + (manifest.window - 1 if manifest.variant.filter else lookahead)
    frames = np.resize(frames, (count, *frames.shape[1:]))
    reference = carried_logits if manifest.form.scan == "carried" else sliding_logits
    wanted = []
    for done, (x, y) in enumerate(reference(network, torch.tensor(frames), manifest.window, lookahead)):
        progress("Checking against PyTorch", done, _LIVE_TICKS)
        wanted.append(decode(x[None, None], y[None, None])[0][0, 0].numpy())
    got = [runner.run(frame[None, None]).xy[0, 0] for frame in frames]
    return np.array(got[-len(wanted) :]), np.array(wanted)


def simulated_frames(representation: Representation) -> np.ndarray:
    """For want of recordings. On frames with no eye in them, far-apart bins tie and drift means little."""
    with tempfile.TemporaryDirectory(prefix="tdt-deploy-") as folder:
        simulate(folder, recordings=3, seconds=1)
        return real_frames(Data(folder).recordings(), representation)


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
