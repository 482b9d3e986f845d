"""Which windows to calibrate on: blinks, saccades and fixations from many recordings, found with no labels.

The size of a window's largest burst of events tells them apart. Lids set off the largest bursts, saccades
middling ones, and a still eye almost none. Ranks within a recording make that hold for any sensor.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, TypeVar

import numpy as np
from msgspec import Meta

from tdt_deploy import spec, storage
from tdt_deploy.dataset import Recording
from tdt_deploy.errors import BadInput
from tdt_deploy.files import PathLike
from tdt_deploy.spec import Method, Progress, Representation, no_progress

T = TypeVar("T")
_Count = Annotated[int, Meta(ge=0, le=200)]
_SACCADE_RANK = 0.3  # from a recording's largest burst (0) to its smallest (1)


@dataclass(frozen=True)
class CalibrationRecipe:
    method: Method = "resting"
    window: Annotated[int, Meta(ge=1, le=200)] = 50
    blinks: _Count = 8
    saccades: _Count = 12
    fixations: _Count = 8
    recordings: Annotated[int, Meta(ge=1, le=200)] = 16  # at most this many, spread evenly over those given
    seconds: Annotated[float, Meta(gt=0, le=300)] = 20  # how far into each of them to look


@dataclass(frozen=True)
class Window:
    recording: Recording
    start: int  # frame
    burst: int  # events in its busiest slice
    frames: np.ndarray


def read_recipe(name: PathLike | None) -> CalibrationRecipe:
    if name is None:
        return CalibrationRecipe()
    return storage.read_toml(storage.find_recipe(name, "calib"), CalibrationRecipe, "calibration recipe")


def spread(items: Sequence[T], count: int) -> list[T]:
    """At most `count` items, evenly spaced."""
    count = min(count, len(items))
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


def select_windows(
    recordings: Sequence[Recording],
    recipe: CalibrationRecipe,
    representation: Representation,
    progress: Progress = no_progress,
) -> dict[str, list[Window]]:
    """The windows of each kind. None is taken twice, so short recordings may give fewer than asked for."""
    recordings = spread(recordings, recipe.recordings)
    wanted = {"blinks": recipe.blinks, "fixations": recipe.fixations, "saccades": recipe.saccades}
    offered: dict[str, list[Window]] = {kind: [] for kind in wanted}
    for done, recording in enumerate(recordings):
        progress("Choosing windows", done, len(recordings))
        windows = _by_burst(recording, recipe, representation)
        ranks = {"blinks": 0.0, "fixations": len(windows) - 1.0, "saccades": _SACCADE_RANK * len(windows)}
        shares = {kind: math.ceil(count / len(recordings)) for kind, count in wanted.items()}
        free = list(range(len(windows)))
        for turn, kind in itertools.product(range(max(shares.values())), wanted):
            if free and turn < shares[kind]:
                offered[kind].append(windows[free.pop(int(abs(np.array(free) - ranks[kind]).argmin()))])
    chosen = {
        "blinks": sorted(offered["blinks"], key=lambda window: -window.burst)[: recipe.blinks],
        "saccades": spread(offered["saccades"], recipe.saccades),
        "fixations": sorted(offered["fixations"], key=lambda window: window.burst)[: recipe.fixations],
    }
    if not any(window.frames.any() for windows in chosen.values() for window in windows):
        raise BadInput("The recipe chose no window that has events. Check it, and the recordings.")
    return chosen


def _by_burst(
    recording: Recording, recipe: CalibrationRecipe, representation: Representation
) -> list[Window]:
    count = math.ceil(recipe.seconds * 1e6 / spec.SLICE_US / recipe.window)
    windows = [
        Window(recording, start, int(slices.event_count.max()), slices.frames.copy())
        for start, slices in recording.sample(count, recipe.window, representation)
    ]
    return sorted(windows, key=lambda window: -window.burst)
