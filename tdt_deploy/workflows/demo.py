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
_TEST_EYES: dict[str, Any] = {"recordings": 3, "seconds": 4, "seed": 12}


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
    calibrate(
        load_checkpoint(DEMO_NAME), folder / "calibration-eyes", folder / "ranges.json", progress=progress
    )
    files = [(folder / "ranges.json", "int8 activation ranges")]

    def make(name: str, **options: str | None) -> Path:
        manifest = export(
            DEMO_NAME, folder / name, calib=folder / "ranges.json", progress=progress, **options
        ).manifest
        target = f"TensorRT on {manifest.plan.gpu_arch}" if manifest.plan else manifest.runtime
        drift = f", drift {manifest.drift.mean_px:.3f} px" if manifest.drift else ""
        files.append((folder / name, f"{manifest.precision} for {target}{drift}"))
        return folder / name

    engines = [make("fp32.onnx"), int8 := make("int8.onnx", precision="int8")]
    for runtime in cpu_runtimes()[1:]:
        engines.append(make(f"int8-{runtime}.onnx", precision="int8", runtime=runtime))
    live = export(
        DEMO_LIVE_NAME,
        folder / "live.onnx",
        recipe="live",
        calib=folder / "calibration-eyes",
        progress=progress,
    )
    files.append((live.paths[0], "a live step of a causal student, which is another network, in int8"))
    notes = []
    try:
        has_gpu = not isinstance(find_gpu(), str)
        arch = check_builder(None if has_gpu else PAPER_GPU_ARCH).gpu_arch
        if has_gpu:
            engines += [make(f"{kind}.engine", precision=kind, gpu_arch=arch) for kind in ("fp16", "int8")]
        else:
            make("fp16.engine", precision="fp16", gpu_arch=arch)
            notes.append("A TensorRT engine was built but not run: there is no GPU here.")
    except Unavailable as error:
        notes.append(f"No TensorRT engine was built. {error}")

    test = folder / "test-eyes"
    results = bench(
        [DEMO_NAME, *engines, *live.paths],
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
