"""Measure a checkpoint's activation ranges on recordings."""

from dataclasses import dataclass, replace

from tdt_deploy import storage
from tdt_deploy.convert.ranges import Ranges, measure_ranges
from tdt_deploy.convert.selection import CalibrationRecipe, Window, read_recipe, select_windows
from tdt_deploy.dataset import Data, as_data
from tdt_deploy.files import PathLike
from tdt_deploy.manifest import RecordingId
from tdt_deploy.model.checkpoint import Checkpoint
from tdt_deploy.outputs import RANGES, check_output
from tdt_deploy.spec import Method, Progress, no_progress


@dataclass(frozen=True)
class Calibrated:
    ranges: Ranges
    windows: dict[str, list[Window]]  # by kind


def calibrate_on(
    checkpoint: Checkpoint, data: Data, recipe: CalibrationRecipe, progress: Progress = no_progress
) -> Calibrated:
    chosen = select_windows(data.recordings(), recipe, checkpoint.network.variant.representation, progress)
    windows = [window for kind in chosen.values() for window in kind]
    sources = [
        RecordingId(used.name, used.fingerprint()) for used in dict.fromkeys(w.recording for w in windows)
    ]
    ranges = measure_ranges(
        checkpoint, [window.frames for window in windows], recipe.method, sources, progress
    )
    return Calibrated(ranges, chosen)


def calibrate(
    checkpoint: Checkpoint,
    data: PathLike | Data,
    output: PathLike,
    recipe: PathLike | None = None,
    method: Method | None = None,
    progress: Progress = no_progress,
) -> Calibrated:
    """Write the ranges file that `export --calib` takes."""
    data = as_data(data)
    check_output(output, RANGES, [checkpoint.path, recipe, *data.files()])
    settings = read_recipe(recipe)
    calibrated = calibrate_on(checkpoint, data, replace(settings, method=method or settings.method), progress)
    storage.write_json(output, calibrated.ranges)
    return calibrated
