"""One run of `bench`: several engines, each in a few fresh processes, timed in turns and then scored."""

import math
import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, fields, replace
from functools import partial

import numpy as np

from tdt_deploy.errors import BadInput
from tdt_deploy.measure.process import EngineProcess, Loaded, load_engines
from tdt_deploy.measure.profile import median_profile
from tdt_deploy.measure.results import EngineResult, Paced, Profile, Setup
from tdt_deploy.measure.scoring import Tracks, Truths
from tdt_deploy.measure.timing import FEWEST_CALLS, Latency, Turn, catch_up, interleave, samples_of
from tdt_deploy.metrics import drift_px
from tdt_deploy.runners.base import RunOptions
from tdt_deploy.spec import Progress
from tdt_deploy.tracking.tracker import Track


@dataclass
class Measured:
    """All that one engine's processes have reported."""

    engine: str
    options: RunOptions  # that open it again as it ran
    loads: list[Loaded] = field(default_factory=list)
    peaks_mib: list[float | None] = field(default_factory=list)
    turns: list[list[Turn]] = field(default_factory=list)  # by process
    tracks: Sequence[Track] = ()  # by recording
    profiles: list[Profile] = field(default_factory=list)  # by process
    paced: Paced | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def network_xy(self) -> Tracks:
        return [track.network_xy for track in self.tracks]


@dataclass(frozen=True)
class Schedule:
    seconds: float  # of timing for each engine, shared between its processes
    processes: int  # which run one after another
    paced: bool
    profile: bool


def measure_engines(
    engines: Sequence[str], options: RunOptions, truths: Truths | None, schedule: Schedule, progress: Progress
) -> list[Measured]:
    processes, seconds = schedule.processes, schedule.seconds * len(engines) / schedule.processes
    measured = [Measured(engine, options) for engine in engines]
    data = truths.data if truths else None

    def timing_progress(done: int, share: float) -> None:
        progress("Timing", done + share, processes)

    for done in range(processes):
        progress("Loading", done, processes)
        with ExitStack() as stack:
            running = [stack.enter_context(EngineProcess(engine)) for engine in engines]
            loads = load_engines(running, options)
            if schedule.paced and not any(loaded.live for loaded in loads):
                raise BadInput(
                    "--paced replays a recording through a live engine, and none is given. Export "
                    "one with --live."
                )
            peaks_mib = [process.warm_up(data) for process in running]
            takers = [process.turn for process in running]
            turns = interleave(takers, seconds, partial(timing_progress, done))
            catch_up(takers, turns, math.ceil(FEWEST_CALLS / processes), seconds)
            for own, process, loaded, peak_mib, own_turns in zip(
                measured, running, loads, peaks_mib, turns, strict=True
            ):
                own.options = replace(options, window=loaded.window, batch=loaded.batch, device=loaded.device)
                own.loads.append(loaded)
                own.peaks_mib.append(peak_mib)
                own.turns.append(own_turns)
                own.notes = process.notes()
                if data and done == processes - 1:
                    own.tracks = process.track_fully(data, progress)
                    own.paced = process.replay(data, progress) if schedule.paced and loaded.live else None
                if schedule.profile:
                    progress("Profiling", done, processes)
                    own.profiles += process.profile(data)
    return measured


def engine_result(name: str, own: Measured, first: Measured, truths: Truths | None) -> EngineResult:
    loaded, turns = own.loads[0], [turn for process in own.turns for turn in process]
    latency = Latency.of(samples_of(turns))
    parts = {
        part: Latency.of(ms for turn in turns for ms in turn.parts_ms[part]) for part in turns[0].parts_ms
    }
    frame_ms = latency.p50 / loaded.frames_per_call
    on_arrival = (
        truths.score(own.network_xy, loaded.lookahead) if truths and loaded.lookahead is not None else None
    )
    calibration_notes = truths.calibration_notes(loaded.calibrated_on) if truths else []
    setup = {part.name: getattr(loaded, part.name) for part in fields(Setup)}
    setup["engine"] = name
    return EngineResult(
        **setup,
        frame_ms=frame_ms,
        frames_per_s=1e3 / frame_ms,
        load_s=statistics.median(load.load_s for load in own.loads),
        peak_memory_mib=max(filter(None, own.peaks_mib), default=None),
        accuracy=truths.score(own.network_xy) if truths else None,
        accuracy_on_arrival=on_arrival,
        accuracy_by_recording=truths.score_each(own.network_xy) if truths else {},
        postprocessed=truths.score_postprocessed(own.tracks) if truths else None,
        scored_on_calibration=bool(calibration_notes),
        drift_px=drift_px(np.concatenate(own.network_xy), np.concatenate(first.network_xy))
        if truths
        else None,
        paced=own.paced,
        profile=median_profile(own.profiles) if own.profiles else None,
        notes=own.notes + calibration_notes,
        process_calls=[len(samples_of(process)) for process in own.turns],
        latency_ms=latency,
        device_ms=parts.pop("device", None),
        tick_ms=parts,
    )
