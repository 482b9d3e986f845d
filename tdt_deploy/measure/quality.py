"""What a headset needs of a track, besides a small error: steadiness, no lag, and real blinks.

Each function takes one entry for each recording, and pools them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tdt_deploy.measure.movement import BLINK_MARGIN_FRAMES, Movement, runs
from tdt_deploy.tracking.tracker import Track

LONGEST_LAG_FRAMES = 30
_LEAST_GAIN = 0.5
_STILL_EYE_PX = 1.0  # RMS, about the labels' mean
_SAME_BLINK_FRAMES = 5  # flags with a gap no longer than this are one blink
_LONGEST_OVERRUN_FRAMES = 50  # a lid has risen by then

Pairs = Sequence[tuple[np.ndarray, Movement]]


def follows(tracks: Pairs) -> bool:
    """Whether positions (N, 2) move at least half as far as the eye, by regression. Noise does not count."""
    both = [np.hstack([xy, eye.xy])[eye.open] for xy, eye in tracks if eye.open.any()]
    if not both:
        return False
    moved, wanted = np.hsplit(np.concatenate([rows - rows.mean(0) for rows in both]), 2)
    spread = (wanted**2).sum()
    return bool(spread < len(wanted) * _STILL_EYE_PX**2 or (moved * wanted).sum() >= _LEAST_GAIN * spread)


def jitter_px(tracks: Pairs) -> float | None:
    """The RMS step from frame to frame in fixations. None with none, or if the track does not follow."""
    steps = np.concatenate(
        [np.diff(xy.astype(float), axis=0)[eye.fixation[1:] & eye.fixation[:-1]] for xy, eye in tracks]
    )
    return float(np.sqrt((steps**2).sum(1).mean())) if len(steps) and follows(tracks) else None


def lag_frames(tracks: Pairs) -> int | None:
    """The delay at which the track lies closest to the labels in saccades, negative if it leads.

    None with no saccade, or if the track does not follow.
    """
    lags = np.array(sorted(range(-LONGEST_LAG_FRAMES, LONGEST_LAG_FRAMES + 1), key=abs))
    errors_px = np.zeros(len(lags))
    for xy, eye in tracks:
        frames = np.flatnonzero(eye.saccade)
        # A constant offset along a saccade would look like a delay.
        offset = np.median((xy - eye.xy)[eye.fixation], axis=0) if eye.fixation.any() else 0
        for index, lag in enumerate(lags):
            later = xy[(frames + lag).clip(0, len(xy) - 1)]
            errors_px[index] += np.hypot(*(later - offset - eye.xy[frames]).T).sum()
    return int(lags[errors_px.argmin()]) if np.ptp(errors_px) and follows(tracks) else None


@dataclass(frozen=True)
class Blinks:
    """Counts of whole blinks, not of frames."""

    labelled: int
    found: int  # of those
    flagged: int
    false: int  # of those

    @property
    def recall(self) -> float | None:
        return self.found / self.labelled if self.labelled else None

    @property
    def precision(self) -> float | None:
        """None where no blink is labelled, since such labels may not mark blinks at all."""
        return 1 - self.false / self.flagged if self.flagged and self.labelled else None


def count_blinks(flags: Pairs) -> Blinks:
    """A run of flags (N,) finds the labelled blinks that it comes near.

    It is false if it finds none that is new, or if it stays on long after: a stuck flag finds nothing.
    """
    labelled = found = flagged = false = 0
    for blink, eye in flags:
        shut, distance = _joined(eye.closed), eye.frames_from_blink
        seen = np.zeros(len(shut), bool)
        for start, stop in _joined(blink):
            if not eye.labelled[start:stop].any():
                continue
            near = (shut[:, 0] < stop + BLINK_MARGIN_FRAMES) & (start - BLINK_MARGIN_FRAMES < shut[:, 1])
            flagged += 1
            if (near & ~seen).any() and distance[start:stop].max() <= _LONGEST_OVERRUN_FRAMES:
                touched = near & (shut[:, 0] < stop) & (start < shut[:, 1])
                seen |= touched if touched.any() else near
            else:
                false += 1
        labelled += len(shut)
        found += int(seen.sum())
    return Blinks(labelled, found, flagged, false)


def _joined(flags: np.ndarray) -> np.ndarray:
    joined = flags.copy()
    edges = runs(flags)
    for stop, start in zip(edges[:-1, 1], edges[1:, 0], strict=True):
        if start - stop <= _SAME_BLINK_FRAMES:
            joined[stop:start] = True
    return runs(joined)


@dataclass(frozen=True)
class Quality:
    """Of what `track` and `LiveTracker` give by default. None is for what the labels cannot show."""

    mean_px: float
    jitter_px: float | None
    network_jitter_px: float | None  # before post-processing
    lag_frames: int | None
    valid: float | None  # the share of open-eye frames
    blink_precision: float | None
    blink_recall: float | None
    blinks: Blinks


def quality(tracks: Sequence[tuple[Track, Movement]], mean_px: float) -> Quality:
    positions = [(track.xy, eye) for track, eye in tracks]
    valid = np.concatenate([track.valid[eye.open] for track, eye in tracks])
    blinks = count_blinks([(track.blink, eye) for track, eye in tracks])
    return Quality(
        mean_px=mean_px,
        jitter_px=jitter_px(positions),
        network_jitter_px=jitter_px([(track.network_xy, eye) for track, eye in tracks]),
        lag_frames=lag_frames(positions),
        valid=float(valid.mean()) if len(valid) else None,
        blink_precision=blinks.precision,
        blink_recall=blinks.recall,
        blinks=blinks,
    )
