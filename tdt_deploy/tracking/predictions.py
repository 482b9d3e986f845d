"""Positions as CSV: our own table, the challenge's `row_id,x,y`, and the authors', with its truth."""

import csv
import io
import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TextIO

import numpy as np

from tdt_deploy.dataset import Recording
from tdt_deploy.files import existing_file
from tdt_deploy.spec import GRID_HEIGHT, GRID_WIDTH
from tdt_deploy.text_table import TextTable
from tdt_deploy.tracking.tracker import Track

Format = Literal["table", "challenge"]

MAX_BYTES = 1 << 30
_HEADERS = {
    "table": ("recording", "frame", "t_us", "x", "y", "sensor_x", "sensor_y", "confidence", "blink", "valid"),
    "challenge": ("row_id", "x", "y"),
}
# For a file that has lost its header. Earlier releases' tables end before `blink`.
_NAMES_BY_WIDTH = {2: ("x", "y"), 3: _HEADERS["challenge"], 8: _HEADERS["table"][:8], 10: _HEADERS["table"]}


def csv_name(name: str) -> str:
    """A recording's name as a cell on one line, that is neither a formula nor a comment."""
    name = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in name).strip()
    return "'" + name if name.startswith(tuple('=+-@#,;|"')) else name


class PredictionWriter:
    def __init__(self, file: TextIO, format: Format) -> None:
        self.rows = 0
        self._format, self._file = format, file
        file.write(",".join(_HEADERS[format]) + "\n")

    def write(self, recording: Recording, first_frame: int, track: Track, stride: int) -> None:
        """The challenge's format has one row in `stride` frames."""
        if self._format == "challenge":
            track = track[-first_frame % stride :: stride]
            # Always four decimals, by which `outputs.SUBMISSION` tells the file from the challenge's truth.
            row, first, columns = "%d,%.4f,%.4f\n", self.rows, [*track.xy.T]
        else:
            x, y = track.xy.T.astype(np.float64)
            row = _cell(csv_name(recording.name)).replace("%", "%%") + ",%d,%d" + 5 * ",%.7g" + ",%d,%d\n"
            first, sensor_xy = first_frame, recording.sensor.from_grid(x, y)
            columns = [track.t_us, x, y, *sensor_xy, track.confidence, track.blink, track.valid]
        values = zip(itertools.count(first), *(column.tolist() for column in columns))
        self._file.write("".join([row % cells for cells in values]))
        self.rows += len(track)


def _cell(text: str) -> str:
    """In quotes, if it needs them."""
    csv.writer(buffer := io.StringIO(), lineterminator="").writerow([text])
    return buffer.getvalue()


@dataclass(frozen=True)
class Predictions:
    xy: np.ndarray  # (N, 2) float64, in order of recording and frame
    rows: dict[str, slice]  # each recording's part of `xy`, if the file names them
    truth_xy: np.ndarray | None  # the authors' `x_gt` and `y_gt`


def read_predictions(path: Path, is_truth: bool = False) -> Predictions:
    """A file of truth has the same forms, and NaN where a frame has no label."""
    what = "truth file" if is_truth else "prediction file"
    table = TextTable(existing_file(path, what, MAX_BYTES), what, gaps=True)
    names = table.names or _NAMES_BY_WIDTH.get(len(table.first_row), ())
    if not {"x", "y"} <= {*names}:
        raise table.error(f"needs columns named x and y, and has: {', '.join(names)[:200] or 'no header'}")
    counter = "frame" if "frame" in names else "row_id"
    wanted = [name for name in ("recording", counter, "x", "y", "x_gt", "y_gt") if name in names]
    if repeated := [name for name in wanted if names.count(name) > 1]:
        raise table.error(f"has two columns named {repeated[0]}. Remove one")
    types = [str if name == "recording" else float for name in wanted]
    columns = dict(zip(wanted, table.read([names.index(name) for name in wanted], types), strict=True))
    if counter in columns:  # it says where each row belongs, so an empty one holds no place
        kept = ~np.isnan([columns[counter], columns["x"], columns["y"]]).all(0)
    else:
        kept = np.arange(len(columns["x"])) < table.count()[0]
    columns = {name: column[kept] for name, column in columns.items()}
    order, rows = _order(table, columns.get("recording"), columns.get(counter), counter, len(columns["x"]))
    xy = _positions(table, columns["x"], columns["y"])
    if not is_truth and len(empty := np.flatnonzero(np.isnan(xy).any(1))):
        raise table.error(f"has no position in row {empty[0] + 1} of {len(xy)}. Give every frame one")
    if not {"x_gt", "y_gt"} <= {*columns} or not np.nan_to_num([columns["x_gt"], columns["y_gt"]]).any():
        return Predictions(xy[order], rows, None)
    return Predictions(xy[order], rows, _positions(table, columns["x_gt"], columns["y_gt"])[order])


def _positions(table: TextTable, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    xy = np.stack([x, y], 1)
    wild = (abs(xy / (GRID_WIDTH, GRID_HEIGHT) - 0.5) > 1).any(1)
    if wild.any():
        raise table.error(
            f"has the position ({x[wild][0]:g}, {y[wild][0]:g}), far off the {GRID_WIDTH}x{GRID_HEIGHT} "
            "grid. Correct it, or scale the positions to the grid (for 3ET+, divide by 8)"
        )
    return xy


def _order(
    table: TextTable, recordings: np.ndarray | None, numbers: np.ndarray | None, counter: str, count: int
) -> tuple[np.ndarray, dict[str, slice]]:
    """Rows may have been sorted any way, but none may be missing or there twice."""
    groups: dict[str, list[int]] = {}
    for row, name in enumerate([] if recordings is None else recordings.tolist()):
        groups.setdefault(name.strip(), []).append(row)
    order, rows, start = [], {}, 0
    for name, members in groups.items() or [("", range(count))]:
        part = np.array(members)
        if numbers is not None:
            part = part[numbers[part].argsort()]
            first = numbers[part[0]]
            due = np.arange(len(part)) + (first if counter == "row_id" or first == 1 else 0)
            if len(wrong := np.flatnonzero(numbers[part] != due)):
                raise table.error(
                    f"has {counter} {numbers[part[wrong[0]]]:g} where {due[wrong[0]]:g} is due"
                    f"{f' in {name}' if name else ''}. Restore the missing row, or remove the repeated one"
                )
        order.append(part)
        rows[name] = slice(start, start := start + len(part))
    return np.concatenate(order), rows if groups else {}
