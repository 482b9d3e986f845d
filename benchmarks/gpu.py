"""Parity, then latency, of every installed GPU runner beside the stock PyTorch baselines.

    python benchmarks/gpu.py --json benchmarks/results/gpu.json [--checkpoint best.pth --data DATA]

Each contender has a process of its own and a share of the time, so one that crashes or compiles for too long
costs only its own rows. `--quick` checks this script on the CPU. Exits 1 on a wrong answer, a crash or a
missed target.
"""

import argparse
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # it runs from a checkout that is not installed

import gpu_contenders as contenders
import numpy as np
import torch
from seeded import SMALL, seeded_network

from tdt_deploy import TdtError, Unavailable, storage
from tdt_deploy.architecture import Widths
from tdt_deploy.cli.output import show_notes, show_table
from tdt_deploy.dataset import as_data
from tdt_deploy.errors import first_line
from tdt_deploy.measure.environment import describe_environment
from tdt_deploy.measure.timing import Latency, time_turn
from tdt_deploy.metrics import drift_px, logit_error
from tdt_deploy.model.checkpoint import load_checkpoint, save_checkpoint
from tdt_deploy.model.probe import probe_frames
from tdt_deploy.outputs import OutputKind, check_output, has_keys
from tdt_deploy.runners.base import RunOptions
from tdt_deploy.runners.open import open_runner
from tdt_deploy.spec import FILTER_WINDOW
from tdt_deploy.tracking.tracker import fill_windows
from tdt_deploy.workflows.build import MAX_LOGIT_ERROR

SHAPES = ((100, 1), (200, 1), (100, 16), (200, 16))  # (window, batch); the targets are for the first
QUICK_SHAPES = ((1, 1),)
WARM_UP_S, TIMING_S = 0.3, 1.0
CALIBRATION_FRAMES = 400
NOT_MEASURED = "not measured"


@dataclass(frozen=True)
class Row:
    contender: str
    window: int
    batch: int
    problem: str = ""  # why it has no times
    failed: bool = False
    logit_error: float | None = None
    drift_px: float | None = None  # on real frames only
    latency_ms: Latency | None = None
    device_ms: Latency | None = None
    stage_ms: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Job:
    checkpoint: Path
    folder: Path  # holds the frames and the reference's answers, and takes each row
    shapes: list[tuple[int, int]]
    device: str
    real: bool

    def row_path(self, name, window, batch):
        return self.folder / f"{name} {window} {batch}.json"


def answers(runner, frames):
    """Logits for x and y, and positions, one row a frame."""
    size, calls = runner.batch * runner.window, []
    for start in range(0, len(frames), size):
        given = fill_windows(frames[start : start + size], runner.batch, runner.window)
        calls.append((*runner.logits(given), runner.run(given).xy))
    return [
        np.concatenate(part).reshape(-1, part[0].shape[-1])[: len(frames)]
        for part in zip(*calls, strict=True)
    ]


def measure_row(job, row):
    frames = np.load(job.folder / "frames.npy")
    *wanted, wanted_xy = np.load(job.folder / f"reference {row.window}.npz").values()
    options = RunOptions(row.window, row.batch, None if row.contender == contenders.FUSED else job.device)
    calib = frames[:CALIBRATION_FRAMES]
    with contenders.open_contender(row.contender, job.checkpoint, options, calib, job.folder) as runner:
        *got, xy = answers(runner, frames)
        drift = drift_px(xy, wanted_xy) if job.real else None
        row = replace(row, logit_error=logit_error(got, wanted), drift_px=drift, notes=runner.notes)
        if not row.logit_error <= MAX_LOGIT_ERROR[runner.precision]:
            return replace(row, problem="wrong answers, so not timed", failed=True)
        given = fill_windows(frames[: row.window * row.batch], row.batch, row.window)
        on_gpu = job.device == "cuda"
        if on_gpu:
            time_turn(lambda: runner.run(given), WARM_UP_S)  # an idle GPU's clocks take a moment to rise
        seconds = TIMING_S if on_gpu else 0
        turn = time_turn(lambda: runner.run(given), seconds, lambda: {"device": runner.device_ms})
        return replace(
            row,
            latency_ms=summary(turn.latency_ms),
            device_ms=summary(turn.parts_ms["device"]) if runner.device_ms is not None else None,
            stage_ms=runner.stage_ms() if on_gpu and row.contender == contenders.FUSED else {},
        )


