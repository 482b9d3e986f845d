"""The live tick: its speed-up over an eager window, and its missed deadlines, with and without bursts.

It needs the machine to itself. Without --checkpoint and --data, it uses seeded weights and a simulated eye.
"""

import argparse
import contextlib
import os
import shutil
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from tdt_deploy import Data, LiveTracker, bench, export, storage
from tdt_deploy.architecture import Widths
from tdt_deploy.cli.bench import show_results
from tdt_deploy.cli.output import show_table
from tdt_deploy.dataset import Recording
from tdt_deploy.extras import is_installed
from tdt_deploy.measure.paced import count_deadlines, delays_ms
from tdt_deploy.measure.results import Paced
from tdt_deploy.measure.workload import Packet, made_up_packets
from tdt_deploy.model.checkpoint import save_checkpoint
from tdt_deploy.model.probe import probe_frames
from tdt_deploy.model.seeded import SMALL, seeded_network
from tdt_deploy.report.tables import paced_table
from tdt_deploy.runners.open import open_runner
from tdt_deploy.simulator.recordings import simulate
from tdt_deploy.spec import SLICE_US
from tdt_deploy.tracking.replay import packets

BURST_EVENTS = 120_000  # a slice; the most in 3ET+
BURST_SLICES = 12  # as long as the median blink
BURST_PERIOD_SLICES = 50


def with_bursts(recording: Recording) -> list[Packet]:
    """The recording's slices, with a run of crowded ones every half second."""
    [(_, noise)] = made_up_packets(1, BURST_EVENTS)
    noise["x"] %= recording.sensor.width
    noise["y"] %= recording.sensor.height
    slices = []
    for index, (end_us, events) in enumerate(packets(recording)):
        if index % BURST_PERIOD_SLICES >= BURST_PERIOD_SLICES - BURST_SLICES:
            burst = noise.copy()
            burst["t"] += end_us - SLICE_US
            events = np.concatenate([events, burst])
            events = events[events["t"].argsort(kind="stable")]
        slices.append((end_us, events))
    return slices


def replay(engine: str, recording: Recording, slices: list[Packet]) -> Paced:
    with open_runner(engine) as runner:
        tracker = LiveTracker(runner, sensor=recording.sensor, time_unit="us")
        list(delays_ms(tracker, slices[:10]))  # to warm up
        tracker.reset()
        return count_deadlines(delays_ms(tracker, slices))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--data", type=Path, help="one recording, to replay and score")
    parser.add_argument("--calib", type=Path, help="recordings or ranges to calibrate on")
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument(
        "--quick", action="store_true", help="a narrow network for a moment, to check the script"
    )
    arguments = parser.parse_args()
    quick = arguments.quick
    runtimes = ["onnxruntime", "openvino"] if is_installed("openvino") and not quick else ["onnxruntime"]
    checkpoint, data, calib = (
        path and path.resolve() for path in (arguments.checkpoint, arguments.data, arguments.calib)
    )

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.callback(os.chdir, Path.cwd())
        os.chdir(folder)  # so that the record holds no path of this machine
        if checkpoint:
            shutil.copy(checkpoint, eager := "eager" + checkpoint.suffix)
        else:
            save_checkpoint(seeded_network(widths=SMALL if quick else Widths()), eager := "eager.pth")
        data = data or simulate("simulated", recordings=1, seconds=1 if quick else 7)[0]
        engines = [f"{runtime}-live.onnx" for runtime in runtimes]
        for runtime, engine in zip(runtimes, engines, strict=True):
            export(
                eager,
                engine,
                precision="int8",
                runtime=runtime,
                live=True,
                calib=calib or probe_frames(100),
                max_drift=100,
            )
        pace = {"seconds": 0.1, "processes": 1, "window": 10} if quick else {}
        results = bench([eager, *engines], data=data, paced=True, **pace)
        recording = Data(data).recordings()[0]
        slices = with_bursts(recording)
        bursts = {engine: replay(engine, recording, slices) for engine in engines}

    show_results(results)
    print()
    table = paced_table(bursts)
    show_table(table.headers, table.rows, f"The same replay, with bursts of {BURST_EVENTS:,} events a slice")
    if arguments.json:
        given = {"checkpoint": checkpoint, "data": arguments.data, "calib": calib}
        flags = "".join(f" --{name} {path.name}" for name, path in given.items() if path)
        record = asdict(replace(results, command=f"python benchmarks/live.py{flags}")) | {"bursts": bursts}
        for result in record[
            "results"
        ]:  # tens of thousands of samples are too many to keep in the repository
            for latency in (result["latency_ms"], *result["tick_ms"].values()):
                del latency["samples"]
        storage.write_json(arguments.json, record)


if __name__ == "__main__":
    main()
