"""The interface that every runtime sits behind."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from threading import RLock
from typing import ClassVar, TypeVar, get_args

import numpy as np

from tdt_deploy import spec
from tdt_deploy.cpus import available_cpus
from tdt_deploy.decoding import Positions, decode
from tdt_deploy.errors import BadInput
from tdt_deploy.manifest import Manifest
from tdt_deploy.model.weights import Origin
from tdt_deploy.runners.profilers.calls import TimedCall
from tdt_deploy.runners.signature import LOGITS, POSITIONS, Signature
from tdt_deploy.runtimes import Device
from tdt_deploy.spec import CheckpointOptions, Variant

R = TypeVar("R", bound="Runner")


@dataclass(frozen=True)
class RunOptions(CheckpointOptions):
    """None leaves the choice to the engine. `window` and `batch` shape only engines with no fixed shape."""

    window: int | None = None
    batch: int | None = None
    device: Device | None = None
    threads: int | None = None

    def __post_init__(self) -> None:
        for name in ("window", "batch", "threads"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise BadInput(f"--{name} is {value}. Give 1 or more.")
        if (self.threads or 0) > spec.MAX_THREADS:
            raise BadInput(f"--threads is {self.threads}, past the limit of {spec.MAX_THREADS}.")
        if self.device not in (None, *get_args(Device)):
            raise BadInput(f"The device is {self.device!r}. Choose cpu or cuda.")

    def refuse_checkpoint_options(self) -> None:
        """For a run with no checkpoint, in which they would seem to have an effect."""
        if self.without or self.weights or self.ignore_unknown:
            raise BadInput(
                "--without, --weights and --ignore-unknown say how to read a checkpoint, and no engine here "
                "is one. Give them to export."
            )


class Runner(ABC):
    """One loaded engine with fixed shapes. Use it as a context manager, from one thread at a time.

    A live engine takes one frame a call and keeps its state here between calls.
    """

    runtime: ClassVar[str]
    device: Device = "cpu"
    device_ms: float | None = None  # GPU time of the last call, without transfers, where it is known
    closed = False

    def __init__(
        self,
        path: Path,
        signature: Signature,
        options: RunOptions,
        manifest: Manifest | None = None,
        variant: Variant | None = None,
        origin: Origin | None = None,
    ) -> None:
        self.path, self.signature, self.manifest = path, signature, manifest
        self.variant = manifest.variant if manifest else variant
        self.origin = Origin(manifest.checkpoint_sha256, manifest.weights) if manifest else origin
        self.representation = self.variant.representation if self.variant else signature.representation
        self._logit_names = [signature.names[name] for name in LOGITS]
        self.architecture = manifest.network if manifest else None
        self.batch, self.window = signature.frames.shape[:2]
        live = manifest.live if manifest else None
        self.lookahead = live.lookahead if live else None  # None unless live
        self.memory_frames = live.memory_frames if live else 0  # how far back live state reaches
        self.precision: str = manifest.precision if manifest else "unknown"
        # A tick is too short to share out: further threads cost more of a core than they save of the time.
        self.threads = options.threads or (1 if live else available_cpus())
        self.notes: list[str] = []  # what a reader of this engine's figures should know
        self.lock = RLock()  # for callers that share it among threads
        self.streams = 0  # begun so far. The last one owns a live engine's state

    @abstractmethod
    def _execute(self, frames: np.ndarray, outputs: Sequence[str]) -> list[np.ndarray]:
        """Run once on frames that fit the signature. The arrays may be overwritten by the next call."""

    def _reset(self) -> None:  # noqa: B027
        """For a runtime that runs live steps."""

    def _close(self) -> None:  # noqa: B027
        """For a runtime that holds more than Python frees. It may be called twice."""

    def reset(self) -> None:
        """Return a live engine's state to zeros."""
        self.check_open()
        self._reset()

    def close(self) -> None:
        """Free what the engine holds. Safe to call twice."""
        self.closed = True
        self._close()

    def check_open(self) -> None:
        if self.closed:
            raise BadInput(f"{self.path} was closed. Open it again.")

    def run(self, frames: np.ndarray) -> Positions:
        """Host frames (B, T, C, 60, 80) to host positions. This is the call whose latency we report."""
        if not self.signature.decodes:
            return decode(*self.logits(frames))
        xy, confidence = self._execute(self._fit(frames), POSITIONS)
        return Positions(xy.copy(), confidence.copy())

    def logits(self, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Like `run`, but the logits for x (B, T, 80) and y (B, T, 60)."""
        x, y = self._execute(self._fit(frames), self._logit_names)
        return x.astype(np.float32), y.astype(np.float32)

    def profile(self, call: TimedCall, count: int) -> dict[str, float]:
        """Each node's ms, from `count` calls under the runtime's profiler. Later calls may be slower."""
        return {}

    def _fit(self, frames: np.ndarray) -> np.ndarray:
        self.check_open()
        wanted = self.signature.frames
        if frames.dtype == wanted.dtype and frames.shape == wanted.shape and frames.flags.c_contiguous:
            return frames
        if frames.dtype == np.uint8 and wanted.dtype.kind == "f":
            frames = np.divide(frames, spec.CODE_SCALE, dtype=np.float32)
        if frames.shape != wanted.shape or frames.dtype.kind != wanted.dtype.kind:
            raise BadInput(f"{self.path} takes {wanted}, not {frames.dtype} {frames.shape}.")
        return np.ascontiguousarray(frames, wanted.dtype)

    def __enter__(self: R) -> R:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
