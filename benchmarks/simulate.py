"""How fast `simulate` writes recordings, and their statistics. Target: faster than real time on one core."""

import argparse
import tempfile
import time

import numpy as np

from tdt_deploy import Data, storage
from tdt_deploy.measure.environment import describe_environment
from tdt_deploy.simulator.recordings import simulate


def statistics(folder: str, seconds: float) -> dict[str, float]:
    recordings = Data(folder).recordings()
    counts, active = [], []
    for chunk in (chunk for recording in recordings for chunk in recording.chunks()):
        counts += chunk.event_count.tolist()
        active += (chunk.frames != 0).mean((1, 2, 3)).tolist()
    truths = [recording.truth() for recording in recordings]
    xy, closed = np.stack([8 * truth.xy for truth in truths]), np.stack([truth.closed for truth in truths])
    changes = np.flatnonzero(np.diff(np.pad(closed, ((0, 0), (1, 1))).ravel()))
    blinks_ms = 10 * (changes[1::2] - changes[::2])
    return {
        "events_median": np.median(counts),
        "events_mean": np.mean(counts),
        "events_p95": np.percentile(counts, 95),
        "active_cells": np.mean(active),
        "x_mean": xy[..., 0].mean(),
        "x_sd": xy[..., 0].std(),
        "y_mean": xy[..., 1].mean(),
        "y_sd": xy[..., 1].std(),
        "still_steps": (np.diff(xy, axis=1) == 0).all(2).mean(),
        "closed_frames": closed.mean(),
        "blinks_per_minute": 60 * len(blinks_ms) / seconds,
        "blink_median_ms": np.median(blinks_ms),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="10 s of eyes in place of 400")
    parser.add_argument("--json", metavar="F")
    arguments = parser.parse_args()
    recordings, seconds = (5, 2) if arguments.quick else (80, 5)
    with tempfile.TemporaryDirectory() as folder:
        wall, cpu = time.perf_counter(), time.process_time()
        simulate(folder, recordings, seconds)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        found = statistics(folder, recordings * seconds)
    # CPU time counts every thread, so the rate is that of one core.
    result = {"recordings": recordings, "seconds": seconds, "wall_s": wall, "cpu_s": cpu}
    result |= {"times_real_time": recordings * seconds / cpu} | found
    result = {name: round(float(value), 3) for name, value in result.items()}
    for name, value in result.items():
        print(f"{name:18} {value:g}")
    if arguments.json:
        storage.write_json(arguments.json, {"format": 1, "environment": describe_environment(), **result})


if __name__ == "__main__":
    main()
