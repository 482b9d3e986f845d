"""What a student learns from: the user's frames with the teacher's positions, and simulated eyes.

Positions, unlike logits or features, move with every augmentation. So the teacher sees each frame once, and
the student's steps cost no more than its own.
"""

import copy
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from tdt_deploy import spec
from tdt_deploy.dataset import Recording
from tdt_deploy.errors import BadInput
from tdt_deploy.files import atomic_path
from tdt_deploy.model.checkpoint import Checkpoint
from tdt_deploy.model.network import TDTracker
from tdt_deploy.simulator.recordings import eye_pool, simulate_frames
from tdt_deploy.spec import Progress, Representation
from tdt_deploy.training.cache import Cached
from tdt_deploy.training.fast import DTYPES, FastForm, native_precision

WINDOW = spec.DEFAULT_WINDOW
_AGREE_PX = 3
HELD_OUT_EVERY = 8
_MOST_JUDGED_FRAMES = 6_000
_TEACHER_S_A_FRAME, _TEACHER_START_S = 0.0015, 30  # at most 15% of the minutes, past a head start
_EYE_FRAMES, _EYES_AT_ONCE = 120, 16
_EYE_SEED = 1_000  # not one that export's check, the demo or the bundled weights use

Clip = tuple[np.ndarray, np.ndarray]  # frames (T, C, 60, 80), and labels (T, 2) that are NaN if unknown


def sample_clips(
    recordings: Sequence[Recording], frames: int, representation: Representation
) -> list[Iterator[Clip]]:
    """For each recording, its share of about `frames`, as windows from all over it. Nothing is read yet."""
    total = sum(recording.frame_count for recording in recordings)

    def clips(recording: Recording) -> Iterator[Clip]:
        count, truth = math.ceil(frames * recording.frame_count / total / WINDOW), recording.truth()
        for start, slices in recording.sample(count, WINDOW, representation):
            xy = truth.xy[start : start + len(slices)] if truth else np.full((len(slices), 2), np.nan)
            yield slices.frames, xy

    return [clips(recording) for recording in recordings]


class Teacher:
    def __init__(self, network: TDTracker, device: torch.device) -> None:
        self.spent_s = 0.0
        self._form, self._device = (
            FastForm(network, DTYPES[native_precision(device)]).to(device).eval(),
            device,
        )

    @torch.inference_mode()
    def targets(self, frames: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Its positions between the bins. A label is averaged in where the two agree, and wins where not."""
        start, filled = time.monotonic(), frames[np.arange(WINDOW).clip(max=len(frames) - 1)]
        logits = self._form(torch.from_numpy(filled)[None].to(self._device))
        xy = np.stack([_peak_mean(head[0, : len(frames)]).cpu().numpy() for head in logits], 1)
        self.spent_s += time.monotonic() - start
        agreed = np.linalg.norm(xy - labels, axis=1, keepdims=True) < _AGREE_PX
        return np.where(np.isnan(labels), xy, np.where(agreed, (xy + labels) / 2, labels))


def _peak_mean(logits: torch.Tensor) -> torch.Tensor:
    bins = torch.arange(logits.shape[-1], device=logits.device)
    far = (bins - logits.argmax(-1, keepdim=True)).abs() > spec.PEAK_BINS
    return (logits.masked_fill(far, -math.inf).softmax(-1) * bins).sum(-1)


def real_clips(
    folder: Path,
    checkpoint: Checkpoint,
    recordings: Sequence[Recording],
    held_out: Sequence[Recording],
    frames: int,
    device: torch.device,
    progress: Progress,
) -> tuple[list[Cached], list[Cached]]:
    """Those to learn from, with the teacher's positions, and those to judge on, with their labels."""
    representation = checkpoint.network.variant.representation
    frames = frames if held_out else max(frames, 3 * WINDOW * len(recordings))  # each has a third to spare
    teacher = Teacher(copy.deepcopy(checkpoint.network), device)

    def clips(source: Sequence[Recording], count: int, judged: bool) -> Iterator[Clip]:
        passed = 0
        for done, each in enumerate(sample_clips(source, count, representation)):
            progress("Reading" if judged else "Asking the teacher", done, len(source))
            for number, (clip, labels) in enumerate(each):
                if not held_out and judged != (number % HELD_OUT_EVERY == 2):
                    continue
                passed += len(clip)
                # A slow teacher sees clips from all over the data. Of the others, only labels can teach.
                if not judged and teacher.spent_s < _TEACHER_START_S + _TEACHER_S_A_FRAME * passed:
                    yield clip, teacher.targets(clip, labels)
                elif judged or not np.isnan(labels).all():
                    yield clip, labels

    # The two appear together, so that a run with other minutes cannot judge on what it has learnt.
    both = folder / "clips"
    if not both.exists():
        with atomic_path(both) as scratch:
            store_clips(scratch / "learn", clips(recordings, frames, False), representation)
            source, count = (held_out, _MOST_JUDGED_FRAMES) if held_out else (recordings, frames)
            if not store_clips(scratch / "judge", clips(source, count, True), representation):
                raise BadInput(
                    "No recording is over 2 s, so no part can be held out to judge on. Give --val."
                )
    learn, judged = (store_clips(both / name, (), representation) for name in ("learn", "judge"))
    return learn, judged


def simulated_clips(frames: int, representation: Representation, progress: Progress) -> Iterator[Clip]:
    """Short clips of many eyes. Their true positions are known, and the teacher may not know such eyes."""
    eyes = range(frames // _EYE_FRAMES)
    with eye_pool() as pool:
        for first in eyes[::_EYES_AT_ONCE]:  # a few at a time, so that memory stays flat
            progress("Simulating eyes", first, len(eyes))
            yield from pool.map(
                lambda index: simulate_frames(_EYE_SEED, index, _EYE_FRAMES, representation, index % 2 == 1),
                eyes[first:][:_EYES_AT_ONCE],
            )


def store_clips(folder: Path, clips: Iterable[Clip], representation: Representation) -> list[Cached]:
    """The clips on disk. If `folder` exists, they are read from there and `clips` is never started."""
    if not folder.exists():
        with atomic_path(folder) as scratch:
            scratch.mkdir()
            for number, (frames, xy) in enumerate(clips):
                frames.tofile(scratch / f"{number:06}.frames")
                np.save(scratch / f"{number:06}.npy", xy)
    paths = sorted(folder.glob("*.frames"))
    return [Cached(path, representation, np.load(path.with_suffix(".npy"))) for path in paths]
