"""How often `compare` is right: trials on int8 exports whose true verdict is known.

It needs the machine to itself. Trials add up in the --json file, so a run can stop (--minutes) and go on.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from onnx.helper import make_node
from scipy.optimize import brentq

from tdt_deploy import Data, Tracker, storage
from tdt_deploy.cli.output import show_table
from tdt_deploy.measure.environment import Environment, describe_environment
from tdt_deploy.measure.timing import time_turn
from tdt_deploy.measure.workload import Windows
from tdt_deploy.metrics import accuracy
from tdt_deploy.workflows.compare import compare

FORMAT = 1
THREADS = 2
EXTRA_WORK = 0.15
LOSS_PX = 0.5
BURSTS = """
import random, time
while True:
    end = time.perf_counter() + random.uniform(0.05, 0.5)
    while time.perf_counter() < end:
        pass
    time.sleep(random.uniform(0.05, 0.5))
"""


@dataclass(frozen=True)
class Case:
    base: str
    new: str
    trials: int
    bursts: bool = False
    scored: bool = False


CASES = {
    "itself, quiet": Case("plain", "plain", 20),
    "15% more work, quiet": Case("plain", "heavy", 20),
    "itself, bursts of load": Case("plain", "plain", 20, bursts=True),
    "faster, 0.5 px worse": Case("heavy", "shifted", 1, scored=True),
}


@dataclass(frozen=True)
class Trial:
    case: str
    verdict: str
    ratio: float
    loss_px: float | None
    processes: int
    seconds: float


@dataclass(frozen=True)
class Record:
    format: int
    environment: Environment
    runtime: str
    window: int
    overhead_us: float  # of the harness, on a call of 1 ms
    trials: list[Trial] = field(default_factory=list)


def rewire(model: onnx.ModelProto, output: str) -> str:
    """Free an output's name for a new last node, and return the name that its old value now has."""
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [f"old_{name}" if name == output else name for name in names]
    return f"old_{output}"


def constant(name: str, values: np.ndarray) -> onnx.NodeProto:
    return make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(values))


def with_extra_work(model: onnx.ModelProto, short: onnx.ModelProto, frames: int) -> onnx.ModelProto:
    """`model`, which also runs the whole network over its first few `frames` again, with the same answers."""
    extra = onnx.compose.add_prefix(short, "extra_").graph
    confidence = rewire(model, "confidence")
    model.graph.initializer.extend(extra.initializer)
    model.graph.node.extend(
        [
            *(
                constant(name, np.int64([n]))
                for name, n in (("cut_from", 0), ("cut_to", frames), ("cut_axis", 1))
            ),
            make_node("Slice", ["frames", "cut_from", "cut_to", "cut_axis"], ["extra_frames"]),
            *extra.node,
            # A ceiling that no confidence reaches, and that no optimiser can know to be idle.
            make_node("ReduceMax", ["extra_confidence"], ["extra_peak"]),
            constant("most", np.float32([2])),
            make_node("Add", ["extra_peak", "most"], ["ceiling"]),
            make_node("Min", [confidence, "ceiling"], ["confidence"]),
        ]
    )
    return model


def make_engines(folder: Path, runtime: str, window: int, quick: bool) -> None:
    from tdt_deploy import export
    from tdt_deploy.architecture import Widths
    from tdt_deploy.model.checkpoint import save_checkpoint
    from tdt_deploy.model.probe import probe_frames
    from tdt_deploy.model.seeded import SMALL, seeded_network
    from tdt_deploy.simulator.recordings import simulate

    checkpoint, plain, extra_frames = folder / "seeded.pth", folder / "plain.onnx", round(EXTRA_WORK * window)
    save_checkpoint(seeded_network(widths=SMALL if quick else Widths()), checkpoint)
    for path, frames in ((plain, window), (folder / "short.onnx", extra_frames)):
        export(
            checkpoint,
            path,
            precision="int8",
            runtime=runtime,
            window=frames,
            calib=probe_frames(window),
            max_drift=100,
        )
    onnx.save(
        with_extra_work(onnx.load(plain), onnx.load(folder / "short.onnx"), extra_frames),
        folder / "heavy.onnx",
    )

    simulate(folder / "data", recordings=1, seconds=2)
    [recording] = Data(folder / "data").recordings()
    with Tracker.open(plain) as tracker:
        xy, truth_xy = tracker.track(recording).network_xy, recording.truth().xy
    wanted_px = accuracy(xy, truth_xy).mean_px + LOSS_PX
    shift = brentq(lambda x: accuracy(np.add(xy, [x, 0]), truth_xy).mean_px - wanted_px, 0, 1_000)
    model = onnx.load(plain)
    old = rewire(model, "xy")
    model.graph.node.extend(
        [constant("shift", np.float32([shift, 0])), make_node("Add", [old, "shift"], ["xy"])]
    )
    onnx.save(model, folder / "shifted.onnx")


