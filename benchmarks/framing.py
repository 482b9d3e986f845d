"""Events to frames on one core, from memory and from a file, and what a live tick costs besides its network.

Rates are in M events/s. Exits with 1 if binary maps fall under 20, or a burst takes over half of its 10 ms.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from typing import get_args

import h5py
import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from common import report
from recordings import make_events
from stand_in import StandIn

from tdt_deploy import Data, LiveTracker
from tdt_deploy.dataset.recording import CHUNK_FRAMES
from tdt_deploy.events import clock
from tdt_deploy.events.sensor import SENSOR_3ET
from tdt_deploy.events.slicer import Slicer
from tdt_deploy.events.source import CHUNK_EVENTS, columns_of
from tdt_deploy.spec import SLICE_US, Representation

TARGET_EVENTS_PER_S = 20e6
MAX_BURST_MS = 5
EVENTS_PER_SLICE = {"median": 1_000, "mean": 4_000, "burst": 120_000}  # as in 3ET+


def events_per_s(events, sensor, representation, repeats):
    """All that a recording goes through once it is read: checks, the grid, ordering, slicing and frames."""

    def on_grid():
        for start in range(0, len(events), CHUNK_EVENTS):
            t, x, y, p = columns_of(events[start : start + CHUNK_EVENTS])
            yield sensor.events(clock.microseconds(t, None), x, y, p)

    seconds = []
    for _ in range(repeats):
        start, slicer, framed = time.perf_counter(), Slicer(representation), 0
        for chunk in clock.in_order(on_grid()):
            slicer.push(chunk, int(events["t"][0]))
            while slicer.ready:
                framed += slicer.take(CHUNK_FRAMES).event_count.sum()
        seconds.append((time.perf_counter() - start) / framed)
    return 1 / float(np.median(seconds))


def file_events_per_s(events, repeats):
    """Reading and binary maps, from a file that is compressed as 3ET+'s are."""
    with tempfile.TemporaryDirectory() as folder:
        with h5py.File(Path(folder, "a.h5"), "w") as file:
            file.create_dataset("events", data=events, chunks=(1400,), compression="gzip")
        (recording,) = Data(folder, time_unit="us").recordings()
        recording.check()
        seconds = []
        for _ in range(repeats):
            start = time.perf_counter()
            framed = sum(slices.event_count.sum() for slices in recording.chunks())
            seconds.append((time.perf_counter() - start) / framed)
    return 1 / float(np.median(seconds))


def tick_ms(events, per_slice, repeats):
    """The median of framing plus decoding, for one packet a slice."""
    tracker, samples = LiveTracker(StandIn(lookahead=0)), []
    for _ in range(repeats):
        tracker.reset()
        for tick, packet in enumerate(events.reshape(-1, per_slice), 1):
            start = time.perf_counter()
            tracker.push(packet)
            tracker.advance(tick * SLICE_US)
            samples.append((time.perf_counter() - start) * 1e3 - tracker.stage_ms["network"])
    return float(np.median(samples))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="also time these recordings, each read into memory first")
    parser.add_argument("--quick", action="store_true", help="a short run, whose timings are not judged")
    parser.add_argument("--json", help="write the result here")
    args = parser.parse_args()
    total, repeats = (240_000, 1) if args.quick else (4_800_000, 5)

    cases = {
        f"{count:,}": (make_events(total // count, per_slice=count), SENSOR_3ET, count)
        for count in EVENTS_PER_SLICE.values()
    }
    for recording in Data(args.data).recordings() if args.data else ():
        cases[recording.name] = (np.concatenate(list(recording.events())), recording.sensor, None)
    rows, missed = [], []
    for name, (events, sensor, per_slice) in cases.items():
        rates = {kind: events_per_s(events, sensor, kind, repeats) for kind in get_args(Representation)}
        rates["from gzip"] = file_events_per_s(events, repeats)
        tick = round(tick_ms(events, per_slice, repeats), 3) if per_slice else None
        rows.append(
            {"events a slice": name, **{k: round(rate / 1e6) for k, rate in rates.items()}, "tick ms": tick}
        )
        if rates["binary_map"] < TARGET_EVENTS_PER_S or (tick or 0) > MAX_BURST_MS:
            missed.append(name)
    report(rows, args.json)
    if missed and not args.quick:
        sys.exit(f"Missed the target: {', '.join(missed)}")


if __name__ == "__main__":
    main()
