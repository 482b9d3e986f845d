"""What a recording, or a folder of them, holds, as rows of text."""

import numpy as np

from tdt_deploy.dataset import Data, Recording


def recording_rows(data: Data) -> list[tuple[str, str]]:
    """One recording is read whole. A folder gets a row for each, from what needs no framing."""
    recordings = data.recordings()
    if len(recordings) == 1:
        return _one_recording(recordings[0])
    frames = sum(recording.frame_count for recording in recordings)
    return [
        ("kind", f"{len(recordings)} recordings, {frames:,} frames"),
        *(
            (one.name, f"{one.frame_count:,} frames, {one.sensor}; labels: {_labels(one)}")
            for one in recordings
        ),
    ]


def _one_recording(recording: Recording) -> list[tuple[str, str]]:
    recording.check()
    counts, starts_us = [], []
    for slices in recording.chunks():
        counts.append(slices.event_count)
        starts_us += [int(slices.t_us[0]), int(slices.t_us[-1])]
    count = np.concatenate(counts)
    slice_ms = (starts_us[-1] - starts_us[0]) / (len(count) - 1) / 1e3 if len(count) > 1 else 10
    return [
        ("kind", f"recording {recording.name}"),
        ("sensor", str(recording.sensor)),
        ("frames", f"{len(count):,} of {slice_ms:.3g} ms: {len(count) * slice_ms / 1e3:,.2f} s"),
        ("starts at", f"{starts_us[0]} µs"),
        (
            "events",
            f"{count.sum():,}; in a slice, {np.median(count):,.0f} typically and {count.max():,} at most",
        ),
        ("labels", _labels(recording)),
        *(("note", note) for note in recording.notes()),
    ]


def _labels(recording: Recording) -> str:
    truth = recording.truth()
    if truth is None:
        return "none, or only zeros"
    return f"{np.isfinite(truth.xy[:, 0]).sum():,}, {truth.closed.sum():,} with the eye closed"
