"""A teacher and its student side by side: their answers in fp32, and their time in int8."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from tdt_deploy.convert.ranges import measure_ranges
from tdt_deploy.convert.selection import spread
from tdt_deploy.files import write_atomic
from tdt_deploy.measure.timing import time_calls
from tdt_deploy.metrics import Accuracy, accuracy, drift_px
from tdt_deploy.model.checkpoint import Checkpoint
from tdt_deploy.runners.base import Runner
from tdt_deploy.runners.open import cpu_runtimes, open_runner
from tdt_deploy.spec import DEFAULT_WINDOW, Progress
from tdt_deploy.training.cache import Cached
from tdt_deploy.workflows.artifact import Converter
from tdt_deploy.workflows.export_options import ExportOptions

_MOST_CLIPS = 40
_SETTLING_FRAMES = 25  # of a live clip, which are not scored: a real stream starts once, not every second
_TIMING_S = 0.5


@dataclass(frozen=True)
class Judged:
    frames: int
    accuracy: Accuracy | None  # None without labels
    drift_px: float  # from the teacher
    multiply_adds: int  # for one frame
    latency_ms: float  # of one int8 window or live step, on the CPU runtime that is the fastest for it
    runtime: str


def judge(
    teacher: Checkpoint,
    student: Checkpoint,
    seen: Sequence[Cached],
    unseen: Sequence[Cached],
    progress: Progress,
) -> tuple[Judged, Judged]:
    """A causal student is held against its teacher's live form, at the same lookahead."""
    sides, clips, names = (teacher, student), spread(unseen, _MOST_CLIPS), cpu_runtimes()
    network, frames = student.network.architecture, seen[0].window(0, DEFAULT_WINDOW)[0]
    scored = [slice(min(_SETTLING_FRAMES, len(clip) // 2) if network.causal else 0, None) for clip in clips]
    with tempfile.TemporaryDirectory(prefix="tdt-deploy-") as folder, ExitStack() as stack:

        def opened(converter: Converter, options: ExportOptions) -> Runner:
            path = Path(folder, f"{converter.name}-{options.runtime}-{options.precision}.onnx")
            write_atomic(path, converter.make(options).content)
            return stack.enter_context(open_runner(path))

        xy, calls = [], {}
        for index, side in enumerate(sides):
            weights = side.network.weights()
            late = None if weights.architecture.causal else network.lookahead  # a causal one has its own
            shape = ExportOptions(runtime=names[0], live=network.causal, lookahead=late)
            # Ranges from one window are enough: they do not change the time.
            ranges = measure_ranges(weights, side.origin, [frames], "resting")
            converter = Converter(str(index), weights, side.origin, ranges)
            exact, found = opened(converter, shape), []
            for done, clip in enumerate(clips, index * len(clips)):
                progress("Judging", done, 2 * len(clips))
                found.append(_positions(exact, clip))
            xy.append(np.concatenate([own[part] for own, part in zip(found, scored, strict=True)]))
            for name in names:
                runner = opened(converter, replace(shape, precision="int8", runtime=name))
                calls[index, name] = partial(runner.run, frames[None, : runner.window])
        timed = time_calls(calls, _TIMING_S, progress)
    truth_xy = np.concatenate([clip.xy[part] for clip, part in zip(clips, scored, strict=True)])
    first, second = (
        Judged(
            len(truth_xy),
            None if np.isnan(truth_xy).all() else accuracy(xy[index], truth_xy),
            drift_px(xy[index], xy[0]),
            side.network.architecture.multiply_adds,
            *min((timed[index, name].p50, name) for name in names),
        )
        for index, side in enumerate(sides)
    )
    return first, second


def _positions(runner: Runner, clip: Cached) -> np.ndarray:
    late = runner.lookahead or 0
    frames = clip.window(0, DEFAULT_WINDOW + late)[0]
    runner.reset()
    calls = frames.reshape(-1, *runner.signature.frames.shape)
    return np.concatenate([runner.run(call).xy[0] for call in calls])[late : late + len(clip)]
