"""Two eyes at 100 Hz from one thread, paced as cameras would: the share of a core, and missed deadlines.

It needs the machine to itself. Reading the recording is not counted, and waking for each slice is.
"""

import time

import numpy as np
from common import Row, Setup, run

from tdt_deploy import LiveTracker, export
from tdt_deploy.measure.paced import DEADLINE_MS
from tdt_deploy.spec import SLICE_US
from tdt_deploy.tracking.replay import packets

TICKS = 3_000


def measure(setup: Setup) -> list[Row]:
    engine = setup.folder / "live.onnx"
    export(setup.checkpoint, engine, precision="int8", live=True, calib=setup.calib, max_drift=100)
    recording = setup.data.recordings()[0]
    slices, delays_ms = list(packets(recording)), []
    with (
        LiveTracker.open(engine, recording.sensor, time_unit="us") as left,
        LiveTracker.open(engine, recording.sensor, time_unit="us") as right,
    ):
        start, start_cpu = time.perf_counter(), time.process_time()
        for tick in range(len(slices) if setup.quick else TICKS):
            end_us, events = slices[tick % len(slices)]
            arrival = start + (tick + 1) * SLICE_US / 1e6
            time.sleep(max(arrival - time.perf_counter(), 0))
            for eye in (left, right):
                if tick % len(slices) == 0:
                    eye.reset()
                eye.push(events)
                eye.advance(end_us)
            delays_ms.append((time.perf_counter() - arrival) * 1e3)
        share = (time.process_time() - start_cpu) / (time.perf_counter() - start)
    p50, p99 = np.percentile(delays_ms, [50, 99]).round(2).tolist()
    missed = sum(delay > DEADLINE_MS for delay in delays_ms)
    row = {"% of one core": round(100 * share, 1), "both answered, p50 ms": p50, "p99 ms": p99}
    return [row | {"missed deadlines": f"{missed} of {len(delays_ms):,}"}]


if __name__ == "__main__":
    run(__doc__, measure)