def overhead_us() -> float:
    """What the harness reports for a call of 1 ms, beyond what that call measures of itself."""
    own_ms = []

    def spin(frames: np.ndarray) -> None:
        start = time.perf_counter()
        while (elapsed := time.perf_counter() - start) < 1e-3:
            pass
        own_ms.append(elapsed * 1e3)

    runner = SimpleNamespace(run=spin, batch=1, window=1, representation="binary_map", device_ms=None)
    work = Windows(runner, None)
    reported_ms = time_turn(work.call, 0.3, work.after).latency_ms
    return round(1e3 * float(np.median(np.subtract(reported_ms, own_ms[-len(reported_ms) :]))), 2)


@contextmanager
def bursts_of_load() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", BURSTS]) as process:
        try:
            yield
        finally:
            process.kill()


def run_trial(name: str, folder: Path, quick: bool) -> Trial:
    case, start = CASES[name], time.perf_counter()
    with bursts_of_load() if case.bursts else nullcontext():
        comparison = compare(
            folder / f"{case.base}.onnx",
            folder / f"{case.new}.onnx",
            data=folder / "data" if case.scored else None,
            threads=THREADS,
            **({"seconds": 0} if quick else {}),
        )
    [finding] = comparison.findings
    seconds = round(time.perf_counter() - start, 1)
    return Trial(
        name,
        comparison.verdict,
        round(finding.ratio.estimate, 4),
        finding.loss_px,
        finding.ratio.processes,
        seconds,
    )


def show(record: Record) -> None:
    verdicts, rows = ["pass", "inconclusive", "regression"], []
    for name in CASES:
        if trials := [trial for trial in record.trials if trial.case == name]:
            counts, seconds = Counter(trial.verdict for trial in trials), [trial.seconds for trial in trials]
            change = statistics.median(trial.ratio for trial in trials) - 1
            figures = [f"{change:+.1%}", f"{statistics.median(seconds):.1f}", f"{max(seconds):.1f}"]
            rows.append([name, str(len(trials)), *(str(counts[verdict]) for verdict in verdicts), *figures])
    show_table(["case", "trials", *verdicts, "median change", "median s", "longest s"], rows)
    print(f"The harness adds {record.overhead_us} µs to a call of 1 ms.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runtime", choices=["onnxruntime", "openvino"], default="onnxruntime")
    parser.add_argument("--engines", type=Path, metavar="FOLDER", help="keep the exports here between runs")
    parser.add_argument("--minutes", type=float, default=60, help="start no trial after this long")
    parser.add_argument("--json", type=Path, metavar="FILE", help="the trials so far; new ones are added")
    parser.add_argument(
        "--quick", action="store_true", help="one trial with a narrow network, to check the script"
    )
    arguments = parser.parse_args()
    window, deadline = 20 if arguments.quick else 100, time.perf_counter() + 60 * arguments.minutes
    record = Record(FORMAT, describe_environment(), arguments.runtime, window, overhead_us())
    if arguments.json and arguments.json.exists():
        fresh, record = record, storage.read_json(arguments.json, Record, FORMAT, "record of trials")
        if (record.environment, record.runtime, record.window) != (
            fresh.environment,
            fresh.runtime,
            fresh.window,
        ):
            sys.exit(f"{arguments.json} holds trials of another machine or engine. Delete it to start again.")

    done = Counter(trial.case for trial in record.trials)
    # The cases take turns, so that each meets the machine at all times of the run.
    waiting = [name for n in range(20) for name, case in CASES.items() if done[name] <= n < case.trials]
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.engines or Path(scratch)) / f"{arguments.runtime}-{window}"
        if not (folder / "shifted.onnx").exists():
            make_engines(folder, arguments.runtime, window, arguments.quick)
        for name in list(CASES)[-1:] if arguments.quick else waiting:
            if time.perf_counter() > deadline:
                break
            record.trials.append(run_trial(name, folder, arguments.quick))
            print(record.trials[-1], flush=True)
            if arguments.json:
                storage.write_json(arguments.json, record)
    show(record)
    if arguments.quick and record.trials[-1].verdict != "regression":
        sys.exit("An engine that is 0.5 px worse was not called a regression.")


if __name__ == "__main__":
    main()
