"""The project's latency gate: this checkout against the commit in baseline.toml, each in its own code.

It also holds this checkout's speed-ups over eager PyTorch to gate_budget.toml. Exit code 0 means that every
comparison passed or was inconclusive, and that no budget was broken. A gate that could not run exits 1.
"""

import argparse
import math
import os
import site
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from tdt_deploy import simulate, storage
from tdt_deploy.cli.bench import show_results
from tdt_deploy.errors import TdtError
from tdt_deploy.files import write_atomic
from tdt_deploy.measure.results import Results
from tdt_deploy.measure.verdict import Comparison
from tdt_deploy.report.comparison import verdict_lines
from tdt_deploy.simulator.recordings import simulate_frames
from tdt_deploy.workflows.bench import bench
from tdt_deploy.workflows.compare import compare

HERE = Path(__file__).resolve().parent
BUDGET = HERE / "gate_budget.toml"
CHECKPOINT = "demo"
FRAMES, EYES = "calibration.npy", "eyes"
GATED = [
    *(
        f"{runtime}-int8-{form}.onnx"
        for form in ("window", "live")
        for runtime in ("onnxruntime", "openvino")
    ),
    *(f"onnxruntime-int8-{form}-student.onnx" for form in ("window", "live")),
]
BUDGETED = ["onnxruntime-fp32-window.onnx", *GATED]
THREADS = 2
COMPARISON_S = 15
MAX_LOSS_PX = 0.25  # on one short eye, another rounding alone can cost a tenth
BUDGET_SHARE = 0.75

# Both commits run this text, so it keeps to documented names.
EXPORT = f"""
import sys
import numpy as np
import torch
from tdt_deploy import export

torch.set_num_threads(1)  # the two sides export at once
for name in sys.argv[1:]:
    runtime, precision, form, *student = name.removesuffix(".onnx").split("-")
    export("demo-live" if student else "{CHECKPOINT}", name, precision=precision, runtime=runtime,
           live=form == "live", calib=np.load("../{FRAMES}"), max_drift=5)
"""


@dataclass(frozen=True)
class Baseline:
    commit: str


def run(*command: str | Path, cwd: Path = HERE.parent) -> None:
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        sys.exit(
            f"The gate could not run: {Path(command[0]).name} {command[1]} failed.\n{done.stderr.strip()}"
        )


def install(commit: str, folder: Path) -> Path:
    """An interpreter that runs `commit`'s code. It borrows our packages, unless it pins others."""
    source, home = folder / "source", folder / "venv"
    run("git", "archive", "--output", folder / "source.zip", commit)
    with zipfile.ZipFile(folder / "source.zip") as archive:
        archive.extractall(source)
    venv.create(home, symlinks=os.name != "nt")
    paths = sysconfig.get_paths("nt" if os.name == "nt" else "posix_prefix", {"base": home})
    Path(paths["purelib"], "baseline.pth").write_text("\n".join([str(source), *site.getsitepackages()]))
    python = Path(paths["scripts"], "python")
    run(python, "-m", "pip", "install", "-c", source / "constraints.txt", "numpy", "onnxruntime", "openvino")
    return python


def ran_apart(comparison: Comparison, base_folder: Path) -> bool:
    """A gate that ran one commit's code on both sides could never fail."""
    [finding] = comparison.findings
    inside = [
        Path(side.package or "").resolve().is_relative_to(base_folder) for side in (finding.base, finding.new)
    ]
    return inside == [True, False]


def record_budget(results: Results) -> None:
    """The limits for other kinds of CPU stay."""
    extensions = f"vector_extensions = {storage.to_json(results.environment.vector_extensions, indent=0)}"
    head, *limits = BUDGET.read_text(encoding="utf-8").strip().split("\n\n")
    lines = ["\n\n".join([head, *(limit for limit in limits if extensions not in limit)])]
    for result in results.results[1:]:
        pairs = zip(results.results[0].process_medians_ms(), result.process_medians_ms(), strict=True)
        speedup = min(eager_ms / ms for eager_ms, ms in pairs)
        lines += [
            "\n[[limit]]",
            f'engine = "{result.engine}"',
            f'reference = "{CHECKPOINT}"',
            f"min_speedup = {math.floor(100 * BUDGET_SHARE * speedup) / 100}  # measured: {speedup:.2f}",
            extensions,
        ]
    write_atomic(BUDGET, "\n".join(lines) + "\n")


def gate(commit: str, folder: Path, record: bool) -> bool:
    base, new = folder / "base", folder / "new"
    base.mkdir()
    new.mkdir()
    base_python = install(commit, base)
    np.save(folder / FRAMES, simulate_frames(0, 0, 100, "binary_map")[0])
    simulate(folder / EYES, recordings=2, seconds=1, seed=1)
    with ThreadPoolExecutor() as pool:
        jobs = [
            pool.submit(run, base_python, "-Ec", EXPORT, *GATED, cwd=base),
            pool.submit(run, sys.executable, "-c", EXPORT, *BUDGETED, cwd=new),
        ]
    for job in jobs:
        job.result()

    passed = True
    for name in GATED:
        effort = {"threads": 1 if "live" in name else THREADS, "seconds": COMPARISON_S}
        scoring = {"data": folder / EYES, "max_loss": MAX_LOSS_PX}
        comparison = compare(base / name, new / name, base_python=base_python, **effort, **scoring)
        print(f"{name}: {verdict_lines(comparison)[0]}", flush=True)
        passed &= comparison.verdict in ("pass", "inconclusive")
        if comparison.verdict != "not comparable" and not ran_apart(comparison, base):
            sys.exit("The gate could not run: both sides imported the same tdt_deploy.")

    print()
    os.chdir(new)  # for short names
    try:
        measure = partial(bench, [CHECKPOINT, *BUDGETED], threads=THREADS, budget=None if record else BUDGET)
        # A brief look is enough to pass. It takes the full measurement to fail, or to record.
        if record or (results := measure(seconds=1, processes=1)).broken:
            results = measure()
    finally:
        os.chdir(HERE.parent)
    show_results(results)
    if record:
        record_budget(results)
    return passed and not results.broken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", metavar="COMMIT", help="in place of the one in baseline.toml")
    parser.add_argument("--record", action="store_true", help="write gate_budget.toml from this run")
    arguments = parser.parse_args()
    start = time.perf_counter()
    try:
        commit = arguments.baseline or storage.read_toml(HERE / "baseline.toml", Baseline, "baseline").commit
        print(f"Comparing this checkout with {commit}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            passed = gate(commit, Path(folder).resolve(), arguments.record)
    except TdtError as error:
        sys.exit(f"The gate could not run: {error}")
    print(f"\nThe gate {'passed' if passed else 'FAILED'}, in {time.perf_counter() - start:.0f} s.")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