def summary(samples_ms):
    return replace(Latency.of(samples_ms), samples=[])


def measure_contender(job, name):
    for window, batch in job.shapes:
        row = Row(name, window, batch)
        try:
            row = measure_row(job, row)
        except Exception as error:  # the other shapes may still work
            row = replace(row, problem=f"{type(error).__name__}: {first_line(error)}", failed=True)
        storage.write_json(job.row_path(name, window, batch), vars(row) | {"format": 1})


def run_contender(job, name, limit_s):
    process = multiprocessing.get_context("spawn").Process(target=measure_contender, args=(job, name))
    process.start()
    process.join(max(limit_s, 0))
    crashed = process.exitcode is not None
    problem = (
        f"its process ended with status {process.exitcode}" if crashed else "out of time: raise --minutes"
    )
    process.kill()
    process.join()
    return [
        storage.read_json(path, Row, 1, "row")
        if (path := job.row_path(name, *shape)).exists()
        else Row(name, *shape, problem, failed=crashed)
        for shape in job.shapes
    ]


def prepare(arguments, folder):
    """Write the frames, and the answers of PyTorch on the CPU."""
    checkpoint = arguments.checkpoint or folder / "seeded.pth"
    if not arguments.checkpoint:
        save_checkpoint(seeded_network(widths=SMALL if arguments.quick else Widths()), checkpoint)
    variant = load_checkpoint(checkpoint).network.variant
    shapes = QUICK_SHAPES if arguments.quick else SHAPES
    shapes = [shape for shape in shapes if not variant.filter or shape[0] == FILTER_WINDOW]
    count = max(window * batch for window, batch in shapes)
    if arguments.data:
        chunks = as_data(arguments.data).recordings()[0].windows(count, variant.representation)
        frames = next(chunks).frames
    else:
        frames = probe_frames(count, variant.representation)
    np.save(folder / "frames.npy", frames)
    for window in {window for window, _ in shapes}:
        with open_runner(checkpoint, RunOptions(window)) as reference:
            np.savez(folder / f"reference {window}.npz", *answers(reference, frames))
    return Job(checkpoint, folder, shapes, "cpu" if arguments.quick else "cuda", bool(arguments.data))


def judge(rows, gpu_name):
    """The fused runtime's targets at the first shape: (what, measured or None, limit, is an upper limit)."""
    first = {row.contender: row for row in rows if (row.window, row.batch) == SHAPES[0] and row.device_ms}
    device = speedup = overhead = tail = drift = None
    if fused := first.get(contenders.FUSED):
        device = fused.device_ms.p50 if "H100" in gpu_name else None
        if first.keys() >= set(contenders.STOCK):  # the best of only some would flatter us
            speedup = min(first[name].device_ms.p50 for name in contenders.STOCK) / fused.device_ms.p50
        overhead = fused.latency_ms.p50 - fused.device_ms.p50
        tail, drift = fused.latency_ms.p99 / fused.latency_ms.p50, fused.drift_px
    targets = [
        ("device time on an H100, ms", device, "at most", 0.60),
        ("speed-up over the best stock baseline", speedup, "at least", 2),
        ("host-to-host time less device time, ms", overhead, "at most", 0.15),
        ("p99 / p50", tail, "at most", 1.2),
        ("drift on real frames, px", drift, "at most", 0.02),
    ]
    return [
        {
            "target": f"{what}: {bound} {limit}",
            "measured": value,
            "met": None if value is None else value <= limit if bound == "at most" else value >= limit,
        }
        for what, value, bound, limit in targets
    ]


