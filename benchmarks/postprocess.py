"""What post-processing does to each engine's track: error, jitter, lag, blinks and validity."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from common import Row, report

from tdt_deploy import Data, Tracker, simulate
from tdt_deploy.measure.movement import Movement
from tdt_deploy.measure.quality import count_blinks, jitter_px, lag_frames
from tdt_deploy.metrics import accuracy


def measure(engine: str, data: Data) -> Row:
    truths = [recording.truth() for recording in data.recordings()]
    with Tracker.open(engine) as tracker:
        tracks = [tracker.track(recording) for recording in data.recordings()]
    eyes = [Movement.of(truth) for truth in truths]

    def paired(field: str) -> list[tuple[np.ndarray, Movement]]:
        return [(getattr(track, field), eye) for track, eye in zip(tracks, eyes, strict=True)]

    def change(figures: list[float | None], form: str) -> str:
        return " → ".join("none" if figure is None else format(figure, form) for figure in figures)

    both = [paired("network_xy"), paired("xy")]
    errors_px = np.array([[accuracy(xy, eye.xy).mean_px for xy, eye in pairs] for pairs in both])
    blinks = count_blinks(paired("blink"))
    return {
        "engine": Path(engine).stem,
        "error px": change(errors_px.mean(1).tolist(), ".2f"),
        "worst change": f"{(errors_px[1] - errors_px[0]).max():+.2f}",
        "jitter px": change([*map(jitter_px, both)], ".2f"),
        "lag frames": change([*map(lag_frames, both)], "d"),
        "blinks": f"{blinks.found} of {blinks.labelled} found, {blinks.false} false",
        "valid": f"{np.concatenate([valid[~eye.closed] for valid, eye in paired('valid')]).mean():.1%}",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", default=["demo"])
    parser.add_argument("--data", help="labelled recordings (default: simulated eyes)")
    parser.add_argument("--json", metavar="FILE")
    parser.add_argument("--quick", action="store_true", help="one short eye, to check the script")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not given.data:
            simulate(folder, *((1, 0.5) if given.quick else (50, 5)), seed=23)
        report([measure(engine, Data(given.data or folder)) for engine in given.engines], given.json)
