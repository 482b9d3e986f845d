"""Time and memory over long inputs: `track` on 10 and 100 minutes, and an hour of a live stream.

A stand-in takes the model's place, so that what grows, if anything does, is ours. Exits with 1 on growth.
"""

import argparse
import math
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import h5py
import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from common import report
from recordings import make_events, pupil_path
from stand_in import StandIn

from tdt_deploy import LiveTracker
from tdt_deploy.measure.environment import peak_memory_mib
from tdt_deploy.spec import SLICE_US
from tdt_deploy.workflows.track import track

BLOCK = 1_000  # slices; a long input repeats them
DTYPE = [("t", "u8"), ("x", "u2"), ("y", "u2"), ("p", "u1")]
MAX_PEAK_MIB = 1024
MAX_GROWTH = 1.2  # of peak memory, of time per frame, and of a tick
MAX_LIVE_GROWTH_MIB = 1


def blocks(frames, per_slice):
    events = make_events(BLOCK, per_slice=per_slice).astype(DTYPE)
    for _ in range(frames // BLOCK):
        yield events
        events["t"] += BLOCK * SLICE_US


def write_long_recording(folder, frames, per_slice):
    folder.mkdir()
    with h5py.File(folder / f"{folder.name}.h5", "w") as file:
        dataset = file.create_dataset("events", (frames * per_slice,), DTYPE)
        for index, events in enumerate(blocks(frames, per_slice)):
            dataset[index * len(events) : (index + 1) * len(events)] = events
    np.savetxt(folder / "label.txt", pupil_path(frames), "(%d, %d, 0)")


def run_track(folder):
    start = time.perf_counter()
    with mock.patch("tdt_deploy.tracking.tracker.open_runner", return_value=StandIn()):
        done = track(folder, "stand-in", folder.with_suffix(".csv"))
    return {
        "frames": done.rows,
        "seconds": round(time.perf_counter() - start, 2),
        "peak_mib": peak_memory_mib(),
    }


def run_live(ticks, engine):
    tracker = LiveTracker.open(engine) if engine else LiveTracker(StandIn(lookahead=0))
    tick_ms, sizes_mib, finite = np.ones(ticks), [], 0
    for index, events in enumerate(blocks(ticks, 1_000)):
        for tick, packet in enumerate(events.reshape(BLOCK, -1), index * BLOCK):
            start = time.perf_counter()
            positions = tracker.push(packet) + tracker.advance((tick + 1) * SLICE_US)
            tick_ms[tick] = (time.perf_counter() - start) * 1e3
            finite += sum(math.isfinite(p.x + p.y + p.confidence) for p in positions)
        sizes_mib.append(resident_mib())
    finite += sum(math.isfinite(p.x + p.y + p.confidence) for p in tracker.flush())
    return {
        "engine": Path(engine).name if engine else "stand-in",
        "ticks": ticks,
        "finite_positions": finite,
        "tick_p50_ms_by_tenth": np.median(tick_ms.reshape(10, -1), 1).round(4).tolist(),
        "resident_mib": {"after_10_s": sizes_mib[0], "at_end": sizes_mib[-1]},
    }


def resident_mib():
    """Now, on Linux. The peak would hide growth that stays below what starting up took."""
    status = Path("/proc/self/status")
    return (
        round(int(status.read_text().partition("VmRSS:")[2].split()[0]) / 1024, 1)
        if status.exists()
        else None
    )


def in_fresh_process(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def failures(short, long, live):
    ticks, (first_mib, last_mib) = live["tick_p50_ms_by_tenth"], live["resident_mib"].values()
    checks = {
        "time per frame grows": long["seconds"] / long["frames"]
        > MAX_GROWTH * short["seconds"] / short["frames"],
        "a tick grows": ticks[-1] > MAX_GROWTH * ticks[0],
        "positions are missing or not finite": live["finite_positions"] != live["ticks"],
    }
    if long["peak_mib"] is not None:
        checks["track's memory grows"] = long["peak_mib"] > min(MAX_PEAK_MIB, MAX_GROWTH * short["peak_mib"])
        checks["live memory grows"] = last_mib - first_mib > MAX_LIVE_GROWTH_MIB
    return [name for name, failed in checks.items() if failed]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", help="a live engine for the stream, in place of the stand-in")
    parser.add_argument("--events-per-slice", type=int, default=100, help="in the recordings; 13 bytes each")
    parser.add_argument("--quick", action="store_true", help="a short run, whose growth is not judged")
    parser.add_argument("--json", help="write the result here")
    args = parser.parse_args()
    lengths, ticks = ((1_000, 2_000), 2_000) if args.quick else ((60_000, 600_000), 360_000)

    tracks = []
    for frames in lengths:
        with tempfile.TemporaryDirectory() as scratch:
            write_long_recording(Path(scratch, "long"), frames, args.events_per_slice)
            tracks.append(in_fresh_process(run_track, Path(scratch, "long")))
    live = in_fresh_process(run_live, ticks, args.engine)
    rows = [
        {
            "run": f"track, {track['frames'] / 6000:.3g} min",
            "µs a frame": f"{1e6 * track['seconds'] / track['frames']:.0f}",
            "MiB": f"{track['peak_mib'] or 0:.0f}",
        }
        for track in tracks
    ]
    first_ms, *_, last_ms = live["tick_p50_ms_by_tenth"]
    rows.append(
        {
            "run": f"{live['engine']}, {ticks / 6000:.3g} min, start → end",
            "µs a frame": f"{1e3 * first_ms:.0f} → {1e3 * last_ms:.0f}",
            "MiB": " → ".join(f"{mib or 0:.0f}" for mib in live["resident_mib"].values()),
        }
    )
    report(rows, args.json)
    if not args.quick and (failed := failures(*tracks, live)):
        sys.exit(f"Missed the target: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
