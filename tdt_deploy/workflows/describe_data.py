"""What a recording, or a folder of them, holds, as rows of text."""

import numpy as np

from tdt_deploy.dataset import Data, Recording
from tdt_deploy.errors import BadInput
from tdt_deploy.events.formats import open_events, reading
from tdt_deploy.events.source import ALL


def recording_rows(data: Data) -> list[tuple[str, str]]:
    """One recording is read whole. A folder gets a row for each, from what needs no framing."""
    recordings = data.recordings()
    if len(recordings) == 1:
        try:
            return _one_recording(recordings[0])
        except BadInput as error:
            if " --" not in str(error):  # no flag would help
                raise
            return [*_as_stored(recordings[0], data.columns), ("to read it", str(error))]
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


def _as_stored(recording: Recording, columns: str | None) -> list[tuple[str, str]]:
    """The facts from which to choose a sensor and a unit."""
    with reading(recording.path):
        chunks = open_events(recording.path, columns).read(ALL)
        count, low, high = zip(
            *((len(c.t), [*map(np.min, c)], [*map(np.max, c)]) for c in chunks), strict=True
        )
    ranges = zip("txyp", zip(*low, strict=True), zip(*high, strict=True), strict=True)
    return [
        ("kind", f"recording {recording.name}"),
        ("events", f"{sum(count):,}"),
        *((field, f"{min(least)} to {max(most)}") for field, least, most in ranges),
    ]


def _labels(recording: Recording) -> str:
    truth = recording.truth()
    if truth is None:
        return "none, or only zeros"
    return f"{np.isfinite(truth.xy[:, 0]).sum():,}, {truth.closed.sum():,} with the eye closed"
