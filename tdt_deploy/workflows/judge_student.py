"""A teacher and its student side by side: their answers in fp32, and their time in int8."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from tdt_deploy.convert.ranges import measure_ranges
from tdt_deploy.convert.selection import spread
from tdt_deploy.files import write_atomic
from tdt_deploy.measure.timing import time_calls
from tdt_deploy.metrics import Accuracy, accuracy, drift_px
from tdt_deploy.model.checkpoint import Checkpoint
from tdt_deploy.runners.open import cpu_runtimes, open_runner
from tdt_deploy.runners.pytorch import PyTorchRunner
from tdt_deploy.spec import DEFAULT_WINDOW, Progress
from tdt_deploy.training.cache import Cached
from tdt_deploy.workflows.artifact import Converter
from tdt_deploy.workflows.export_options import ExportOptions

_MOST_CLIPS = 60
_TIMING_S = 0.5


@dataclass(frozen=True)
class Judged:
    frames: int
    accuracy: Accuracy | None  # None without labels
    drift_px: float  # from the teacher
    multiply_adds: int  # for one frame
    latency_ms: float  # of one int8 window, on the CPU runtime that is the fastest for it
    runtime: str


def judge(
    teacher: Checkpoint,
    student: Checkpoint,
    seen: Sequence[Cached],
    unseen: Sequence[Cached],
    progress: Progress,
) -> tuple[Judged, Judged]:
    sides, clips = (teacher, student), spread(unseen, _MOST_CLIPS)
    runners, found = [PyTorchRunner(side) for side in sides], []
    for done, clip in enumerate(clips):
        progress("Judging", done, len(clips))
        frames = clip.window(0, DEFAULT_WINDOW)[0][None]
        found.append([runner.run(frames).xy[0, : len(clip)] for runner in runners])
    xy, truth_xy = np.concatenate(found, axis=1), np.concatenate([clip.xy for clip in clips])
    times = _fastest(sides, seen[0].window(0, DEFAULT_WINDOW)[0], progress)
    first, second = (
        Judged(
            len(truth_xy),
            None if np.isnan(truth_xy).all() else accuracy(own, truth_xy),
            drift_px(own, xy[0]),
            side.network.architecture.multiply_adds,
            *fastest,
        )
        for side, own, fastest in zip(sides, xy, times, strict=True)
    )
    return first, second


def _fastest(sides: Sequence[Checkpoint], frames: np.ndarray, progress: Progress) -> list[tuple[float, str]]:
    """Ranges from one window are enough: they do not change the time."""
    names = cpu_runtimes()
    with tempfile.TemporaryDirectory(prefix="tdt-deploy-") as folder, ExitStack() as stack:
        calls = {}
        for index, side in enumerate(sides):
            weights = side.network.weights()
            converter = Converter(
                "", weights, side.origin, measure_ranges(weights, side.origin, [frames], "resting")
            )
            for name in names:
                write_atomic(
                    path := Path(folder, f"{index}-{name}.onnx"),
                    converter.make(ExportOptions("int8", name)).content,
                )
                calls[index, name] = partial(stack.enter_context(open_runner(path)).run, frames[None])
        timed = time_calls(calls, _TIMING_S, progress)
    return [min((timed[index, name].p50, name) for name in names) for index in range(len(sides))]
