"""How far each precision and calibration method moves the answers from fp32.

TensorRT's graphs run on ONNX Runtime, which simulates their rounding.
"""

import numpy as np
from common import Row, Setup, run

from tdt_deploy import Tracker, export
from tdt_deploy.metrics import accuracy, drift_px
from tdt_deploy.model.checkpoint import load_checkpoint
from tdt_deploy.runners.open import cpu_runtimes
from tdt_deploy.workflows.calibrate import calibrate


def measure(setup: Setup) -> list[Row]:
    recordings = setup.data.recordings()
    truth = np.concatenate([recording.truth().xy for recording in recordings])

    def positions(runtime: str, precision: str, method: str | None) -> np.ndarray:
        path, ranges = setup.folder / "graph.onnx", method and setup.folder / f"{method}.json"
        if ranges and not ranges.exists():
            calibrate(load_checkpoint(setup.checkpoint), setup.calib, ranges, method=method)
        shape = {"runtime": runtime, "precision": precision, "window": setup.window}
        export(setup.checkpoint, path, calib=ranges or setup.calib, max_drift=100, **shape)
        with Tracker.open(f"onnxruntime:{path}" if runtime == "tensorrt" else path) as tracker:
            return np.concatenate([tracker.track(recording).network_xy for recording in recordings])

    runtimes = [*cpu_runtimes(), "tensorrt"]
    cases = [("onnxruntime", "fp32", None), ("tensorrt", "fp16", None)]
    cases += [
        (runtime, "int8", method) for method in ("resting", "percentile", "minmax") for runtime in runtimes
    ]
    found = {case: positions(*case) for case in (cases[:3] if setup.quick else cases)}
    return [
        {
            "graph for": runtime,
            "precision": precision,
            "method": method,
            "drift px": round(drift_px(xy, found[cases[0]]), 3),
            "same position %": round(100 * float((xy == found[cases[0]]).all(1).mean())),
            "mean error px": round(accuracy(xy, truth).mean_px, 3),
        }
        for (runtime, precision, method), xy in found.items()
    ]


if __name__ == "__main__":
    run(__doc__, measure)
