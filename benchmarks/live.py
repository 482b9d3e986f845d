"""A live tick in int8: where its time goes, and its missed deadlines at a camera's pace, with bursts too.

It needs the machine to itself.
"""

from pathlib import Path

import numpy as np
from common import Row, Setup, run

from tdt_deploy import LiveTracker, bench, export
from tdt_deploy.dataset import Recording
from tdt_deploy.measure.paced import count_deadlines, delays_ms
from tdt_deploy.measure.workload import Packet, made_up_packets
from tdt_deploy.spec import DEMO_LIVE_NAME, DEMO_NAME, SLICE_US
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


def measure(setup: Setup) -> list[Row]:
    bundled = [DEMO_LIVE_NAME] if setup.checkpoint == DEMO_NAME else []
    checkpoints = [setup.checkpoint, *(setup.students or bundled)]
    engines = [setup.folder / f"{Path(checkpoint).stem}.onnx" for checkpoint in checkpoints]
    for checkpoint, engine in zip(checkpoints, engines, strict=True):
        export(checkpoint, engine, precision="int8", live=True, calib=setup.calib, max_drift=100)
    effort = {"seconds": 0.1, "processes": 1} if setup.quick else {}
    recording, rows = setup.data.recordings()[0], []
    slices = with_bursts(recording)
    for result in bench(engines, data=setup.data, paced=True, **effort).results:
        with LiveTracker.open(result.engine, recording.sensor, time_unit="us") as tracker:
            bursts = count_deadlines(delays_ms(tracker, slices))
        rows.append(
            {
                "network": Path(result.engine).stem,
                **{f"{stage} ms": round(latency.p50, 3) for stage, latency in result.tick_ms.items()},
                "paced delay ms": round(result.paced.delay_p50_ms, 2),
                "late ticks": f"{result.paced.missed}/{result.paced.ticks}",
                "late with bursts": f"{bursts.missed}/{bursts.ticks}",
            }
        )
    return rows


if __name__ == "__main__":
    run(__doc__, measure, students=True)
