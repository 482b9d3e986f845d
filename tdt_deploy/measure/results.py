"""What `bench` measures, as its JSON file holds it."""

import math
from dataclasses import dataclass, field

import numpy as np

from tdt_deploy import storage
from tdt_deploy.errors import BadInput
from tdt_deploy.files import PathLike
from tdt_deploy.measure.environment import Environment
from tdt_deploy.measure.quality import Quality
from tdt_deploy.measure.timing import Latency
from tdt_deploy.metrics import Accuracy
from tdt_deploy.runners.base import Device

FORMAT = 1


@dataclass(frozen=True)
class Paced:
    """A replay at the sensor's pace. A position is due one slice after its slice has ended."""

    ticks: int
    missed: int
    delay_p50_ms: float  # from the end of a slice to its tick's end
    delay_p99_ms: float
    delay_max_ms: float
    core_share: float | None = None  # the CPU time of all its threads, over the time of the replay


@dataclass(frozen=True)
class LayerTime:
    name: str
    ms: float  # of one call
    multiply_adds: int | None = None  # for one frame


@dataclass(frozen=True)
class Profile:
    call_ms: float  # with no profiler, in the same process and just before
    layers: list[LayerTime]

    @property
    def total_ms(self) -> float:
        return sum(layer.ms for layer in self.layers)


@dataclass(frozen=True, kw_only=True)
class Setup:
    """How an engine ran."""

    engine: str
    runtime: str
    device: Device
    precision: str
    window: int
    batch: int
    threads: int
    lookahead: int | None = None  # set for a live engine only

    @property
    def live(self) -> bool:
        return self.lookahead is not None

    @property
    def shape(self) -> str:
        return f"live +{self.lookahead}" if self.live else f"{self.batch}×{self.window}"

    @property
    def processor(self) -> str:
        return f"cpu ×{self.threads}" if self.device == "cpu" else self.device

    @property
    def frames_per_call(self) -> int:
        return self.window * self.batch


@dataclass(frozen=True, kw_only=True)
class EngineResult(Setup):
    speedup: float | None = None  # over the first engine
    speedup_interval: tuple[float, float] | None = None  # at 95%
    frame_ms: float | None = None
    frames_per_s: float | None = None
    load_s: float | None = None
    peak_memory_mib: float | None = None
    accuracy: Accuracy | None = None
    accuracy_on_arrival: Accuracy | None = None  # live: against where the eye is when the answer comes
    accuracy_by_recording: dict[str, Accuracy] = field(default_factory=dict)
    postprocessed: Quality | None = None
    scored_on_calibration: bool = False
    drift_px: float | None = None
    paced: Paced | None = None
    profile: Profile | None = None
    notes: list[str] = field(default_factory=list)
    process_calls: list[int] = field(default_factory=list)  # each process's share of the samples, in order
    latency_ms: Latency  # host frames to host positions; for a live engine, events to position
    device_ms: Latency | None = None
    tick_ms: dict[str, Latency] = field(default_factory=dict)  # live: framing, network, decoding

    def process_samples_ms(self) -> list[np.ndarray]:
        return np.split(self.latency_ms.samples, np.cumsum(self.process_calls[:-1], dtype=int))

    def process_medians_ms(self) -> list[float]:
        return [float(np.median(part)) for part in self.process_samples_ms()]

    def speedup_over(self, reference: "EngineResult") -> float:
        """Per frame between window engines. With a live one, per call: the cost of one fresh position."""
        per_call = reference.latency_ms.p50 / self.latency_ms.p50
        if self.live or reference.live:
            return per_call
        return per_call * self.frames_per_call / reference.frames_per_call


@dataclass(frozen=True)
class Check:
    """One limit of a budget, held against one engine."""

    engine: str
    limit: str
    measured: str  # for a limit that was skipped, the reason
    met: bool | None  # None where the limit is for other hardware


@dataclass(frozen=True, kw_only=True)
class Results:
    format: int = FORMAT
    command: str = ""
    environment: Environment
    recordings: dict[str, str] = field(default_factory=dict)  # name → fingerprint of what was scored
    notes: list[str] = field(default_factory=list)
    budget: list[Check] = field(default_factory=list)
    results: list[EngineResult]

    @property
    def broken(self) -> list[Check]:
        return [check for check in self.budget if check.met is False]


def read_results(path: PathLike) -> Results:
    results = storage.read_json(path, Results, FORMAT, "results file")
    for result in results.results:
        samples, calls = result.latency_ms.samples, result.process_calls or [len(result.latency_ms.samples)]
        if min(calls) < 1 or sum(calls) != len(samples) or not all(0 < ms < math.inf for ms in samples):
            raise BadInput(
                f"The results file {path} is damaged: the latency samples of {result.engine} are missing or "
                "not positive. Run bench again."
            )
    if not results.results:
        raise BadInput(f"The results file {path} holds no engine. Run bench again.")
    return results
