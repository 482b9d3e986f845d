"""The frames that the engines got most wrong, or doubted most, with what the engines made of them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from tdt_deploy.dataset import Recording
from tdt_deploy.measure.scoring import Truths
from tdt_deploy.measure.session import Measured
from tdt_deploy.metrics import distances_px
from tdt_deploy.runners.base import Runner
from tdt_deploy.runners.open import open_runner
from tdt_deploy.tracking.tracker import fill_windows

_APART_FRAMES = 20  # neighbours would all show one blink


@dataclass(frozen=True)
class WorstFrame:
    recording: str
    frame: int
    truth_xy: np.ndarray | None  # (2,)
    events: np.ndarray  # (60, 80)
    xy: list[np.ndarray]  # (2,) for each engine: the network's own
    confidences: list[float]
    heatmaps: list[np.ndarray]  # (60, 80) for each engine: the product of its two heads


def worst_frames(measured: Sequence[Measured], truths: Truths, count: int) -> list[WorstFrame]:
    """The worst first: by the largest error of any engine or, with no labels at all, the least confidence."""
    with ExitStack() as stack:
        runners = [stack.enter_context(open_runner(own.engine, own.options)) for own in measured]
        found = []
        for _, index, frame in sorted(_peaks(truths, measured, count), key=lambda peak: -peak[0])[:count]:
            recording, truth = truths.recordings[index], truths.truths[index]
            # A recording with its own slices may hold only the frames that the engines read.
            shown = runners[0].representation if recording.own_slices else "event_frame"
            found.append(
                WorstFrame(
                    recording.name,
                    frame,
                    truth.xy[frame] if truth else None,
                    abs(recording.between(frame, frame + 1, shown).frames[0]).sum(0) ** 0.5,
                    [own.tracks[index].network_xy[frame] for own in measured],
                    [own.tracks[index].confidence[frame] for own in measured],
                    [_heatmap(runner, recording, frame) for runner in runners],
                )
            )
    return found


def _peaks(truths: Truths, measured: Sequence[Measured], count: int) -> Iterator[tuple[float, int, int]]:
    """Each recording's worst, as badness, recording and frame."""
    labelled = bool(truths.labelled)
    for index, truth in enumerate(truths.truths):
        tracks = [own.tracks[index] for own in measured]
        if truth:
            badness = np.max([distances_px(track.network_xy, truth.xy) for track in tracks], axis=0)
        elif labelled:
            continue
        else:
            badness = -np.min([track.confidence for track in tracks], axis=0)
        for _ in range(count):
            if np.isnan(badness).all():
                break
            frame = int(np.nanargmax(badness))
            yield badness[frame], index, frame
            badness[max(frame - _APART_FRAMES, 0) : frame + _APART_FRAMES + 1] = np.nan


def _heatmap(runner: Runner, recording: Recording, frame: int) -> np.ndarray:
    """From the same call that tracked this frame."""
    if runner.lookahead is None:
        count = runner.batch * runner.window
        start = frame - frame % count
        frames = recording.between(start, start + count, runner.representation).frames
        x, y = (
            logits.reshape(count, -1)[frame - start]
            for logits in runner.logits(fill_windows(frames, runner.batch, runner.window))
        )
    else:
        stop = frame + runner.lookahead + 1
        start = max(stop - runner.memory_frames, 0)
        frames = recording.between(start, stop, runner.representation).frames
        runner.reset()
        for one in [*frames, *[np.zeros_like(frames[0])] * (stop - start - len(frames))]:
            x, y = runner.logits(one[None, None])
    return np.outer(softmax(y), softmax(x))
