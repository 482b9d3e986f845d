"""A recording as a camera would have delivered it."""

import itertools
from collections.abc import Iterator

import numpy as np

from tdt_deploy.dataset import Recording
from tdt_deploy.errors import BadInput
from tdt_deploy.events import clock
from tdt_deploy.spec import SLICE_US


def check_replayable(recording: Recording) -> None:
    if recording.own_slices:
        raise BadInput(f"{recording.path} is not cut into 10 ms slices of events, so it cannot be replayed.")


def packets(recording: Recording) -> Iterator[tuple[int, np.ndarray]]:
    """For each of the recording's frames, the time at which its slice ends, and its events in order.

    `LiveTracker.push` of the events, then `advance` to that time, is one tick.
    """
    check_replayable(recording)
    return itertools.islice(_every_slice(recording.events()), recording.frame_count)


def _every_slice(chunks: Iterator[np.ndarray]) -> Iterator[tuple[int, np.ndarray]]:
    held = next(chunks)
    end_us = int(held["t"].min())
    for chunk in itertools.chain(chunks, [None]):
        if chunk is not None:  # as bytes: NumPy would copy a field at a time
            held = np.concatenate([held.view(np.uint8), chunk.view(np.uint8)]).view(held.dtype)
        held = held.take(held["t"].argsort(kind="stable"))
        t_us, start = held["t"].copy(), 0
        while chunk is None or end_us + SLICE_US <= t_us[-1] - clock.MAX_DISORDER_US:
            end_us += SLICE_US
            stop = int(t_us.searchsorted(end_us))
            yield end_us, held[start:stop]
            start = stop
        held = held[start:]
