"""The causal student keeps its state for a whole stream, so nothing may build up in it."""

import numpy as np
import pytest

from tdt_deploy import export
from tdt_deploy.metrics import drift_px
from tdt_deploy.runners.open import open_runner
from tdt_deploy.simulator.recordings import simulate_frames


@pytest.fixture(scope="module")
def eyes():
    return [simulate_frames(4242, index, 150, "binary_map") for index in range(6)]


@pytest.fixture(scope="module")
def engine(tmp_path_factory, eyes):
    path = tmp_path_factory.mktemp("student") / "a.onnx"
    return export("demo-live", path, recipe="live", calib=eyes[0][0], max_drift=9).paths[0]


def positions(runner, frames):
    return np.array([runner.run(frame[None, None]).xy[0, 0] for frame in frames])


@pytest.mark.parametrize("minutes", [0.5, pytest.param(10, marks=pytest.mark.slow)])
def test_it_is_as_accurate_after_a_long_stream_with_silences(engine, eyes, minutes):
    def error_px(runner):
        return np.mean([drift_px(positions(runner, frames)[50:], xy[50:]) for frames, xy in eyes])

    with open_runner(engine) as runner:
        fresh_px = error_px(runner)
        for _ in range(round(2 * minutes)):
            error_px(runner)
            positions(runner, np.zeros((2100, 2, 60, 80), np.uint8))
        assert error_px(runner) < fresh_px + 0.15 and fresh_px < 2.5
