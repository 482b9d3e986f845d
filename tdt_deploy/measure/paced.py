"""A live engine fed at the sensor's own pace, against the deadline of the next slice."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from tdt_deploy.dataset import Recording
from tdt_deploy.measure.results import Paced
from tdt_deploy.measure.timing import Clock
from tdt_deploy.measure.workload import Packet
from tdt_deploy.runners.base import Runner
from tdt_deploy.spec import SLICE_US, Progress
from tdt_deploy.tracking.live import LiveTracker
from tdt_deploy.tracking.replay import packets

DEADLINE_MS = SLICE_US / 1e3
_READ_AHEAD = 1_000  # slices. The clock stops while the file is read, since a camera has no file.


def delays_ms(
    tracker: LiveTracker,
    slices: Sequence[Packet],
    clock: Clock = time.perf_counter,
    sleep: Callable[[float], None] = time.sleep,
) -> Iterator[float]:
    """For each slice, from its end to its tick's end. A slow tick makes the next ones wait.

    A slice's events all arrive at its end, which is the worst case.
    """
    start, first_us = clock(), slices[0][0]
    for end_us, events in slices:
        arrival = start + (end_us - first_us + SLICE_US) / 1e6
        sleep(max(arrival - clock(), 0))
        tracker.push(events)
        tracker.advance(end_us)
        yield (clock() - arrival) * 1e3


def count_deadlines(delays: Iterable[float], core_share: float | None = None) -> Paced:
    values = np.fromiter(delays, float)
    p50, p99, longest = np.percentile(values, [50, 99, 100]).round(4).tolist()
    return Paced(len(values), int((values > DEADLINE_MS).sum()), p50, p99, longest, core_share)


def replay_recordings(runner: Runner, recordings: Sequence[Recording], progress: Progress) -> Paced:
    delays: list[float] = []
    cpu_s = wall_s = 0.0
    total = sum(recording.frame_count for recording in recordings)
    for recording in recordings:
        tracker, slices = LiveTracker(runner, sensor=recording.sensor, time_unit="us"), packets(recording)
        while block := list(itertools.islice(slices, _READ_AHEAD)):
            progress(f"Replaying {recording.name}", len(delays), total)
            cpu_start, wall_start = time.process_time(), time.perf_counter()
            delays += delays_ms(tracker, block)
            cpu_s += time.process_time() - cpu_start
            wall_s += time.perf_counter() - wall_start
    return count_deadlines(delays, round(cpu_s / wall_s, 4))
