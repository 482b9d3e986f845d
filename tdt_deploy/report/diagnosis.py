"""Why a recording scores badly: its bias, and its error in each kind of frame."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tdt_deploy.measure.movement import (
    BLINK_MARGIN_FRAMES,
    FIXATION_PX_PER_S,
    SACCADE_PX_PER_S,
    Movement,
    frames_since,
)
from tdt_deploy.measure.results import Setup
from tdt_deploy.report.tables import Table
from tdt_deploy.tracking.tracker import Track

_EVENT_BOUNDS = (100, 300, 1_000, 3_000)
_WINDOW_END = 0.1  # of its frames
_RECOVERY_FRAMES = 30
_LEAST_CAUSE = 0.1  # of the mean error
_NEARLY = 0.7

Kinds = dict[str, np.ndarray]  # which frames (N,) are of each kind


@dataclass(frozen=True)
class Diagnosis:
    causes: list[str]  # a sentence for each engine
    tables: list[Table]


class _Cause(NamedTuple):
    frames: int
    words: str
    without_px: float  # the mean error that would be left


def diagnose(engines: Mapping[str, tuple[Setup, Track]], truth_xy: np.ndarray, eye: Movement) -> Diagnosis:
    """Of the network's own positions, over the frames that are scored."""
    scored = ~np.isnan(truth_xy).any(1)
    causes, bias_rows = [], []
    cells: dict[str, dict[str, dict[str, str]]] = {}  # by table, kind of frame and engine
    for name, (setup, track) in engines.items():
        offsets = (track.network_xy - truth_xy)[scored]
        errors_px, (x, y) = np.hypot(*offsets.T), np.median(offsets, axis=0)
        unbiased_px = np.hypot(*(offsets - (x, y)).T).mean()
        bias_rows.append([name, f"{x:+.2f}", f"{y:+.2f}", f"{errors_px.mean():.2f}", f"{unbiased_px:.2f}"])
        candidates = [
            _Cause(len(errors_px), f"its bias of {x:+.1f} px in x and {y:+.1f} px in y", unbiased_px)
        ]
        for title, kinds in _kinds(setup, track, eye):
            for kind, frames in kinds.items():
                count = int((inside := frames[scored]).sum())
                if count:
                    cell = f"{errors_px[inside].mean():.2f} ({count:,})"
                    cells.setdefault(title, {}).setdefault(kind, {})[name] = cell
                if 0 < count <= len(errors_px) / 2:  # most of a recording is no cause
                    candidates.append(
                        _Cause(count, f"the frames {kind} ({count:,})", errors_px[~inside].mean())
                    )
        causes.append(_cause(name, errors_px.mean(), candidates))
    tables = [Table("Bias, px", ["", "in x", "in y", "mean error", "without the bias"], bias_rows)]
    for title, columns in cells.items():
        rows = [[name, *(column.get(name, "") for column in columns.values())] for name in engines]
        tables.append(
            Table(f"Error {title}, px (frames)", ["", *columns], [row for row in rows if any(row[1:])])
        )
    return Diagnosis(causes, tables)


def _cause(name: str, mean_px: float, candidates: list[_Cause]) -> str:
    """Of those that explain nearly the most, the one with the fewest frames."""
    most_px = mean_px - min(one.without_px for one in candidates)
    if not most_px > _LEAST_CAUSE * mean_px:
        return f"{name} is off by {mean_px:.2f} px, with no single cause."
    cause = min(one for one in candidates if mean_px - one.without_px >= _NEARLY * most_px)
    return f"{name} is off by {mean_px:.2f} px. Without {cause.words}, it would be {cause.without_px:.2f} px."


def _kinds(setup: Setup, track: Track, eye: Movement) -> Iterator[tuple[str, Kinds]]:
    spans = [f"{low:,} to {high:,}" for low, high in pairwise(_EVENT_BOUNDS)]
    spans = [f"under {_EVENT_BOUNDS[0]}", *spans, f"{_EVENT_BOUNDS[-1]:,} or more"]
    rate = np.digitize(track.event_count, _EVENT_BOUNDS)
    yield "by event rate", {f"with {span} events": rate == index for index, span in enumerate(spans)}

    slow, fast = eye.speed_px_per_s < FIXATION_PX_PER_S, eye.speed_px_per_s >= SACCADE_PX_PER_S
    speeds = {
        f"at under {FIXATION_PX_PER_S} px/s": slow,
        f"at {FIXATION_PX_PER_S} to {SACCADE_PX_PER_S} px/s": ~(slow | fast | np.isnan(eye.speed_px_per_s)),
        f"at {SACCADE_PX_PER_S} px/s or more": fast,
    }
    yield "by eye speed", speeds

    if not setup.live:
        frames = np.arange(len(track))
        place = (frames % setup.window + 0.5) / setup.window
        short = frames >= len(track) - len(track) % setup.window
        first, last = ~short & (place < _WINDOW_END), ~short & (place > 1 - _WINDOW_END)
        places = {
            "in a window's first tenth": first,
            "in a window's middle": ~(first | last | short),
            "in a window's last tenth": last,
            "in the unfilled last window": short,
        }
        yield "by place in the window", places

    if eye.closed.any():
        after = ~eye.closed & (frames_since(eye.closed) <= _RECOVERY_FRAMES)
        before = ~(eye.closed | after) & (eye.frames_from_blink <= BLINK_MARGIN_FRAMES)
        around = {"just before a blink": before, "with the eye shut": eye.closed, "just after a blink": after}
        yield "around blinks", around | {"away from blinks": ~(before | eye.closed | after)}
