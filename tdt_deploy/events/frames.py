"""Events to frames, in each of the paper's three representations."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from tdt_deploy import spec
from tdt_deploy.events.arrays import Arrays, ascends
from tdt_deploy.spec import Representation

PIXELS = spec.GRID_HEIGHT * spec.GRID_WIDTH
CELLS = 2 * PIXELS
MAX_COUNT = 127  # an event frame saturates here, so that it also fits a signed byte
_BITS = [np.array(8 >> k, np.uint8) for k in range(4)]  # NumPy would convert a Python int at every call
BITS_SET = np.array([code.bit_count() for code in range(spec.CODE_SCALE + 1)], np.int8)  # of each code
# Of each cell:
_PIXEL = np.arange(CELLS) % PIXELS
_IN_UPPER_HALF = _PIXEL < PIXELS // 2
_SIGN = np.repeat([-1 / spec.CODE_SCALE, 1 / spec.CODE_SCALE], PIXELS).astype(np.float32)


@dataclass(frozen=True)
class Events(Arrays):
    """Events on the grid."""

    t_us: np.ndarray  # (E,) int64
    cell: np.ndarray  # (E,) intp: a flat index into (polarity, 60, 80)

    def in_order(self) -> "Events":
        """Sorted by time. Those of one time keep their order."""
        return self if ascends(self.t_us) else self[self.t_us.argsort(kind="stable")]


NO_EVENTS = Events(np.zeros(0, np.int64), np.zeros(0, np.intp))


@dataclass(frozen=True)
class Slices(Arrays):
    """Consecutive frames, with what is known of the events behind each."""

    frames: np.ndarray  # (N, C, 60, 80)
    t_us: np.ndarray  # (N,) int64: each slice's start
    event_count: np.ndarray  # (N,) int64
    blink_ratio: np.ndarray  # (N,) float64: events in the upper half of the grid, over those in the lower


def blink_ratio(event_count: np.ndarray | int, upper_count: np.ndarray | int) -> Any:
    return upper_count / (event_count - upper_count + 1e-6)


def build_frames(events: Events, edges: list[int], representation: Representation = "binary_map") -> Slices:
    """One frame for each half-open slice between N + 1 `edges`, from events in order of time.

    A slice at a time, since a live tick has only one: its cost is the number of NumPy calls, not their size.
    """
    bounds = events.t_us.searchsorted(edges).tolist()
    frames = np.zeros((len(edges) - 1, *spec.frame_shape(representation)), spec.frame_dtype(representation))
    counts, ratios = [], []
    for index, (start, stop) in enumerate(pairwise(bounds)):
        cell = events.cell[start:stop]
        if stop > start:
            _FILLERS[representation](frames[index].ravel(), events.t_us[start:stop], cell)
        counts.append(stop - start)
        ratios.append(blink_ratio(stop - start, int(np.count_nonzero(_IN_UPPER_HALF.take(cell)))))
    return Slices(frames, np.array(edges[:-1], np.int64), np.array(counts, np.int64), np.array(ratios))


def _binary_map(frame: np.ndarray, t_us: np.ndarray, cell: np.ndarray) -> None:
    """Bit 8 >> k of a cell is set if it has an event in quarter k of the slice's own span."""
    first = t_us.item(0)
    width = (t_us.item(-1) - first) // 4
    ends = t_us.searchsorted(
        (first + width, first + 2 * width, first + 3 * width, first + 4 * width)
    ).tolist()
    frame[cell[: ends[0]]] = _BITS[0]
    for k in (1, 2, 3):
        quarter = cell[ends[k - 1] : ends[k]]
        frame[quarter] = frame.take(quarter) | _BITS[k]


def _event_frame(frame: np.ndarray, t_us: np.ndarray, cell: np.ndarray) -> None:
    frame[cell] = np.minimum(np.bincount(cell).take(cell), MAX_COUNT)


def _voxel_grid(frame: np.ndarray, t_us: np.ndarray, cell: np.ndarray) -> None:
    """Each event's sign is shared linearly between the two nearest of five bins over the slice's own span."""
    bins, first = len(frame) // PIXELS, t_us.item(0)
    position = (t_us - first) * ((bins - 1) / max(t_us.item(-1) - first, 1))
    left = np.minimum(position.astype(np.intp), bins - 2)
    sign = _SIGN.take(cell)
    right_share = (position - left).astype(np.float32) * sign
    index = left * PIXELS + _PIXEL.take(cell)
    np.add.at(frame, index, sign - right_share)
    np.add.at(frame[PIXELS:], index, right_share)


# Each writes one slice's events, of which there is at least one, into its flat frame of zeros.
_FILLERS = {"binary_map": _binary_map, "event_frame": _event_frame, "voxel_grid": _voxel_grid}
