"""The main job from end to end, on simulated eyes and the bundled weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tdt_deploy.convert.engine import check_builder
from tdt_deploy.dataset import Data
from tdt_deploy.errors import BadInput, Unavailable
from tdt_deploy.files import PathLike, write_atomic
from tdt_deploy.measure.results import Results
from tdt_deploy.model.checkpoint import load_checkpoint
from tdt_deploy.outputs import check_folder
from tdt_deploy.report.picture import track_picture
from tdt_deploy.runners.gpu import find_gpu
from tdt_deploy.runners.open import cpu_runtimes
from tdt_deploy.simulator.recordings import simulate
from tdt_deploy.spec import DEMO_LIVE_NAME, DEMO_NAME, PAPER_GPU_ARCH, Progress, no_progress
from tdt_deploy.tracking.tracker import Tracker
from tdt_deploy.workflows.bench import bench
from tdt_deploy.workflows.calibrate import calibrate
from tdt_deploy.workflows.export import export

# The bundled weights have seen neither seed.
_CALIBRATION_EYES: dict[str, Any] = {"recordings": 5, "seconds": 3, "seed": 11}
_TEST_EYES: dict[str, Any] = {"recordings": 3, "seconds": 3, "seed": 12}


@dataclass(frozen=True)
class Demo:
    results: Results
    files: list[tuple[Path, str]]  # each with what it is
    notes: list[str]


def demo(output: PathLike, progress: Progress = no_progress) -> Demo:
    folder = check_folder(output)
    if any(folder.glob("[!.]*")) and not (folder / "calibration-eyes").is_dir():
        raise BadInput(
            f"{folder} holds other files, which the demo could replace. Choose a new folder with -o."
        )
    for name, eyes in (("calibration-eyes", _CALIBRATION_EYES), ("test-eyes", _TEST_EYES)):
        if not (folder / name).exists():  # an earlier run's are whole, and the same
            simulate(folder / name, progress=progress, **eyes)
    weights = load_checkpoint(DEMO_NAME)
    calibrate(weights, folder / "calibration-eyes", folder / "ranges.json", "quick", progress=progress)
    files = [(folder / "ranges.json", "int8 activation ranges")]

    def make(name: str, what: str, checkpoint: str = DEMO_NAME, **options: Any) -> Path:
        options = {"calib": folder / "ranges.json"} | options
        drift = export(checkpoint, folder / name, progress=progress, **options).manifest.drift
        files.append((folder / name, what + (f", drift {drift.mean_px:.3f} px" if drift else "")))
        return folder / name

    default, *others = cpu_runtimes()
    make("fp32.onnx", f"fp32 for {default}")
    engines = [int8 := make("int8.onnx", f"int8 for {default}", precision="int8")]
    engines += [make(f"int8-{one}.onnx", f"int8 for {one}", precision="int8", runtime=one) for one in others]
    student: dict[str, Any] = {
        "checkpoint": DEMO_LIVE_NAME,
        "live": True,
        "calib": folder / "calibration-eyes",
    }
    live = make("live.onnx", "a live student, which is another network, in int8", precision="int8", **student)
    notes = []
    try:
        has_gpu = not isinstance(find_gpu(), str)
        arch = check_builder(None if has_gpu else PAPER_GPU_ARCH).gpu_arch
        target = f"for TensorRT on {arch}"
        if has_gpu:
            for kind in ("fp16", "int8"):
                engines.append(make(f"{kind}.engine", f"{kind} {target}", precision=kind, gpu_arch=arch))
        else:  # it cannot run here, and the student's is far quicker to build
            make("fp16.engine", f"that student in fp16 {target}", precision="fp16", gpu_arch=arch, **student)
            notes.append("A TensorRT engine was built but not run: there is no GPU here.")
    except Unavailable as error:
        notes.append(f"No TensorRT engine was built. {error}")

    test = folder / "test-eyes"
    results = bench(
        [DEMO_NAME, *engines, live],
        data=test,
        seconds=1.5,
        processes=1,
        html=folder / "report.html",
        progress=progress,
    )
    write_atomic(folder / "track.png", _picture(int8, Data(test)))
    files += [
        (folder / "report.html", "these results as a page"),
        (folder / "track.png", "the track over the events"),
    ]
    return Demo(results, files, notes)


def _picture(engine: Path, data: Data) -> bytes:
    recording = data.recordings()[0]
    truth = recording.truth()
    assert truth  # simulated recordings are labelled
    with Tracker.open(engine) as tracker:
        xy = tracker.track(recording).xy
    frames = np.concatenate([slices.frames for slices in recording.chunks()])
    return track_picture(frames, xy, truth.xy, "A simulated eye, tracked in int8 with the demo weights")
