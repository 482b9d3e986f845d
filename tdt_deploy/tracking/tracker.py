"""Recordings in, one position per frame out."""

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tdt_deploy.dataset import Data, Recording, as_data
from tdt_deploy.errors import BadInput
from tdt_deploy.events.arrays import Arrays
from tdt_deploy.events.frames import Slices
from tdt_deploy.files import PathLike
from tdt_deploy.postprocess import Answer, CausalPostprocess, postprocess
from tdt_deploy.runners.base import Runner, RunOptions
from tdt_deploy.runners.open import open_runner
from tdt_deploy.tracking.sharing import Stream, lock_of


@dataclass(frozen=True)
class Track(Arrays):
    """One row per frame."""

    xy: np.ndarray  # (N, 2) float32, on the 80×60 grid
    confidence: np.ndarray  # (N,) float32
    t_us: np.ndarray  # (N,) int64: the slice's start, on the recording's clock
    event_count: np.ndarray  # (N,) int64
    blink_ratio: np.ndarray  # (N,) float64


def fill_windows(frames: np.ndarray, batch: int, window: int) -> np.ndarray:
    """Up to batch × window frames as one call's input, filled by repeating the last, as the authors do."""
    if missing := batch * window - len(frames):
        frames = np.concatenate([frames, np.broadcast_to(frames[-1], (missing, *frames.shape[1:]))])
    return frames.reshape(batch, window, *frames.shape[1:])


class Tracker:
    """Runs whole recordings through any engine: windowed, batched or live. Threads take turns."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self._lock = runner, lock_of(runner)

    @classmethod
    def open(cls, engine: PathLike, options: RunOptions = RunOptions()) -> "Tracker":
        return cls(open_runner(engine, options))

    def track(self, recording: Recording | Data | PathLike, postprocess: bool = False) -> Track:
        """With a live engine, `postprocess` is the causal form, as `LiveTracker` has it."""
        with self._lock:
            return Track.join(list(self.stream(recording, postprocess)))

    def stream(self, recording: Recording | Data | PathLike, postprocess: bool = False) -> Iterator[Track]:
        """`track` a piece at a time, in memory that does not grow with the recording.

        A live engine has one state, so its stream raises `BadInput` once another has begun.
        """
        live = self.runner.lookahead is not None
        parts = (self._by_tick if live else self._by_window)(_only_recording(recording))
        return _postprocessed(parts, live) if postprocess else parts

    def _by_window(self, recording: Recording) -> Iterator[Track]:
        runner = self.runner
        for slices in recording.windows(runner.batch * runner.window, runner.representation):
            with self._lock:
                xy, confidence = runner.run(fill_windows(slices.frames, runner.batch, runner.window))
            yield _track(xy.reshape(-1, 2)[: len(slices)], confidence.ravel()[: len(slices)], slices)

    def _by_tick(self, recording: Recording) -> Iterator[Track]:
        """Each answer belongs to an earlier frame. Empty frames after the last bring out the rest."""
        runner, lookahead = self.runner, self.runner.lookahead or 0
        waiting: deque[Slices] = deque()

        def inputs() -> Iterator[np.ndarray]:
            for slices in recording.chunks(runner.representation):
                waiting.append(slices)
                yield from slices.frames[:, None, None]
            yield from itertools.repeat(runner.signature.frames.zeros(), lookahead)

        answers = itertools.islice(map(Stream(runner).run, inputs()), lookahead, None)
        for first in answers:
            slices = waiting.popleft()
            xy, confidence = zip(first, *itertools.islice(answers, len(slices) - 1), strict=True)
            yield _track(np.concatenate(xy)[:, 0], np.concatenate(confidence)[:, 0], slices)

    def close(self) -> None:
        with self._lock:
            self.runner.close()

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _track(xy: np.ndarray, confidence: np.ndarray, slices: Slices) -> Track:
    return Track(xy, confidence, slices.t_us, slices.event_count, slices.blink_ratio)


def _postprocessed(parts: Iterator[Track], causal: bool) -> Iterator[Track]:
    parts, ahead = itertools.tee(parts)
    answers = (
        Answer(*row)
        for part in ahead
        for row in zip(
            *(column.tolist() for column in (part.xy, part.confidence, part.event_count, part.blink_ratio)),
            strict=True,
        )
    )
    held = (xy for xy, _ in map(CausalPostprocess(), answers)) if causal else postprocess(answers)
    for part in parts:
        yield replace(part, xy=np.array(list(itertools.islice(held, len(part))), np.float32))


def _only_recording(recording: Recording | Data | PathLike) -> Recording:
    if isinstance(recording, Recording):
        return recording
    data = as_data(recording)
    first, *others = data.recordings()
    if others:
        raise BadInput(
            f"{data.path} holds {len(others) + 1} recordings. Track each of Data(...).recordings()."
        )
    return first
