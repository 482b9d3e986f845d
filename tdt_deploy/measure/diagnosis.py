"""Why a recording scores badly: its bias, and its error in each kind of frame."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tdt_deploy.measure.movement import (
    BLINK_MARGIN_FRAMES,
    FIXATION_PX_PER_S,
    SACCADE_PX_PER_S,
    Movement,
    frames_since,
)
from tdt_deploy.measure.results import Setup
from tdt_deploy.tracking.tracker import Track

_EVENT_BOUNDS = (100, 300, 1_000, 3_000)
_WINDOW_END = 0.1  # of its frames
_RECOVERY_FRAMES = 30
_LEAST_CAUSE = 0.1  # of the mean error
_NEARLY = 0.7

Kinds = dict[str, np.ndarray]  # which frames (N,) are of each kind


@dataclass(frozen=True)
class Bias:
    x_px: float
    y_px: float
    frames: int
    without_px: float  # the mean error that would be left


@dataclass(frozen=True)
class Group:
    """The frames of one kind."""

    split: str  # such as "by eye speed"
    kind: str
    frames: int
    mean_px: float
    without_px: float  # the mean error of the other frames


@dataclass(frozen=True)
class Diagnosis:
    mean_px: float
    bias: Bias
    groups: list[Group]

    def cause(self) -> Bias | Group | None:
        """Of those that explain nearly the most, the one with the fewest frames."""
        few = [group for group in self.groups if group.frames <= self.bias.frames / 2]  # most is no cause
        candidates: list[Bias | Group] = [self.bias, *few]
        most_px = self.mean_px - min(one.without_px for one in candidates)
        if not most_px > _LEAST_CAUSE * self.mean_px:
            return None
        near = (one for one in candidates if self.mean_px - one.without_px >= _NEARLY * most_px)
        return min(near, key=lambda one: (one.frames, one.without_px))


def diagnose(setup: Setup, track: Track, truth_xy: np.ndarray, eye: Movement) -> Diagnosis:
    """Of the network's own positions, over the frames that are scored."""
    scored = ~np.isnan(truth_xy).any(1)
    offsets = (track.network_xy - truth_xy)[scored]
    errors_px, (x, y) = np.hypot(*offsets.T), np.median(offsets, axis=0)
    groups = []
    for split, kinds in _kinds(setup, track, eye):
        for kind, frames in kinds.items():
            inside_px, others_px = errors_px[frames[scored]], errors_px[~frames[scored]]
            if len(inside_px):
                without_px = others_px.mean() if len(others_px) else 0.0
                groups.append(Group(split, kind, len(inside_px), inside_px.mean(), without_px))
    bias = Bias(x, y, len(errors_px), np.hypot(*(offsets - (x, y)).T).mean())
    return Diagnosis(errors_px.mean(), bias, groups)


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
