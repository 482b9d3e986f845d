"""The framing rule, for recordings and live streams alike: which events make which frame, and when."""

from typing import Any

import numpy as np

from tdt_deploy.errors import BadInput
from tdt_deploy.events.arrays import ascends
from tdt_deploy.events.frames import NO_EVENTS, Events, Slices, build_frames
from tdt_deploy.spec import SLICE_US, Representation

MAX_SLICE_EVENTS = 2_000_000


class Slicer:
    """Cuts a stream into half-open slices: 10 ms each from the first event, or between the given `edges`.

    A slice closes when an event or `advance` passes its end. An event for a closed slice is late, and is
    dropped. That depends only on the order of the events, never on how they were split between calls.
    """

    def __init__(self, representation: Representation, edges: np.ndarray | None = None) -> None:
        self.late_events = 0
        self._representation, self._edges = representation, edges
        self._origin_us = None if edges is None else int(edges[0])
        self._pending: list[Events] = []  # those of slice `_taken` and later
        self._in_order = True  # if not, they still come slice by slice
        self._taken = 0
        self._open = 0
        self._open_events = 0

    @property
    def ready(self) -> int:
        """Slices that are closed and not yet taken."""
        return self._open - self._taken

    def push(self, events: Events, start_us: int) -> None:
        """Takes all of the events or, if it raises, none. Slices count from the first call's `start_us`."""
        origin_us = start_us if self._origin_us is None else self._origin_us
        t_us = events.t_us
        if not len(t_us):
            self._origin_us = origin_us
            return
        first, last = int(self._index(t_us.item(0), origin_us)), int(self._index(t_us.item(-1), origin_us))
        crowded = self._open_events + len(t_us) > MAX_SLICE_EVENTS
        if first < self._open or crowded or not ascends(t_us):
            index = self._index(t_us, origin_us)
            newest = np.maximum.accumulate(np.maximum(index, self._open))
            on_time = index == newest
            if crowded:
                self._refuse_crowding(index[on_time])
            events, last = events[on_time], int(newest[-1])
            self.late_events += len(t_us) - len(events)
            t_us, self._in_order = events.t_us, False
        elif self._pending and t_us.item(0) < self._pending[-1].t_us.item(-1):
            self._in_order = False
        self._origin_us = origin_us
        self.close(last)
        if len(t_us):
            self._pending.append(events)
            self._open_events += len(t_us) - int(t_us.searchsorted(self._edge(last)))

    def advance(self, t_us: int) -> None:
        """Close the slices that end at or before `t_us`. Time starts with the first event."""
        if self._origin_us is not None:
            self.close(int(self._index(t_us, self._origin_us)))

    def close(self, total: int | None = None) -> None:
        """Close the first `total` slices of the stream: by default, all up to the last event's."""
        if total is None:
            total = self._open + 1 if self._open_events else self._open
        if total > self._open:
            self._open, self._open_events = total, 0

    def take(self, limit: int) -> Slices:
        """Frames for the oldest ready slices."""
        stop = min(self._taken + limit, self._open)
        edges = [self._edge(index) for index in range(self._taken, stop + 1)]
        events = Events.join(self._pending or [NO_EVENTS])
        if not self._in_order:
            events, self._in_order = events.in_order(), True
        slices = build_frames(events, edges, self._representation)
        used = sum(slices.event_count.tolist())  # the oldest, since none is before the first edge
        self._pending, self._taken = [events[used:]] if used < len(events.t_us) else [], stop
        return slices

    def skip_silence(self) -> int:
        """Drop the empty ready slices at the front, except the last of them. Returns how many went."""
        assert self._origin_us is not None
        busy = int(self._index(self._pending[0].t_us[0], self._origin_us)) if self._pending else self._open
        skipped = max(busy - 1 - self._taken, 0)
        self._taken += skipped
        return skipped

    def _index(self, t_us: np.ndarray | int, origin_us: int) -> Any:
        if self._edges is None:
            return (t_us - origin_us) // SLICE_US
        return self._edges.searchsorted(t_us, "right") - 1

    def _edge(self, index: int) -> int:
        if self._edges is None:
            return index * SLICE_US + (self._origin_us or 0)
        return self._edges.item(index)

    def _refuse_crowding(self, index: np.ndarray) -> None:
        slices, counts = np.unique(index, return_counts=True)
        counts[slices == self._open] += self._open_events
        if (counts > MAX_SLICE_EVENTS).any():
            raise BadInput(
                f"One slice has more than {MAX_SLICE_EVENTS:,} events, which is past the limit. "
                "Check that the timestamps advance, and their unit."
            )
