"""A teacher and its students in int8, side by side: a call's time, and `track` on ten minutes of events.

Each runs on the CPU runtime that is the fastest for it. Windows get two threads. A live tick gets one, and
goes from events to a post-processed position. The long recording repeats the first of --data. The teacher
tracks it only in windows, which is by far its faster form.
"""

import subprocess
import sys
import time
from pathlib import Path

import h5py
from common import Row, Setup, run

from tdt_deploy import bench, export
from tdt_deploy.model.checkpoint import load_checkpoint
from tdt_deploy.runners.open import cpu_runtimes
from tdt_deploy.spec import DEMO_LIVE_NAME, SLICE_US

LONG_FRAMES = 60_000


def long_recording(setup: Setup) -> Path:
    recording, path = setup.data.recordings()[0], setup.folder / "long.h5"
    repeats = 2 if setup.quick else round(LONG_FRAMES / recording.frame_count)
    with h5py.File(recording.path) as source, h5py.File(path, "w") as target:
        events = source["events"][:]
        stored = target.create_dataset_like("events", source["events"], shape=(repeats * len(events),))
        for start in range(0, len(stored), len(events)):
            stored[start : start + len(events)] = events
            events["t"] += recording.frame_count * SLICE_US
    return path


def track_s(engine: str, recording: Path) -> float:
    start = time.perf_counter()
    command = ["track", recording, "--engine", engine, "-o", recording.with_suffix(".csv")]
    subprocess.run([sys.executable, "-m", "tdt_deploy", *command], check=True, capture_output=True)
    return time.perf_counter() - start


def side_by_side(setup: Setup, checkpoints: list[str], live: bool, recording: Path) -> list[Row]:
    runtimes = cpu_runtimes()
    shape = {"live": live, "window": setup.window, "calib": setup.calib, "max_drift": 100}
    engines = []
    for index, checkpoint in enumerate(checkpoints):
        for runtime in runtimes:
            engines.append(setup.folder / f"{index}-{live}-{runtime}.onnx")
            export(checkpoint, engines[-1], precision="int8", runtime=runtime, **shape)
    effort = {"seconds": 0.01, "processes": 1} if setup.quick else {}
    results = bench(engines, data=setup.data, threads=1 if live else 2, **effort).results
    rows, teacher_ms = [], None
    for index, checkpoint in enumerate(checkpoints):
        own = results[index * len(runtimes) :][: len(runtimes)]
        best = min(own, key=lambda result: result.latency_ms.p50)
        teacher_ms = teacher_ms or best.latency_ms.p50
        rows.append(
            {
                "network": Path(checkpoint).stem,
                "call": "live tick" if live else f"window of {setup.window}",
                "runtime": best.runtime,
                "p50 ms": float(f"{best.latency_ms.p50:.3g}"),
                "speed-up": round(teacher_ms / best.latency_ms.p50, 1),
                "track s": None if live and not index else round(track_s(best.engine, recording), 1),
            }
        )
    return rows


def measure(setup: Setup) -> list[Row]:
    recording, rows = long_recording(setup), []
    students = setup.students or [DEMO_LIVE_NAME]
    for live in (False, True):
        if alike := [one for one in students if load_checkpoint(one).network.architecture.causal == live]:
            rows += side_by_side(setup, [str(setup.checkpoint), *alike], live, recording)
    return rows


if __name__ == "__main__":
    run(__doc__, measure, students=True)
