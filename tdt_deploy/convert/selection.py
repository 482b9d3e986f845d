"""Which windows to calibrate on, and which others to check on, found with no labels.

The size of a window's largest burst of events tells its kind. Lids set off the largest bursts, saccades
middling ones, and a still eye almost none. Ranks within a recording make that hold for any sensor.
"""

import itertools
import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, TypeVar

import numpy as np
from msgspec import Meta

from tdt_deploy import spec, storage
from tdt_deploy.dataset import Recording
from tdt_deploy.files import PathLike
from tdt_deploy.spec import Method, Progress, Representation, no_progress

T = TypeVar("T")
_Count = Annotated[int, Meta(ge=0, le=200)]
_SACCADE_RANK = 0.3  # from a recording's largest burst (0) to its smallest (1)
_MOVING_CELLS = 25  # of `edge_cells`. In 3ET+, the stillest moments stay under it, and saccades pass 150
_MOVING_SHARE = 0.25  # of the most in that recording
_FEWEST_HELD_OUT = 200  # frames


@dataclass(frozen=True)
class CalibrationRecipe:
    method: Method = "resting"
    window: Annotated[int, Meta(ge=1, le=200)] = 50
    blinks: _Count = 8
    saccades: _Count = 12
    fixations: _Count = 8
    recordings: Annotated[int, Meta(ge=1, le=200)] = 16  # at most this many, spread evenly over those given
    seconds: Annotated[float, Meta(gt=0, le=300)] = 20  # how much of each to look at, from all over it


class Window:
    """Its frames are mostly zeros, and are kept compressed."""

    def __init__(
        self, frames: np.ndarray, start: int, burst: int, recording: Recording | None = None
    ) -> None:
        self.recording, self.start, self.burst = recording, start, burst  # events in its busiest slice
        self.movement = float(edge_cells(frames).max())
        self._packed, self._dtype, self._shape = (
            zlib.compress(frames.tobytes(), 1),
            frames.dtype,
            frames.shape,
        )

    def __len__(self) -> int:
        return self._shape[0]

    @property
    def frames(self) -> np.ndarray:
        return np.frombuffer(zlib.decompress(self._packed), self._dtype).reshape(self._shape)


@dataclass(frozen=True)
class Selection:
    calibration: dict[str, list[Window]]  # by kind
    check: list[Window]  # all with movement, so there are none if nothing moves
    held_out: bool  # whether calibration sees none of `check`


def read_recipe(name: PathLike | None) -> CalibrationRecipe:
    if name is None:
        return CalibrationRecipe()
    return storage.read_toml(storage.find_recipe(name, "calib"), CalibrationRecipe, "calibration recipe")


def spread(items: Sequence[T], count: int) -> list[T]:
    """At most `count` items, evenly spaced."""
    count = min(count, len(items))
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


def edge_cells(frames: np.ndarray) -> np.ndarray:
    """For each frame, the active cells with three or more active neighbours, beyond what noise could give.

    A moving edge lights its cells together. Noise and hot pixels light them one by one, however many.
    """
    active = np.asarray(frames.any(1))
    padded = np.pad(active, [(0, 0), (1, 1), (1, 1)]).view(np.uint8)
    rows = padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:]
    crowded = (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:] > 3) & active
    p = active.mean((1, 2))
    by_chance = active[0].size * p * (1 - sum(math.comb(8, k) * p**k * (1 - p) ** (8 - k) for k in range(3)))
    return crowded.sum((1, 2)) - by_chance - 6 * np.sqrt(by_chance.clip(min=0))


def select_windows(
    source: Sequence[Recording] | np.ndarray,
    recipe: CalibrationRecipe,
    representation: Representation,
    progress: Progress = no_progress,
) -> Selection:
    """None is taken twice, so short recordings may give fewer than asked for."""
    groups = _look(source, recipe, representation, progress)
    moving = [_moving(windows) for windows in groups]
    held = _in_turn(windows[1::3] for windows in moving)  # the largest burst must stay for calibration
    if sum(map(len, held)) < _FEWEST_HELD_OUT:
        held = []
    taken = set(held)
    free = [[window for window in windows if window not in taken] for windows in moving]
    offers = {
        "blinks": _in_turn(sorted(filter(None, free), key=lambda windows: -windows[0].burst)),
        "saccades": _in_turn(
            [windows[at] for at in abs(np.arange(len(windows)) - _SACCADE_RANK * len(windows)).argsort()]
            for windows in free
        ),
        "fixations": _in_turn(windows[::-1] for windows in groups),
    }
    chosen: dict[str, list[Window]] = {kind: [] for kind in offers}
    for turn, kind in itertools.product(range(max(getattr(recipe, kind) for kind in offers)), offers):
        window = next((window for window in offers[kind] if window not in taken), None)
        if window is not None and turn < getattr(recipe, kind):
            chosen[kind].append(window)
            taken.add(window)
    if not held:
        return Selection(chosen, _in_turn(moving), held_out=False)
    return Selection(
        chosen, held + [window for window in _in_turn(free) if window not in taken], held_out=True
    )


def _look(
    source: Sequence[Recording] | np.ndarray,
    recipe: CalibrationRecipe,
    representation: Representation,
    progress: Progress,
) -> list[list[Window]]:
    """Each recording's windows, from the largest burst to the smallest."""
    if isinstance(source, np.ndarray):
        pieces = (
            (start, source[start : start + recipe.window]) for start in range(0, len(source), recipe.window)
        )
        groups = [[Window(part, start, np.count_nonzero(part, (1, 2, 3)).max()) for start, part in pieces]]
    else:
        groups, recordings = [], spread(source, recipe.recordings)
        count = math.ceil(recipe.seconds * 1e6 / spec.SLICE_US / recipe.window)
        for done, recording in enumerate(recordings):
            progress("Choosing windows", done, len(recordings))
            sample = recording.sample(count, recipe.window, representation)
            groups.append(
                [Window(s.frames, start, int(s.event_count.max()), recording) for start, s in sample]
            )
    return [sorted(windows, key=lambda window: -window.burst) for windows in groups]


def _moving(windows: list[Window]) -> list[Window]:
    least = max(_MOVING_CELLS, _MOVING_SHARE * max(window.movement for window in windows))
    return [window for window in windows if window.movement >= least]


def _in_turn(groups: Iterable[list[Window]]) -> list[Window]:
    """The first of each group, then the second of each, and so on."""
    return [window for turn in itertools.zip_longest(*groups) for window in turn if window is not None]
