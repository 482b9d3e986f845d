"""How a camera's pixels map to the network's 80×60 grid."""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from tdt_deploy.errors import BadInput
from tdt_deploy.events.arrays import extremes
from tdt_deploy.events.frames import CELLS, PIXELS, Events
from tdt_deploy.spec import GRID_HEIGHT, GRID_WIDTH

Coordinate = TypeVar("Coordinate", float, np.ndarray)

MAX_SIDE = 16_384
_ASPECT_TOLERANCE = 0.01  # the DAVIS346's 346×260 is 4:3 to within a pixel
_REACH = (0.6, 0.7)  # of 640×480, this takes in 346×260 and 320×320
TELLING_EVENTS = 5000  # so many that stay within that reach come from a smaller sensor
_SIGNED = {1: np.int8, 2: np.int16, 4: np.int32, 8: np.int64}
_POLARITY_OFFSETS = np.array([0, PIXELS, 0], np.intp)  # of 0, 1 and −1


@dataclass(frozen=True)
class Sensor:
    """A sensor's size, and the part of it that fills the grid. That part must be 4:3, unless `stretch`."""

    width: int
    height: int
    crop: tuple[int, int, int, int] | None = None  # left, top, width, height
    stretch: bool = False

    def __post_init__(self) -> None:
        if not (0 < self.width <= MAX_SIDE and 0 < self.height <= MAX_SIDE):
            raise BadInput(f"A sensor of {self} is outside the limits, 1 to {MAX_SIDE} pixels a side.")
        left, top, width, height = self._view
        if not (0 <= left < left + width <= self.width and 0 <= top < top + height <= self.height):
            raise BadInput(f"The crop {width}x{height}+{left}+{top} does not lie inside the {self} sensor.")
        if not self.stretch:
            self.check_shape("Sensor({sensor.width}, {sensor.height}, crop={middle})", "stretch=True")

    def check_shape(self, crop_advice: str, stretch_advice: str) -> None:
        """Refuse a view that is not 4:3. `crop_advice` is a template that gets the `middle` 4:3 part."""
        left, top, width, height = self._view
        if abs(width * 3 / (height * 4) - 1) > _ASPECT_TOLERANCE:
            unit = min(width // 4, height // 3)
            middle = (left + width // 2 - 2 * unit, top + (height - 3 * unit) // 2, 4 * unit, 3 * unit)
            raise BadInput(
                f"The {width}x{height} {'crop' if self.crop else 'sensor'} is not 4:3, as the network's grid "
                f"is. Give the part that holds the eye ({crop_advice.format(sensor=self, middle=middle)} "
                f"is the middle), or {stretch_advice}."
            )

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"

    @property
    def _view(self) -> tuple[int, int, int, int]:
        return self.crop or (0, 0, self.width, self.height)

    def to_grid(self, xy: np.ndarray) -> np.ndarray:
        """Positions (..., 2) in the sensor's pixels, on the grid."""
        left, top, width, height = self._view
        return (xy - (left, top)) / (width / GRID_WIDTH, height / GRID_HEIGHT)

    def from_grid(self, x: Coordinate, y: Coordinate) -> tuple[Coordinate, Coordinate]:
        left, top, width, height = self._view
        return left + x * (width / GRID_WIDTH), top + y * (height / GRID_HEIGHT)

    def resized(self, other: "Sensor") -> "Sensor":
        """The same view, in the pixels of another sensor."""
        across, down = other.width / self.width, other.height / self.height
        left, top, width, height = self._view
        crop = (round(left * across), round(top * down), round(width * across), round(height * down))
        return Sensor(other.width, other.height, crop, stretch=True)

    @cached_property
    def _tables(self) -> list[np.ndarray]:
        """What each x and each y adds to a cell's index. Outside the crop, the sum is negative."""
        left, top, width, height = self._view
        columns, rows = np.full(self.width, -CELLS, np.intp), np.full(self.height, -CELLS, np.intp)
        columns[left : left + width] = np.arange(width) * GRID_WIDTH // width
        rows[top : top + height] = np.arange(height) * GRID_HEIGHT // height * GRID_WIDTH
        return [columns, rows]

    def events(self, t_us: np.ndarray, x: np.ndarray, y: np.ndarray, p: np.ndarray) -> Events:
        """One or more events on the grid, without those outside the crop."""
        columns, rows = self._tables
        cell = _polarity_offset(p)
        cell += self._look_up(columns, x, "x")
        cell += self._look_up(rows, y, "y")
        events = Events(t_us, cell)
        return events[cell >= 0] if self.crop else events

    def _look_up(self, table: np.ndarray, values: np.ndarray, name: str) -> np.ndarray:
        # A float must be checked before its cast, which would hide a NaN. A huge integer turns negative.
        index = values if values.dtype.kind == "f" else values.astype(np.intp)
        low, high = extremes(index)
        if not 0 <= low <= high < len(table):
            low, high = extremes(values)
            raise BadInput(
                f"An event has {name} = {high if low >= 0 else low}, which is off the {self} sensor. "
                "Give the sensor's true size."
            )
        return table.take(index.astype(np.intp, copy=False))


SENSOR_3ET = Sensor(640, 480)


def fills(size: tuple[int, int], width: float, height: float) -> bool:
    """Whether events that need `width` × `height` bear out that size. Noise fires all over a sensor."""
    return width > _REACH[0] * size[0] or height > _REACH[1] * size[1]


def _polarity_offset(p: np.ndarray) -> np.ndarray:
    """What each polarity adds to a cell's index."""
    if p.dtype.kind != "b":
        p = p.astype(_SIGNED[p.itemsize] if p.dtype.kind in "iu" else float)  # an unsigned −1 has wrapped
        low, high = extremes(p)
        if not -1 <= low <= high <= 1:
            raise BadInput(f"An event has polarity {high if low >= -1 else low}. Use 0/1, -1/+1 or booleans.")
        if p.dtype.kind == "f":
            p = p > 0
    return _POLARITY_OFFSETS.take(p)