def show(rows, targets):
    def text(value):
        return "" if value is None else f"{value:.3g}"

    headers = ("contender", "logit error", "drift px", "device ms", "host p50 ms", "host p99 ms")
    for (window, batch), group in itertools.groupby(rows, lambda row: (row.window, row.batch)):
        table = [
            (row.contender, *map(text, (row.logit_error, row.drift_px, row.device_ms and row.device_ms.p50)))
            + ((text(row.latency_ms.p50), text(row.latency_ms.p99)) if row.latency_ms else (NOT_MEASURED, ""))
            for row in group
        ]
        show_table(headers, table, f"Window {window}, batch {batch}")
    if staged := [row for row in rows if row.stage_ms]:
        table = [(stage, *(text(row.stage_ms[stage]) for row in staged)) for stage in staged[0].stage_ms]
        show_table(
            ("stage", *(f"{row.batch}×{row.window}" for row in staged)), table, "Fused kernels alone, ms"
        )
    verdicts = {True: "met", False: "MISSED", None: NOT_MEASURED}
    show_table(
        ("target", "measured", ""), [(t["target"], text(t["measured"]), verdicts[t["met"]]) for t in targets]
    )
    show_notes(f"{row.contender}: {note}" for row in rows for note in (row.problem, *row.notes) if note)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--checkpoint", type=Path, help="default: seeded weights of the paper's widths")
    parser.add_argument("--data", type=Path, help="measure drift on its first recording; needs --checkpoint")
    parser.add_argument("--minutes", type=float, default=7.5, help="the whole run's limit (default: 7.5)")
    parser.add_argument("--quick", action="store_true", help="check the script on the CPU")
    parser.add_argument("--json", type=Path, help="the results file to write")
    arguments = parser.parse_args()
    if arguments.data and not arguments.checkpoint:
        parser.error("--data needs --checkpoint: seeded weights track nothing")
    if arguments.quick and arguments.checkpoint:
        parser.error("--quick uses a small seeded network")
    if arguments.json:
        kind = OutputKind("a results file of this suite", (".json",), has_keys("targets", "rows"))
        check_output(arguments.json, kind, [arguments.checkpoint, arguments.data])
    deadline = time.monotonic() + 60 * arguments.minutes
    names = contenders.NAMES
    if arguments.quick:
        os.environ["TRITON_INTERPRET"], names = "1", (contenders.FUSED, contenders.GRAPHED)
    elif not torch.cuda.is_available():
        raise Unavailable("The GPU suite needs an NVIDIA GPU, and PyTorch finds none. Try --quick.")

    absent = {name: why for name in names if (why := contenders.why_absent(name))}
    present = [name for name in names if name not in absent]
    with tempfile.TemporaryDirectory() as folder:
        job = prepare(arguments, Path(folder))
        rows = [Row(name, *shape, why) for name, why in absent.items() for shape in job.shapes]
        for index, name in enumerate(present):
            print(f"Measuring {name}", file=sys.stderr)
            rows += run_contender(job, name, (deadline - time.monotonic()) / (len(present) - index))
    rows.sort(key=lambda row: (job.shapes.index((row.window, row.batch)), names.index(row.contender)))
    environment = describe_environment()
    targets = judge(rows, environment.gpu.name if environment.gpu else "")
    if arguments.json:
        weights = arguments.checkpoint.name if arguments.checkpoint else "seeded"
        about = {"format": 1, "environment": environment, "device": job.device, "weights": weights}
        storage.write_json(arguments.json, about | {"targets": targets, "rows": rows})
    show(rows, targets)
    if arguments.quick:
        show_notes(["This was a check of the script on the CPU, with no CUDA graph. Its times mean nothing."])
    return any(row.failed for row in rows) or any(target["met"] is False for target in targets)


if __name__ == "__main__":
    try:
        sys.exit(int(main()))
    except TdtError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
