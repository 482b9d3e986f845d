"""A camera's packets in, a position every 10 ms out."""

import logging
from collections import deque
from dataclasses import dataclass
from time import perf_counter
from typing import get_args

import numpy as np

from tdt_deploy import spec
from tdt_deploy.errors import BadInput
from tdt_deploy.events import clock
from tdt_deploy.events.sensor import SENSOR_3ET, Sensor
from tdt_deploy.events.slicer import Slicer
from tdt_deploy.events.source import columns_of
from tdt_deploy.files import PathLike
from tdt_deploy.postprocess.stream import Postprocessor, check_choice
from tdt_deploy.runners.base import Runner, RunOptions
from tdt_deploy.runners.open import open_runner
from tdt_deploy.tracking.assumptions import Assumptions
from tdt_deploy.tracking.sharing import Stream

MAX_LATENESS_US = 1_000_000
STAGES = ("framing", "network", "decoding")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Position:
    t_us: int  # the start of the slice that it answers, on the camera's clock
    x: float  # on the 80×60 grid
    y: float
    sensor_x: float
    sensor_y: float
    confidence: float
    blink: bool  # the lid is shut
    valid: bool  # an eye has been found, and is still there


class LiveTracker:
    """Runs a live engine on one stream of events at a time, from one thread.

    A call that raises `BadInput` changes nothing, so the stream can go on. With no `sensor` or `time_unit`,
    it takes 640×480 and microseconds, and raises as soon as the events show otherwise.
    """

    def __init__(
        self,
        runner: Runner,
        sensor: Sensor | tuple[int, int] | None = None,
        postprocess: bool = True,
        time_unit: clock.TimeUnit | None = None,
    ) -> None:
        if runner.lookahead is None:
            raise BadInput(f"{runner.path} is not a live engine. Make one with: tdt-deploy export --live")
        check_choice(postprocess)
        if isinstance(postprocess, str):
            raise BadInput(
                "The paper's rule reads ahead, so it is for whole recordings: use Tracker.track, or "
                "postprocess=True."
            )
        if time_unit not in (None, *get_args(clock.TimeUnit)):
            raise BadInput(f"time_unit is {time_unit!r}. Choose from: {', '.join(get_args(clock.TimeUnit))}.")
        self.runner, self.lookahead = runner, runner.lookahead
        self.sensor = sensor if isinstance(sensor, Sensor) else Sensor(*sensor) if sensor else SENSOR_3ET
        self._unit: clock.TimeUnit = time_unit or "us"
        self._assumed = Assumptions(self.sensor, size=sensor is None, unit=time_unit is None)
        self._closed = False
        self._postprocessed = postprocess
        frame = (1, 1, *spec.frame_shape(runner.representation))
        self._empty = np.zeros(frame, spec.frame_dtype(runner.representation))
        # A runtime's first call is slow: keep it out of the stream.
        Postprocessor(runner.representation)(self._empty, *Stream(runner).logits(self._empty))
        self.reset()

    @classmethod
    def open(
        cls,
        engine: PathLike,
        sensor: Sensor | tuple[int, int] | None = None,
        postprocess: bool = True,
        options: RunOptions = RunOptions(),
        time_unit: clock.TimeUnit | None = None,
    ) -> "LiveTracker":
        runner = open_runner(engine, options)
        try:
            return cls(runner, sensor, postprocess, time_unit)
        except BaseException:
            runner.close()
            raise

    def reset(self) -> None:
        """Start another stream, whose clock may be another."""
        self._stream, self._assumptions = Stream(self.runner), self._assumed
        self.ticks = 0  # calls of the network in this stream
        self.stage_ms = dict.fromkeys(STAGES, 0.0)  # where the last push, advance or flush spent its time
        self._slicer = Slicer(self.runner.representation)
        self._postprocessor = Postprocessor(self.runner.representation)
        self._unanswered: deque[tuple[int, np.ndarray]] = deque()  # each slice's start and frame
        self._newest_us: int | None = None
        self._silent_ticks = 0
        self._ended = False

    @property
    def late_events(self) -> int:
        """Events of this stream that were dropped, because their slice had already become a frame."""
        return self._slicer.late_events

    def push(self, events: np.ndarray) -> list[Position]:
        """Take a structured array of t, x, y and p. Returns the positions that are now ready."""
        self._begin()
        late = self.late_events
        try:
            if not isinstance(events, np.ndarray):
                raise BadInput(f"It is a {type(events).__name__}, not a structured array of t, x, y and p.")
            t, x, y, p = columns_of(np.atleast_1d(events))
            if len(t):
                if t.dtype.kind == "f" and self._assumed.unit:
                    raise BadInput("Its timestamps are floats. Give whole microseconds, or pass time_unit.")
                t_us = clock.microseconds(t, self._unit)
                on_grid, assumptions = self.sensor.events(t_us, x, y, p), self._assumptions.after(t_us, x, y)
                newest_us = clock.check_steps(t_us, self._newest_us, MAX_LATENESS_US, clock.MAX_SPAN_US)
                self._slicer.push(on_grid, int(t_us[0]))
                self._newest_us, self._assumptions = newest_us, assumptions
        except BadInput as error:
            raise BadInput(f"The packet was refused. {error}") from None
        if self.late_events and not late:
            _log.warning(
                "Dropped events that came after their slice had closed. See LiveTracker.late_events."
            )
        return self._run_ready()

    def advance(self, t_us: int) -> list[Position]:
        """Say that no event before `t_us` is still to come. Before the first event, this does nothing."""
        self._begin()
        if self._newest_us is not None:
            if not t_us <= self._newest_us + clock.MAX_SPAN_US:
                raise BadInput(
                    f"Cannot advance from {self._newest_us} to {t_us} µs, which is past the limit of "
                    f"{clock.MAX_SPAN_US / 3.6e9:g} hours. Give a time on the events' clock."
                )
            self._newest_us = int(max(t_us, self._newest_us))
            self._slicer.advance(self._newest_us)
        return self._run_ready()

    def flush(self) -> list[Position]:
        """End the stream: answer the unfinished slice, and those that were waiting for their lookahead."""
        if self._ended:
            return []
        self._begin()
        self._assumptions.check(ended=True)
        self._ended = True
        self._slicer.close()
        positions = self._run_ready()
        while self._unanswered:
            positions += self._tick(self._empty)
        return positions

    def _run_ready(self) -> list[Position]:
        positions = []
        while self._slicer.ready:
            if self._silent_ticks >= self.runner.memory_frames and (skipped := self._slicer.skip_silence()):
                # The slices that wait for an answer are empty too, and stand in for the last ones skipped.
                self._unanswered = deque(
                    (t + skipped * spec.SLICE_US, frame) for t, frame in self._unanswered
                )
                self._postprocessor.pass_silence(skipped)
            slices = self._slicer.take(1)
            self._silent_ticks = 0 if slices.event_count.item() else self._silent_ticks + 1
            frame = slices.frames[None]
            self._unanswered.append((slices.t_us.item(), frame))
            positions += self._tick(frame)
        self._lap("framing")
        return positions

    def _tick(self, frames: np.ndarray) -> list[Position]:
        self._lap("framing")
        logits = self._stream.logits(frames)
        self._lap("network")
        self.ticks += 1
        if self.ticks <= self.lookahead:
            return []
        t_us, frame = self._unanswered.popleft()
        xy, network_xy, confidence, blink, valid = self._postprocessor(frame, *logits)
        x, y = (xy if self._postprocessed else network_xy).ravel().tolist()
        position = Position(
            t_us, x, y, *self.sensor.from_grid(x, y), confidence.item(), blink.item(), valid.item()
        )
        self._lap("decoding")
        return [position]

    def _begin(self) -> None:
        if self._closed:
            raise BadInput("This tracker is closed. Open another.")
        self._stream.check()
        if self._ended:
            raise BadInput("This stream was ended by flush(). Call reset() to start another.")
        self.stage_ms = dict.fromkeys(STAGES, 0.0)
        self._lap_start = perf_counter()

    def _lap(self, stage: str) -> None:
        now = perf_counter()
        self.stage_ms[stage] += (now - self._lap_start) * 1e3
        self._lap_start = now

    def close(self) -> None:
        self._closed = True
        self.runner.close()

    def __enter__(self) -> "LiveTracker":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
