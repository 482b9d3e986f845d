"""What the eye does in each frame, by its labels alone: a track has no say in where it is judged."""

from dataclasses import dataclass

import numpy as np

from tdt_deploy.dataset import Truth
from tdt_deploy.dataset.labels import STRIDE_20_HZ
from tdt_deploy.spec import SLICE_US

FIXATION_PX_PER_S, SACCADE_PX_PER_S = 10, 50
BLINK_MARGIN_FRAMES = 10  # labels mark a shut eye, and the lid moves for about this long on each side
_SPEED_FRAMES = 2  # on each side. Labels are whole sensor pixels, too coarse for a single step


@dataclass(frozen=True)
class Movement:
    xy: np.ndarray  # (N, 2): the labels, joined by lines where they are at 20 Hz; NaN in longer gaps
    closed: np.ndarray  # (N,) bool
    speed_px_per_s: np.ndarray  # (N,): NaN near a gap or an end

    @classmethod
    def of(cls, truth: Truth) -> "Movement":
        frames = np.arange(len(truth.xy))
        known = np.flatnonzero(~np.isnan(truth.xy).any(1))
        before = known[(known.searchsorted(frames, "right") - 1).clip(0)]
        after = known[known.searchsorted(frames).clip(max=len(known) - 1)]
        bridged = (before <= frames) & (frames <= after) & (after - before <= STRIDE_20_HZ)
        xy = np.stack([np.interp(frames, known, column) for column in truth.xy[known].T], 1)
        xy[~bridged] = np.nan
        # The farthest that the eye gets from where it was, so that a there-and-back is no fixation.
        padded = np.pad(xy, ((_SPEED_FRAMES, _SPEED_FRAMES), (0, 0)), constant_values=np.nan)
        span = 2 * _SPEED_FRAMES
        reach_px = np.max(
            [np.hypot(*(padded[n : n + len(xy)] - padded[: len(xy)]).T) for n in range(1, span + 1)], axis=0
        )
        return cls(xy, truth.closed | (bridged & truth.closed[before]), reach_px / (span * SLICE_US / 1e6))

    @property
    def labelled(self) -> np.ndarray:
        return ~np.isnan(self.xy[:, 0])

    @property
    def frames_from_blink(self) -> np.ndarray:
        """(N,): 0 where the eye is shut, and infinite if it never is."""
        return np.minimum(frames_since(self.closed), frames_since(self.closed[::-1])[::-1])

    @property
    def open(self) -> np.ndarray:
        return self.labelled & (self.frames_from_blink > BLINK_MARGIN_FRAMES)

    @property
    def fixation(self) -> np.ndarray:
        return self.open & (self.speed_px_per_s < FIXATION_PX_PER_S)

    @property
    def saccade(self) -> np.ndarray:
        return self.open & (self.speed_px_per_s >= SACCADE_PX_PER_S)


def frames_since(flags: np.ndarray) -> np.ndarray:
    """(N,): since the last True, and infinite before the first."""
    frames = np.arange(len(flags))
    return frames - np.maximum.accumulate(np.where(flags, frames, -np.inf))


def runs(flags: np.ndarray) -> np.ndarray:
    """(R, 2): the start and the stop of each run of True."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
