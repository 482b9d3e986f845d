"""Recordings in, one position per frame out."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tdt_deploy.dataset import Data, Recording, as_data
from tdt_deploy.dataset.read_ahead import read_ahead
from tdt_deploy.errors import BadInput
from tdt_deploy.events.arrays import Arrays
from tdt_deploy.events.frames import Slices
from tdt_deploy.files import PathLike
from tdt_deploy.postprocess.paper import paper_rule
from tdt_deploy.postprocess.stream import Postprocess, Postprocessor, check_choice
from tdt_deploy.runners.base import Runner, RunOptions
from tdt_deploy.runners.open import open_runner
from tdt_deploy.tracking.sharing import Stream

_TICKS_A_PIECE = 100  # enough to spread the cost of a call to the post-processing
_Answered = tuple[Slices, np.ndarray, np.ndarray]  # with their logits, (N, 80) and (N, 60)


@dataclass(frozen=True)
class Track(Arrays):
    """One row per frame."""

    xy: np.ndarray  # (N, 2) float32, on the 80×60 grid
    confidence: np.ndarray  # (N,) float32
    t_us: np.ndarray  # (N,) int64: the slice's start, on the recording's clock
    event_count: np.ndarray  # (N,) int64
    blink_ratio: np.ndarray  # (N,) float64
    blink: np.ndarray  # (N,) bool: the lid is shut
    valid: np.ndarray  # (N,) bool: an eye has been found, and is still there
    network_xy: np.ndarray  # (N, 2) float32: the network's own positions, whatever `postprocess` is


@dataclass(frozen=True)
class PaperTrack(Track):
    held: np.ndarray  # (N,) bool: the paper's rule put an earlier position here


def fill_windows(frames: np.ndarray, batch: int, window: int) -> np.ndarray:
    """Up to batch × window frames as one call's input, filled by repeating the last, as the authors do."""
    if missing := batch * window - len(frames):
        frames = np.concatenate([frames, np.broadcast_to(frames[-1], (missing, *frames.shape[1:]))])
    return frames.reshape(batch, window, *frames.shape[1:])


class Tracker:
    """Runs whole recordings through any engine: windowed, batched or live. Threads take turns."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner

    @classmethod
    def open(cls, engine: PathLike, options: RunOptions = RunOptions()) -> "Tracker":
        return cls(open_runner(engine, options))

    def track(self, recording: Recording | Data | PathLike, postprocess: Postprocess = True) -> Track:
        """`postprocess` chooses only `xy`: False gives the network's own, and "paper" the paper's rule."""
        with self.runner.lock:
            parts = list(self.stream(recording, postprocess))
        return type(parts[0]).join(parts)

    def stream(
        self, recording: Recording | Data | PathLike, postprocess: Postprocess = True
    ) -> Iterator[Track]:
        """`track` a piece at a time, in memory that does not grow with the recording.

        A live engine has one state, so its stream raises `BadInput` once another has begun.
        """
        return next(self.streams([_only_recording(recording)], postprocess))

    def streams(
        self, recordings: Sequence[Recording], postprocess: Postprocess = True
    ) -> Iterator[Iterator[Track]]:
        """A `stream` for each, to be finished in turn. Short recordings share a batched engine's calls."""
        check_choice(postprocess)
        each = (
            self._by_window(recordings) if self.runner.lookahead is None else map(self._by_tick, recordings)
        )
        tracks = (self._tracks(answered, bool(postprocess)) for answered in each)
        return map(_by_paper_rule, tracks) if postprocess == "paper" else tracks

    def _tracks(self, answered: Iterator[_Answered], postprocessed: bool) -> Iterator[Track]:
        postprocessor = Postprocessor(self.runner.representation)
        for slices, logits_x, logits_y in answered:
            answers = postprocessor(slices.frames[None], logits_x[None], logits_y[None])
            xy, network_xy, confidence, blink, valid = (column[0].copy() for column in answers)
            yield Track(
                xy if postprocessed else network_xy.copy(),
                confidence,
                slices.t_us,
                slices.event_count,
                slices.blink_ratio,
                blink,
                valid,
                network_xy,
            )

    def _by_window(self, recordings: Sequence[Recording]) -> Iterator[Iterator[_Answered]]:
        runner = self.runner
        windows = (
            (number, slices)
            for number, recording in enumerate(recordings)
            for slices in recording.windows(runner.window, runner.representation)
        )

        def answers() -> Iterator[tuple[int, _Answered]]:
            for batch in read_ahead(iter(lambda: list(itertools.islice(windows, runner.batch)), [])):
                filled = [fill_windows(slices.frames, 1, runner.window)[0] for _, slices in batch]
                frames = filled[0] if len(filled) == 1 else np.concatenate(filled)
                with self.runner.lock:
                    logits = runner.logits(fill_windows(frames, runner.batch, runner.window))
                for (number, slices), x, y in zip(batch, *logits, strict=False):
                    yield number, (slices, x[: len(slices)], y[: len(slices)])

        def own(group: Iterator[tuple[int, _Answered]]) -> Iterator[_Answered]:
            return (answered for _, answered in group)

        return (own(group) for _, group in itertools.groupby(answers(), lambda pair: pair[0]))

    def _by_tick(self, recording: Recording) -> Iterator[_Answered]:
        """Each answer belongs to an earlier frame. Empty frames after the last bring out the rest."""
        runner, lookahead = self.runner, self.runner.lookahead or 0
        waiting: deque[Slices] = deque()

        def inputs() -> Iterator[np.ndarray]:
            for slices in recording.windows(_TICKS_A_PIECE, runner.representation):
                waiting.append(slices)
                yield from slices.frames[:, None, None]
            yield from itertools.repeat(runner.signature.frames.zeros(), lookahead)

        answers = itertools.islice(map(Stream(runner).logits, inputs()), lookahead, None)
        for first in answers:
            slices = waiting.popleft()
            x, y = zip(first, *itertools.islice(answers, len(slices) - 1), strict=True)
            yield slices, np.concatenate(x)[:, 0], np.concatenate(y)[:, 0]

    def close(self) -> None:
        with self.runner.lock:
            self.runner.close()

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _by_paper_rule(parts: Iterator[Track]) -> Iterator[Track]:
    parts, ahead = itertools.tee(parts)
    rows = (np.column_stack([part.network_xy, part.confidence, part.blink_ratio]).tolist() for part in ahead)
    points = paper_rule(itertools.chain.from_iterable(rows))
    for part in parts:
        ruled = np.array(list(itertools.islice(points, len(part))), np.float32)
        yield PaperTrack(**vars(part) | {"xy": ruled[:, :2]}, held=ruled[:, 2] > 0)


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
