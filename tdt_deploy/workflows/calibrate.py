"""Measure a checkpoint's activation ranges on recordings."""

from dataclasses import dataclass, replace

import numpy as np

from tdt_deploy import storage
from tdt_deploy.convert.ranges import Ranges, measure_ranges
from tdt_deploy.convert.selection import CalibrationRecipe, Selection, read_recipe, select_windows
from tdt_deploy.dataset import Data, as_data
from tdt_deploy.errors import BadInput
from tdt_deploy.files import PathLike
from tdt_deploy.manifest import RecordingId
from tdt_deploy.model.checkpoint import Checkpoint
from tdt_deploy.outputs import RANGES, check_output
from tdt_deploy.spec import Method, Progress, no_progress


@dataclass(frozen=True)
class Calibrated:
    ranges: Ranges
    selection: Selection


def calibrate_on(
    checkpoint: Checkpoint,
    data: Data | np.ndarray,
    recipe: CalibrationRecipe,
    progress: Progress = no_progress,
) -> Calibrated:
    source = data.recordings() if isinstance(data, Data) else data
    selection = select_windows(source, recipe, checkpoint.network.variant.representation, progress)
    if not selection.check:
        raise BadInput(
            f"Nothing moves in {data.path if isinstance(data, Data) else 'the frames of calib'}, so int8 "
            "would clip every real movement. Calibrate on recordings with saccades and blinks."
        )
    if not selection.calibration["blinks"] + selection.calibration["saccades"]:
        raise BadInput("The calibration recipe takes no blinks and no saccades. Raise one of them.")
    windows = [window for kind in selection.calibration.values() for window in kind]
    used = filter(None, dict.fromkeys(window.recording for window in windows))
    ranges = measure_ranges(
        checkpoint.network.weights(),
        checkpoint.origin,
        [window.frames for window in windows],
        recipe.method,
        [RecordingId(recording.name, recording.fingerprint()) for recording in used],
        progress,
    )
    return Calibrated(ranges, selection)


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
