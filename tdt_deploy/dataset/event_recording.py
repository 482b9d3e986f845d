"""A file of events with its labels: the sensor, the unit of time and the length are settled here."""

import bisect
import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from tdt_deploy.dataset.labels import Truth, fit_labels, read_labels
from tdt_deploy.dataset.options import ReadOptions
from tdt_deploy.dataset.recording import CHUNK_FRAMES, Recording
from tdt_deploy.dataset.sampling import Survey
from tdt_deploy.errors import BadInput
from tdt_deploy.events import clock
from tdt_deploy.events.formats import open_events, reading
from tdt_deploy.events.frames import Events, Slices
from tdt_deploy.events.sensor import SENSOR_3ET, TELLING_EVENTS, Sensor, fills
from tdt_deploy.events.slicer import Slicer
from tdt_deploy.events.source import ALL, CHUNK_EVENTS, EventSource
from tdt_deploy.spec import SLICE_US, Representation

EVENT_DTYPE = np.dtype([("t", np.int64), ("x", np.uint16), ("y", np.uint16), ("p", np.bool_)])
_SURVEY_EVENTS = 2048
_SEEK_EVENTS = 4096  # how near a search comes to the event that it looks for


@dataclass(frozen=True)
class _Span:
    first_us: int
    last_us: int
    survey_us: np.ndarray  # the times of evenly spaced events, if the file cannot seek


