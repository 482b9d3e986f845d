"""How often `compare` is right: trials on int8 exports whose true verdict is known.

It needs the machine to itself. Trials add up in the --json file, so a run can stop (--minutes) and go on.
"""

import argparse
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
from common import Row, report
from onnx.helper import make_node

from tdt_deploy import bench, compare, export, simulate, storage
from tdt_deploy.measure.environment import Environment, describe_environment

FORMAT = 1
TRIALS = 20
EXTRA_WORK = 0.15
FORMS = {"window": "the paper's int8 window", "live": "a student's int8 live step"}
LOADS = {
    "quiet": None,
    "bursts of load": """
import random, time
while True:
    end = time.perf_counter() + random.uniform(0.05, 0.5)
    while time.perf_counter() < end:
        pass
    time.sleep(random.uniform(0.05, 0.5))
""",
    "steady load": "while True: pass",
}
NEW = {"plain": "the same", "heavy": "15% slower"}
CASES = list(itertools.product(FORMS, NEW, LOADS))


@dataclass(frozen=True)
class Trial:
    case: tuple[str, str, str]
    verdict: str
    ratio: float
    processes: int
    seconds: float


@dataclass(frozen=True)
class Record:
    format: int
    environment: Environment
    runtime: str
    rows: list[dict] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)


def rewire(model: onnx.ModelProto, output: str) -> str:
    """Free an output's name for a new last node, and return the name that its old value now has."""
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [f"old_{name}" if name == output else name for name in names]
    return f"old_{output}"


def constant(name: str, values: np.ndarray) -> onnx.NodeProto:
    return make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(values))


def with_extra_work(model: onnx.ModelProto, nodes: list[onnx.NodeProto], result: str) -> onnx.ModelProto:
    """`model`, which also computes `result`, of 0 or more, and gives the same answers."""
    confidence = rewire(model, "confidence")
    model.graph.node.extend(
        [
            *nodes,
            # A ceiling that no confidence reaches, and that no optimiser can know to be idle.
            make_node("ReduceMax", [result], ["extra_peak"], keepdims=0),
            constant("most", np.float32([2])),
            make_node("Add", ["extra_peak", "most"], ["ceiling"]),
            make_node("Min", [confidence, "ceiling"], ["confidence"]),
        ]
    )
    return model


def make_windows(folder: Path, runtime: str, quick: bool) -> None:
    """The heavy one runs the whole network again, over 15% of the frames."""
    checkpoint, window = "demo-live" if quick else "demo", 20 if quick else 100
    extra_frames = round(EXTRA_WORK * window)
    for name, frames in (("window-plain", window), ("short", extra_frames)):
        shape = {"window": frames, "calib": folder / "eyes", "max_drift": 100}
        export(checkpoint, folder / f"{name}.onnx", precision="int8", runtime=runtime, **shape)
    model = onnx.load(folder / "window-plain.onnx")
    extra = onnx.compose.add_prefix(onnx.load(folder / "short.onnx"), "extra_").graph
    model.graph.initializer.extend(extra.initializer)
    cut = {"cut_from": 0, "cut_to": extra_frames, "cut_axis": 1}
    nodes = [constant(name, np.int64([n])) for name, n in cut.items()]
    nodes += [make_node("Slice", ["frames", *cut], ["extra_frames"]), *extra.node]
    onnx.save(with_extra_work(model, nodes, "extra_confidence"), folder / "window-heavy.onnx")


def make_steps(folder: Path, runtime: str) -> None:
    """The heavy one has a chain of matrix products, as long as it takes to add 15% to a tick here."""
    plain, heavy, length = folder / "live-plain.onnx", folder / "live-heavy.onnx", 20
    export(
        "demo-live", plain, precision="int8", runtime=runtime, live=True, calib=folder / "eyes", max_drift=9
    )
    for measuring in (True, True, False):
        nodes = [constant("mix", np.eye(80, dtype=np.float32)), make_node("Relu", ["logits_x"], ["link_0"])]
        for n in range(length):
            nodes += [make_node("MatMul", [f"link_{n}", "mix"], [f"mixed_{n}"])]
            nodes += [make_node("Relu", [f"mixed_{n}"], [f"link_{n + 1}"])]
        onnx.save(with_extra_work(onnx.load(plain), nodes, f"link_{length}"), heavy)
        if measuring:
            before, after = (
                r.latency_ms.p50 for r in bench([plain, heavy], seconds=0.5, processes=1).results
            )
            length = max(round(length * EXTRA_WORK / max(after / before - 1, 0.03)), 1)


@contextmanager
def beside(load: str | None) -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", load or ""]) as process:
        try:
            yield
        finally:
            process.kill()


def run_trial(case: tuple[str, str, str], folder: Path, effort: dict[str, float]) -> Trial:
    (form, new, load), start = case, time.perf_counter()
    with beside(LOADS[load]):
        [finding] = compare(folder / f"{form}-plain.onnx", folder / f"{form}-{new}.onnx", **effort).findings
    seconds = round(time.perf_counter() - start, 1)
    return Trial(case, finding.verdict, round(finding.ratio.estimate, 4), finding.ratio.processes, seconds)


def summarise(trials: list[Trial]) -> Iterator[Row]:
    for form, new in dict.fromkeys(case[:2] for case in CASES):
        if own := [trial for trial in trials if trial.case[:2] == (form, new)]:
            counts = Counter(trial.verdict for trial in own)
            yield {
                "engine": FORMS[form],
                "NEW is": NEW[new],
                **{verdict: counts[verdict] for verdict in ("pass", "inconclusive", "regression")},
                "median change": f"{statistics.median(trial.ratio for trial in own) - 1:+.1%}",
                "median s": round(statistics.median(trial.seconds for trial in own), 1),
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runtime", choices=["onnxruntime", "openvino"], default="onnxruntime")
    parser.add_argument("--engines", type=Path, metavar="FOLDER", help="keep the exports here between runs")
    parser.add_argument("--minutes", type=float, default=120, help="start no trial after this long")
    parser.add_argument("--json", type=Path, metavar="FILE", help="the trials so far; new ones are added")
    parser.add_argument("--quick", action="store_true", help="one short trial, to check the script")
    arguments = parser.parse_args()
    deadline = time.perf_counter() + 60 * arguments.minutes
    record = Record(FORMAT, describe_environment(), arguments.runtime)
    if arguments.json and arguments.json.exists():
        fresh, record = record, storage.read_json(arguments.json, Record, FORMAT, "record of trials")
        if (record.environment, record.runtime) != (fresh.environment, fresh.runtime):
            sys.exit(f"{arguments.json} holds trials of another machine or engine. Delete it to start again.")

    done = Counter(trial.case for trial in record.trials)
    # The cases take turns, so that each meets the machine at all times of the run.
    waiting = [case for n in range(TRIALS) for case in CASES if done[case] <= n]
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.engines or Path(scratch)) / arguments.runtime
        if not folder.exists():
            simulate(folder / "eyes", 2, 1)
            make_windows(folder, arguments.runtime, arguments.quick)
            make_steps(folder, arguments.runtime)
        for case in CASES[-1:] if arguments.quick else waiting:
            if time.perf_counter() > deadline:
                break
            record.trials.append(run_trial(case, folder, {"seconds": 0} if arguments.quick else {}))
            record.rows[:] = summarise(record.trials)
            print(record.trials[-1], flush=True)
            if arguments.json:
                storage.write_json(arguments.json, record)
    report(record.rows, None)


if __name__ == "__main__":
    main()
