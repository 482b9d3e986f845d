"""examples/cpp against Python. `.ci/cpp` builds the program, and names it in TDT_TRACK_EYE."""

import os
import subprocess

import numpy as np
import pytest

from tdt_deploy import Data, LiveTracker, export
from tdt_deploy.model.probe import probe_frames

PROGRAM = os.environ.get("TDT_TRACK_EYE")
pytestmark = pytest.mark.skipif(not PROGRAM, reason="run by .ci/cpp, which builds the program")


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    path = tmp_path_factory.mktemp("cpp") / "live.onnx"
    return export("demo", path, live=True, lookahead=2, calib=probe_frames(12)).paths[0]


@pytest.fixture
def track_eye(cli, engine, tmp_path):
    cli("postprocess", "-o", tmp_path / "postprocess.onnx")

    def run(text, engine=engine):
        arguments = [PROGRAM, engine, tmp_path / "postprocess.onnx", "640", "480"]
        return subprocess.run(arguments, input=text, capture_output=True, text=True)

    return run


def test_a_real_recording_with_a_blink_and_a_gap_gives_pythons_positions(track_eye, engine, event_data):
    events = np.concatenate(list(Data(event_data / "train" / "12_2").recordings()[0].events()))
    events = events[events["t"] > events["t"][0] + 3_700_000]
    events["t"][events["t"] > events["t"][0] + 400_000] += 654_321
    with LiveTracker.open(engine) as tracker:
        wanted = np.array(
            [(p.t_us, p.x, p.y, p.blink, p.valid) for p in tracker.push(events) + tracker.flush()]
        )
    done = track_eye("".join(f"{t} {x} {y} {p:d}\n" for t, x, y, p in events[[*"txyp"]].tolist()))
    assert done.returncode == 0, done.stderr
    got = np.loadtxt(done.stdout.splitlines(), delimiter=",", skiprows=1)
    np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-3)
    assert len(got) > 200 and got[:, 3].any() and np.ptp(got[:, 1]) > 10


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("t x y p\n", "Event 1 is not four"),
        ("0 1 1 1\n5 640 1 1\n", "Event 2 is off the sensor"),
        ("50 1 1 1\n5 1 1 1\n", "Sort the events"),
        ("0 1 1 1\n9999999999 1 1 1\n", "Split the stream"),
        ("", "no events"),
    ],
)
def test_bad_events_are_named(track_eye, text, message):
    done = track_eye(text)
    assert done.returncode == 2 and message in done.stderr


def test_an_engine_that_is_not_live_is_refused(track_eye, tmp_path):
    assert "export --live" in track_eye("0 1 1 1\n", tmp_path / "postprocess.onnx").stderr
