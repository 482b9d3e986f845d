"""What an engine is given while it is timed."""

import itertools

import numpy as np

from tdt_deploy.dataset import Data, Recording
from tdt_deploy.dataset.event_recording import EVENT_DTYPE
from tdt_deploy.events.sensor import SENSOR_3ET
from tdt_deploy.model.probe import probe_frames
from tdt_deploy.runners.base import Runner
from tdt_deploy.spec import SLICE_US
from tdt_deploy.tracking.live import LiveTracker
from tdt_deploy.tracking.replay import packets
from tdt_deploy.tracking.tracker import fill_windows

Packet = tuple[int, np.ndarray]  # the time at which a slice ends, and its events

MEDIAN_EVENTS = 1_016  # in a slice of 3ET+
_FRAMES = 1_000  # of the first recording, which the timed calls go round


class Windows:
    """Host frames to host positions."""

    def __init__(self, runner: Runner, recording: Recording | None) -> None:
        count = runner.batch * runner.window
        if recording is None:
            inputs = [np.concatenate([probe_frames(runner.window, runner.representation)] * runner.batch)]
        else:
            windows = itertools.islice(recording.windows(count, runner.representation), -(-_FRAMES // count))
            inputs = [slices.frames for slices in windows]
        self._runner = runner
        self._inputs = itertools.cycle(
            [fill_windows(frames, runner.batch, runner.window) for frames in inputs]
        )
        self._frames = next(self._inputs)

    def call(self) -> object:
        return self._runner.run(self._frames)

    def after(self) -> dict[str, float]:
        self._frames = next(self._inputs)
        return _device_part(self._runner)


class Ticks:
    """One slice's events to a position, through a live engine."""

    def __init__(self, runner: Runner, recording: Recording | None) -> None:
        if recording and recording.own_slices:
            runner.notes.append(
                f"{recording.name} has no 10 ms slices of events, so ticks were timed on noise."
            )
            recording = None
        self._runner = runner
        self._tracker = LiveTracker(
            runner, sensor=recording.sensor if recording else SENSOR_3ET, time_unit="us"
        )
        self._packets = (
            list(itertools.islice(packets(recording), _FRAMES)) if recording else made_up_packets(200)
        )
        self._next = 0
        self._push_ms: dict[str, float] = {}

    def call(self) -> object:
        end_us, events = self._packets[self._next]
        self._tracker.push(events)
        self._push_ms = self._tracker.stage_ms
        return self._tracker.advance(end_us)

    def after(self) -> dict[str, float]:
        parts = {name: ms + self._push_ms[name] for name, ms in self._tracker.stage_ms.items()}
        self._next = (self._next + 1) % len(self._packets)
        if not self._next:
            self._tracker.reset()
        return parts | _device_part(self._runner)


def _device_part(runner: Runner) -> dict[str, float]:
    return {} if runner.device_ms is None else {"device": runner.device_ms}


def workload(runner: Runner, data: Data | None) -> Windows | Ticks:
    """`call` is what is timed. `after` gets the next call ready, and gives the last one's parts in ms."""
    return (Windows if runner.lookahead is None else Ticks)(runner, data.recordings()[0] if data else None)


def made_up_packets(count: int, events_per_slice: int = MEDIAN_EVENTS) -> list[Packet]:
    """Noise all over a 640×480 sensor, from time 0."""
    random = np.random.default_rng(0)
    events = np.empty((count, events_per_slice), EVENT_DTYPE)
    events["t"] = np.arange(events.size).reshape(events.shape) * SLICE_US // events_per_slice
    for name, bound in (("x", SENSOR_3ET.width), ("y", SENSOR_3ET.height), ("p", 2)):
        events[name] = random.integers(bound, size=events.shape)
    return [((index + 1) * SLICE_US, row) for index, row in enumerate(events)]
