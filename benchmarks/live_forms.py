"""Mean error of the live forms, beside running the whole window again at every tick."""

import numpy as np
import torch
from common import Row, Setup, run

from tdt_deploy import Tracker, export
from tdt_deploy.decoding import decode
from tdt_deploy.metrics import accuracy, drift_px
from tdt_deploy.model.checkpoint import load_checkpoint
from tdt_deploy.model.live import clip_features, window_features

FORMS = {"sliding": {"live_form": "sliding"}, "carried": {}, "carried int8": {"precision": "int8"}}


@torch.inference_mode()
def rerun(network, frames: np.ndarray, window: int, lookaheads: list[int]) -> dict[int, np.ndarray]:
    """The network's answers over the window that ends at each tick.

    Only a window's first and last three frames depend on where it is cut, so the others are convolved once.
    """
    stream, answers = torch.tensor(frames), []
    starts = clip_features(network, stream[1:].unfold(0, 6, 1).movedim(-1, 1))
    for tick, features in enumerate(window_features(network, stream, window)):
        if tick >= window:
            features[:, :3] = next(starts)[:, :3]
        answers.append(decode(*map(np.asarray, network.logits(features))).xy[0])
    whole = decode(*map(np.asarray, network(stream[None, -window:]))).xy[0]
    assert drift_px(answers[-1], whole) < 0.05, "the shortcut must give the whole window's answers"
    return {late: np.array([xy[-1 - late] for xy in answers[late:]]) for late in lookaheads}


def measure(setup: Setup) -> list[Row]:
    network, lookaheads = load_checkpoint(setup.checkpoint).network, [1] if setup.quick else [0, 3, 10]
    engines = {(form, late): setup.folder / f"{form}-{late}.onnx" for form in FORMS for late in lookaheads}
    for (form, late), path in engines.items():
        shape = {"window": setup.window, "live": True, "lookahead": late, **FORMS[form]}
        export(setup.checkpoint, path, calib=setup.calib, max_drift=100, **shape)
    rows = []
    for recording in setup.data.recordings():
        frames = np.concatenate([slices.frames for slices in recording.chunks()])
        for late, again in rerun(network, frames, setup.window, lookaheads).items():
            xy = {"whole window again": again}
            for form in FORMS:
                with Tracker.open(engines[form, late]) as tracker:
                    xy[form] = tracker.track(recording).network_xy[: len(again)]
            truth = recording.truth().xy[: len(again)]
            errors = {form: round(accuracy(positions, truth).mean_px, 3) for form, positions in xy.items()}
            drift = round(drift_px(xy["carried int8"], xy["carried"]), 3)
            rows.append({"recording": recording.name, "lookahead": late, **errors, "int8 drift": drift})
    return rows


if __name__ == "__main__":
    run(__doc__, measure)
