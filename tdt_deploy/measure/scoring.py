"""Tracks against the truth of the recordings that they came from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tdt_deploy.dataset import Data, Recording, Truth
from tdt_deploy.errors import listed
from tdt_deploy.manifest import RecordingId
from tdt_deploy.measure.movement import Movement
from tdt_deploy.measure.quality import Quality, quality
from tdt_deploy.metrics import Accuracy, accuracy
from tdt_deploy.tracking.tracker import Track

Tracks = Sequence[np.ndarray]  # positions (N, 2) for each recording


@dataclass(frozen=True)
class Truths:
    data: Data
    recordings: list[Recording]
    truths: list[Truth | None]

    @classmethod
    def read(cls, data: Data) -> "Truths":
        recordings = data.recordings()
        for recording in recordings:
            recording.check()
        return cls(data, recordings, [recording.truth() for recording in recordings])

    @property
    def labelled(self) -> list[Recording]:
        return [recording for recording, truth in zip(self.recordings, self.truths, strict=True) if truth]

    @cached_property
    def movements(self) -> list[Movement | None]:
        return [Movement.of(truth) if truth else None for truth in self.truths]

    def fingerprints(self) -> dict[str, str]:
        return {recording.name: recording.fingerprint() for recording in self.labelled}

    def score(self, tracks: Tracks, late_frames: int = 0) -> Accuracy | None:
        """Over all labelled recordings. With `late_frames`, against where the eye is that much later."""
        pairs = [
            (xy[: max(len(xy) - late_frames, 0)], truth.xy[late_frames:])
            for xy, truth in zip(tracks, self.truths, strict=True)
            if truth
        ]
        if all(np.isnan(truth_xy).all() for _, truth_xy in pairs):
            return None
        return accuracy(*map(np.concatenate, zip(*pairs, strict=True)))

    def score_each(self, tracks: Tracks) -> dict[str, Accuracy]:
        rows = zip(self.recordings, tracks, self.truths, strict=True)
        return {recording.name: accuracy(xy, truth.xy) for recording, xy, truth in rows if truth}

    def score_postprocessed(self, tracks: Sequence[Track]) -> Quality | None:
        scored = self.score([track.xy for track in tracks])
        pairs = [(track, eye) for track, eye in zip(tracks, self.movements, strict=True) if eye]
        return quality(pairs, scored.mean_px) if scored else None

    def notes(self) -> list[str]:
        return [note for recording in self.recordings for note in recording.notes()] + self._truth_notes()

    def _truth_notes(self) -> list[str]:
        unlabelled = [
            recording.name for recording, truth in zip(self.recordings, self.truths, strict=True) if not truth
        ]
        if not unlabelled:
            return []
        if not self.labelled:
            return [
                f"{self.data.path} has no truth (no labels, or only zeros), so no error was measured on it."
            ]
        return [
            f"Left out of the accuracy, having no truth (no labels, or only zeros): {listed(unlabelled)}."
        ]

    def calibration_notes(self, calibrated_on: Iterable[RecordingId]) -> list[str]:
        fingerprints = {source.fingerprint for source in calibrated_on}
        seen = [recording.name for recording in self.recordings if recording.fingerprint() in fingerprints]
        if not seen:
            return []
        return [
            f"It was calibrated on {listed(seen)}, so its figures there may flatter it. Score on "
            "other recordings."
        ]
