"""One run of `compress`: its time and memory, and its student's error beside the teacher's on other data.

Errors are the networks' own, over whole recordings. The row joins those that the --json file already holds.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import Row, report

from tdt_deploy import Data, Tracker, export
from tdt_deploy.cpus import available_cpus
from tdt_deploy.errors import listed
from tdt_deploy.metrics import accuracy

KEY = ("teacher", "student", "learnt from", "scored on")


def error_px(checkpoint: str, data: Data, **options: object) -> float:
    with tempfile.TemporaryDirectory() as folder:
        [engine] = export(checkpoint, Path(folder, "a.onnx"), **options).paths
        with Tracker.open(engine) as tracker:
            xy = [tracker.track(recording).network_xy for recording in data.recordings()]
    truth_xy = [recording.truth().xy for recording in data.recordings()]
    return round(accuracy(np.concatenate(xy), np.concatenate(truth_xy)).mean_px, 2)


def names(data: Data) -> str:
    found = [recording.name for recording in data.recordings()]
    return listed(found) if len(found) <= 3 else f"{len(found)} recordings"


def measure(given: argparse.Namespace) -> Row:
    command = ["compress", given.checkpoint, "--data", given.data, "-o", given.output, "--size", given.size]
    command += ["--minutes", given.minutes, "--max-loss", "inf", *(["--live"] if given.live else [])]
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "tdt_deploy", *command], check=True)
    minutes, used = (time.perf_counter() - start) / 60, resource.getrusage(resource.RUSAGE_CHILDREN)
    learnt, scored = Data(given.data), Data(given.score_on)
    return {
        "teacher": Path(given.checkpoint).stem,
        "student": f"{given.size}, live" if given.live else given.size,
        "learnt from": names(learnt),
        "scored on": names(scored),
        "cores": available_cpus(),
        "minutes": round(minutes, 1),
        "GiB": round(used.ru_maxrss / 2**20, 1),
        "teacher px": error_px(given.checkpoint, scored, live=given.live),
        "student px": error_px(given.output, scored, live=given.live),
        "in int8": error_px(given.output, scored, live=given.live, precision="int8", calib=learnt),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("data", help="recordings to learn from")
    parser.add_argument("score_on", help="labelled recordings that neither network has seen")
    parser.add_argument("output", help="the student to write")
    parser.add_argument("--size", default="small")
    parser.add_argument("--minutes", default="10")
    parser.add_argument("--live", action="store_true")
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    rows = [measure(arguments)]
    if arguments.json and arguments.json.exists():
        rows = json.loads(arguments.json.read_text(encoding="utf-8"))["rows"] + rows
    report(list({tuple(row[name] for name in KEY): row for row in rows}.values()), arguments.json)
