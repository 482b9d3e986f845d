"""Recordings through an engine, into a CSV file and perhaps a video."""

from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from tdt_deploy.dataset import Data, as_data
from tdt_deploy.dataset.labels import STRIDE_20_HZ
from tdt_deploy.errors import BadInput, listed
from tdt_deploy.files import PathLike, atomic_path
from tdt_deploy.outputs import SUBMISSION, TRACK, VIDEO, check_outputs
from tdt_deploy.postprocess.stream import Postprocess
from tdt_deploy.report.video import check_video, filmed
from tdt_deploy.report.video_files import open_video
from tdt_deploy.runners.base import RunOptions
from tdt_deploy.runners.open import engine_files, kind_of, split_engine
from tdt_deploy.spec import Progress, no_progress
from tdt_deploy.tracking.predictions import Format, PredictionWriter
from tdt_deploy.tracking.tracker import PaperTrack, Tracker

_STRIDES = {100: 1, 20: STRIDE_20_HZ}


@dataclass(frozen=True)
class Tracked:
    output: Path
    recordings: int
    rows: int
    notes: tuple[str, ...]
    held_share: float | None  # of the frames, by the paper's rule if that was asked for


def track(
    data: PathLike | Data,
    engine: PathLike,
    output: PathLike,
    *,
    postprocess: Postprocess = True,
    format: Format = "table",
    rate_hz: int | None = None,
    video: PathLike | None = None,
    options: RunOptions = RunOptions(),
    progress: Progress = no_progress,
) -> Tracked:
    """The challenge's format has `rate_hz` rows a second: by default, one per label or else per frame."""
    if rate_hz is not None and (format != "challenge" or rate_hz not in _STRIDES):
        raise BadInput("--rate is 20 or 100, and needs --format challenge. The table has every frame.")
    if format not in get_args(Format):
        raise BadInput(f"The format is {format!r}. Choose from: {listed(get_args(Format))}.")
    if kind_of(split_engine(engine)[1]) != "checkpoint":
        options.refuse_checkpoint_options()
    data = as_data(data)
    kind = SUBMISSION if format == "challenge" else TRACK
    check_outputs([(output, kind), (video, VIDEO)], [*data.files(), *engine_files(engine)])
    recordings = data.recordings()
    for recording in recordings:  # a missing flag or label shows now, not after an hour of other recordings
        progress(f"Opening {recording.name}", 0, None)
        recording.check()
    if video:
        check_video(Path(video), recordings)
    total, done, held = sum(recording.frame_count for recording in recordings), 0, 0
    no_eye = []
    with (
        Tracker.open(engine, options) as tracker,
        atomic_path(output) as scratch,
        scratch.open("w", encoding="utf-8", newline="") as file,
        open_video(Path(video)) if video else nullcontext() as add_picture,
    ):
        runner = tracker.runner
        if options.window not in (None, runner.window):
            raise BadInput(f"{runner.path} has a fixed window of {runner.window}. Leave out --window.")
        writer = PredictionWriter(file, format)
        for recording, parts in zip(recordings, tracker.streams(recordings, postprocess), strict=True):
            frame = valid = 0
            for part in filmed(recording, parts, add_picture) if add_picture else parts:
                writer.write(recording, frame, part, _STRIDES[rate_hz] if rate_hz else recording.label_stride)
                frame, valid = frame + len(part), valid + int(part.valid.sum())
                if isinstance(part, PaperTrack):
                    held += int(part.held.sum())
                progress(f"Tracking {recording.name}", done + frame, total)
            done += frame
            if valid < frame / 2:
                no_eye.append(
                    f"No eye was found in {1 - valid / frame:.0%} of the frames of {recording.name}, whose "
                    "positions mean nothing there. Check that the camera sees one upright eye, and --crop."
                )
    notes = (*runner.notes, *(note for recording in recordings for note in recording.notes()), *no_eye)
    return Tracked(
        Path(output), len(recordings), writer.rows, notes, held / total if postprocess == "paper" else None
    )