class EventRecording(Recording):
    def __init__(self, name: str, path: Path, labels: Path | None, options: ReadOptions) -> None:
        super().__init__(name, path)
        self._labels, self._options = labels, options

    def files(self) -> list[Path]:
        return [self.path, self._labels] if self._labels else [self.path]

    @cached_property
    def sensor(self) -> Sensor:
        options, source = self._options, self._source
        with reading(self.path):
            if options.sensor and source.size and tuple(options.sensor) != source.size:
                raise BadInput("It states a {}x{} sensor. Leave out --sensor.".format(*source.size))
            width, height = options.sensor or source.size or self._usual_size()
            if not options.stretch:
                crop = "--crop {middle[2]}x{middle[3]}+{middle[0]}+{middle[1]}"
                Sensor(width, height, options.crop, stretch=True).check_shape(crop, "--stretch")
            return Sensor(width, height, options.crop, options.stretch)

    @property
    def frame_count(self) -> int:
        return self._length[0]

    @property
    def label_stride(self) -> int:
        return self._length[1]

    @property
    def own_slices(self) -> bool:
        return self._edges is not None

    def notes(self) -> list[str]:
        if self.label_stride == 1:
            return []
        return [f"{self.name} is labelled at 20 Hz, so only one frame in {self.label_stride} has truth."]

    def chunks(self, representation: Representation = "binary_map") -> Iterator[Slices]:
        return self._frames(ALL, self.frame_count, self._edges, representation)

    def _frames(
        self, rows: slice, count: int, edges: np.ndarray | None, representation: Representation
    ) -> Iterator[Slices]:
        """`count` frames from those events: between `edges`, or from the recording's start."""
        left, slicer = count, Slicer(representation, edges)
        with reading(self.path):
            for events in itertools.chain(clock.in_order(self._on_grid(rows, edges)), [None]):
                if events is None:
                    slicer.close(count)
                else:
                    slicer.push(events, self._span.first_us)
                if slicer.late_events:
                    raise BadInput("Its events are too far out of order. Sort them by time.")
                while left and slicer.ready:
                    slices = slicer.take(min(left, CHUNK_FRAMES))
                    left -= len(slices)
                    yield slices

    def _survey(self) -> Survey:
        t_us = self._span.survey_us
        if self._source.count is not None:
            with reading(self.path):
                t_us = np.concatenate(
                    [*self._times(slice(0, None, -(-self._source.count // _SURVEY_EVENTS)))]
                )
        t_us = np.sort(np.append(t_us, self._span.last_us))
        if self._edges is None:
            return Survey((t_us - self._span.first_us) / SLICE_US, np.arange(len(t_us)))
        return Survey(self._edges.searchsorted(t_us), np.arange(len(t_us)))

    def _windows_at(self, starts: list[int], window: int, representation: Representation) -> Iterator[Slices]:
        if self._source.count is None:
            yield from self._windows_in_order(starts, window, representation)
            return
        marks = range(0, self._source.count, _SEEK_EVENTS)
        time_at = cache(lambda row: next(self._times(slice(row, row + 1))).item())
        for start in starts:
            frames = np.arange(start, min(start + window, self.frame_count) + 1)
            edges = self._span.first_us + frames * SLICE_US if self._edges is None else self._edges[frames]
            # Events may be out of order, so only those beyond a margin are known to lie outside.
            with reading(self.path):
                low = bisect.bisect_left(marks, edges[0] - clock.MAX_DISORDER_US, key=time_at)
                high = bisect.bisect_left(marks, edges[-1] + clock.MAX_DISORDER_US, key=time_at)
            rows = slice(max(low - 1, 0) * _SEEK_EVENTS, high * _SEEK_EVENTS)
            yield Slices.join(list(self._frames(rows, len(edges) - 1, edges, representation)))

    def _windows_in_order(
        self, starts: list[int], window: int, representation: Representation
    ) -> Iterator[Slices]:
        """`_windows_at` in one pass, for a file that cannot seek."""
        waiting, parts, end = deque(starts), [], 0
        for chunk in self.chunks(representation):
            first, end = end, end + len(chunk)
            while waiting[0] < end:
                stop = min(waiting[0] + window, self.frame_count)
                parts.append(chunk[max(waiting[0] - first, 0) : stop - first])
                if stop > end:
                    break
                yield Slices.join(parts)
                parts = []
                waiting.popleft()
                if not waiting:
                    return

    def events(self) -> Iterator[np.ndarray]:
        with reading(self.path):
            for t, x, y, p in self._source.read(ALL):
                t_us = clock.microseconds(t, self._unit)
                self.sensor.events(t_us, x, y, p)  # for its checks: the cast below would hide a wild value
                packet = np.empty(len(t), EVENT_DTYPE)
                packet["t"], packet["x"], packet["y"], packet["p"] = t_us, x, y, p == 1
                yield packet

    def truth(self) -> Truth | None:
        if self._labels is None:
            return None
        # SEET's labels are in 640×480 units, though its sensor is smaller.
        sensor = self.sensor if self._edges is None else self.sensor.resized(SENSOR_3ET)
        labels = read_labels(self._labels, sensor, self._options.label_units)
        if labels is None:
            return None
        frames, stride = self._length
        truth = Truth(np.full((frames, 2), np.nan), np.zeros(frames, bool))
        rows = len(truth.closed[::stride])
        truth.xy[::stride], truth.closed[::stride] = labels.xy[:rows], labels.closed[:rows]
        return truth

    @cached_property
    def _source(self) -> EventSource:
        source = open_events(self.path, self._options.columns)
        if source.time_unit and self._options.time_unit not in (None, source.time_unit):
            raise BadInput(
                f"{self.path} states that its times are in {source.time_unit}. Leave out --time-unit."
            )
        return source

    @property
    def _unit(self) -> clock.TimeUnit | None:
        return self._options.time_unit or self._source.time_unit

    def _times(self, rows: slice) -> Iterator[np.ndarray]:
        return (clock.microseconds(chunk.t, self._unit) for chunk in self._source.read(rows))

    def _on_grid(self, rows: slice, edges: np.ndarray | None) -> Iterator[Events]:
        for t, x, y, p in self._source.read(rows):
            events = self.sensor.events(clock.microseconds(t, self._unit), x, y, p)
            if edges is not None:
                events = events[(events.t_us >= edges[0]) & (events.t_us < edges[-1])]
            yield events

    def _usual_size(self) -> tuple[int, int]:
        """That of the data set whose layout the file has, if the events bear it out."""
        usual, width, height, seen = self._source.usual_size, 0.0, 0.0, 0
        for _, x, y, _ in self._source.read(ALL):
            width, height = max(width, float(x.max()) + 1), max(height, float(y.max()) + 1)
            if usual and fills(usual, width, height):
                break
            if (seen := seen + len(x)) >= TELLING_EVENTS:
                usual = None
                break
        if usual is None:
            raise BadInput(
                f"It does not state its sensor's size (its first events need at least {width:g}x{height:g}). "
                "Give --sensor WxH."
            )
        return usual

    @cached_property
    def _edges(self) -> np.ndarray | None:
        if self._source.edges is None:
            return None
        with reading(self.path):
            edges = clock.microseconds(self._source.edges, self._unit)
            clock.check_steps(edges, None, 0, clock.MAX_SILENCE_US)
            if edges[0] > self._span.last_us or edges[-1] <= self._span.first_us:
                raise BadInput("Its frame_ts and its events share no time. Give both the same unit.")
        return edges

    @cached_property
    def _span(self) -> _Span:
        """From the file's two ends or, if it can only be read in order, from all of it."""
        source, unit = self._source, self._unit
        with reading(self.path):
            times = self._times(ALL)
            head = next(times, None)
            if head is None:
                raise BadInput("It holds no events.")
            first_us, last_us, count = int(head.min()), int(head.max()), len(head)
            if source.count is not None and source.count > 2 * CHUNK_EVENTS:
                count = source.count - CHUNK_EVENTS
                times = self._times(slice(count, None))
            tail, step = head, -(-len(head) // _SURVEY_EVENTS)
            survey_us = head[::step].copy()
            for tail in times:
                first_us, last_us = min(first_us, int(tail.min())), max(last_us, int(tail.max()))
                survey_us = np.append(survey_us, tail[-count % step :: step])
                while len(survey_us) > 2 * _SURVEY_EVENTS:
                    survey_us, step = survey_us[::2], 2 * step
                count += len(tail)
                if last_us - first_us > clock.MAX_SPAN_US:
                    break
            if unit is None:
                clock.check_rate(head, count, last_us - first_us, source.usual_size is not None)
            if last_us - first_us > clock.MAX_SPAN_US:
                raise BadInput(
                    f"Its timestamps run from {first_us} to {last_us} µs, past the limit of "
                    f"{clock.MAX_SPAN_US / 3.6e9:g} hours. Remove the wild timestamp"
                    f"{'' if source.time_unit else ', or check --time-unit'}."
                )
            for t_us in (head, tail):  # a wild value here would set the length
                clock.check_steps(t_us, None, clock.MAX_DISORDER_US, clock.MAX_SILENCE_US)
        return _Span(first_us, last_us, survey_us)

    @cached_property
    def _length(self) -> tuple[int, int]:
        """Frames, and frames per label."""
        if self._edges is None:
            slices = (self._span.last_us - self._span.first_us) // SLICE_US + 1
        else:
            slices = len(self._edges) - 1
        if self._labels is None:
            return slices, 1
        frames, stride = fit_labels(self._labels, slices)
        return frames if self._edges is None else min(frames, slices), stride
