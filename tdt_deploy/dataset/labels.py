"""Label files: where they lie, how many frames they cover, and the truth that they hold."""

import itertools
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tdt_deploy.dataset.options import LabelUnits
from tdt_deploy.errors import BadInput
from tdt_deploy.events.sensor import Sensor
from tdt_deploy.files import MAX_TEXT_BYTES, existing_file
from tdt_deploy.spec import GRID_HEIGHT, GRID_WIDTH
from tdt_deploy.text_table import TextTable

LABEL_NAMES = ("label.txt", "label.csv", "labels.txt", "labels.csv", "label_zeros.txt")
STRIDE_20_HZ = 5
_SLACK_FRAMES = 5  # real recordings run a slice or two longer than their labels
_COLUMN_WORDS = ({"x", "cx"}, {"y", "cy"}, {"close", "closed", "blink", "state"})


@dataclass(frozen=True)
class Truth:
    xy: np.ndarray  # (N, 2) float64 on the grid; NaN where a frame has no label
    closed: np.ndarray  # (N,) bool


def _open(path: Path) -> TextTable:
    return TextTable(existing_file(path, "label file", MAX_TEXT_BYTES), "label file", gaps=True)


def fit_labels(path: Path, slices: int) -> tuple[int, int]:
    """How many frames a recording of `slices` has under those labels, and the frames per label."""
    filled, total = _open(path).count()
    # Empty rows at the end are frames with no label, as far as the recording has them, and then padding.
    for most, stride in itertools.product((filled, total), (1, STRIDE_20_HZ)):
        slack = _SLACK_FRAMES + stride // 2
        if filled * stride - slack <= slices <= most * stride + slack:
            labels = min(max(-(-slices // stride), filled), total)
            return max(min(slices, labels * stride), (labels - 1) * stride + 1), stride
    raise BadInput(
        f"{path} has {filled} labels, but its recording has {slices} slices, which need one label each, or "
        f"one in {STRIDE_20_HZ} (20 Hz). Check that the two belong together, and the timestamps' unit."
    )


def read_labels(path: Path, sensor: Sensor, units: LabelUnits | None) -> Truth | None:
    """One row per label, or None for the all-zero file that a test recording comes with."""
    table = _open(path)
    columns = _columns(table)
    x, y, *closed = table.read(columns, [float] * len(columns))
    xy = np.stack([x, y], 1)
    known = xy[~np.isnan(xy).any(1)]
    if not known.any():
        return None
    if closed and not np.isin(np.nan_to_num(closed[0]), (0, 1)).all():
        raise table.error("has a third value that is not 0 or 1. Rows are x, y and then 1 for a closed eye")
    grid, size = (GRID_WIDTH, GRID_HEIGHT), (sensor.width, sensor.height)
    if (abs(known) <= 1).all():
        raise table.error("has only values from 0 to 1. Scale them to the sensor's pixels")
    if units is None and (known <= grid).all() and size > grid:
        raise table.error(
            f"lies wholly inside {GRID_WIDTH}x{GRID_HEIGHT} on a {sensor} sensor, so may be in grid units. "
            "Give --label-units grid or --label-units sensor"
        )
    width, height = bounds = np.array(grid if units == "grid" else size)
    # A pupil's centre can leave the picture, but not by half of it, nor for most of the time.
    outside = abs(known / bounds - 0.5).max(1)
    if outside.max() > 1 or np.median(outside) > 0.5:
        far_x, far_y = known[outside.argmax()]
        raise table.error(
            f"has the label ({far_x:g}, {far_y:g}), far outside {width}x{height}. "
            "Correct it, or check --sensor and --label-units"
        )
    xy[np.isnan(xy).any(1)] = np.nan
    return Truth(
        xy if units == "grid" else sensor.to_grid(xy), closed[0] == 1 if closed else np.zeros(len(x), bool)
    )


def _columns(table: TextTable) -> list[int]:
    """Those of x, y and, if there is one, the closed-eye flag."""
    if not table.names:
        if (width := len(table.first_row)) > 3:
            raise table.error(f"has {width} columns. Keep x, y and the closed-eye flag, or add a header")
        return list(range(width))
    words = [set(re.findall("[a-z]+", name)) for name in table.names]
    x, y, closed = ([i for i, name in enumerate(words) if name & wanted] for wanted in _COLUMN_WORDS)
    if len(x) != 1 or len(y) != 1:
        raise table.error(f"needs one column named x and one y, and has: {', '.join(table.names)[:200]}")
    return x + y + closed[:1]
