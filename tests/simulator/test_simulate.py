import re
import subprocess
import sys
import threading
import time

import h5py
import numpy as np
import pytest

from tdt_deploy import Data
from tdt_deploy.simulator import recordings
from tdt_deploy.simulator.camera import EVENT, Camera
from tdt_deploy.simulator.eye import CELLS_PER_PX, SHAPE, Eye
from tdt_deploy.simulator.motion import Motion, draw_motion
from tdt_deploy.simulator.recordings import simulate


@pytest.fixture(scope="module")
def eyes(tmp_path_factory):
    return simulate(tmp_path_factory.mktemp("eyes"), recordings=10, seconds=1.1, seed=3)


def stored(folder):
    with h5py.File(folder / f"{folder.name}.h5") as file:
        return file["events"][:]


def test_the_files_have_the_layout_of_3et(eyes):
    assert eyes[0].parts[-3:] == ("event_data", "train", "3_1")
    for folder in eyes:
        events, lines = stored(folder), (folder / "label.txt").read_text().splitlines()
        assert events.dtype == np.dtype([(field, "<u8") for field in "txyp"])
        assert events["t"][0] == 0 and 1_090_000 < events["t"][-1] < 1_100_000
        assert (np.diff(events["t"].astype(np.int64)) >= 0).all()
        assert events["x"].max() < 640 and events["y"].max() < 480 and set(np.unique(events["p"])) == {0, 1}
        assert len(lines) == 110 and all(re.fullmatch(r"\(\d+, \d+, [01]\)", line) for line in lines)


def test_an_eye_depends_on_the_seed_and_its_number_alone(eyes, tmp_path):
    [again], [other] = (simulate(tmp_path / str(seed), 1, 1.1, seed) for seed in (3, 4))
    assert np.array_equal(stored(again), stored(eyes[0]))
    assert len({(folder / "label.txt").read_text() for folder in [*eyes, other]}) == 11


def test_events_are_where_and_when_the_labels_move(eyes):
    pairs, moving, still = [], [], []
    for recording in Data(eyes[0].parent).recordings():
        [slices], truth = recording.windows(110), recording.truth()
        speed = np.hypot(*np.diff(truth.xy, axis=0).T)
        rate = (slices.event_count / np.median(slices.event_count))[:-1]
        moving += rate[speed > 0.7].tolist()
        still += rate[speed == 0].tolist()
        for at in np.flatnonzero((speed > 0.7) & ~truth.closed[:-1]):
            y, x = np.nonzero(slices.frames[at].max(0) == 15)
            pairs += [(truth.xy[at], (x.mean(), y.mean()))] if len(x) > 10 else []
    labels, centres = np.array(pairs).swapaxes(0, 1)
    own, shuffled = (np.median(np.hypot(*(xy - centres).T)) for xy in (labels, labels[::-1]))
    assert len(pairs) > 20 and own < shuffled / 2
    assert np.median(moving) > 5 * np.median(still)


@pytest.mark.parametrize("seed", range(3))
def test_the_label_is_the_centre_of_the_drawn_pupil(seed):
    eye = Eye(np.random.default_rng(seed))
    eye.upper, eye.lower, eye.glint_light = 0.9, 0.6, 0  # nothing hides it
    eye.pupil, eye.iris_texture.height = eye.iris / 4, 0
    same = np.ones((2, 1))
    motion = Motion(same * [0.2, 0.05], same * [0.03, -0.02], np.zeros(2), np.array([0.6, 1]))
    narrow, wide = eye.render(motion)
    ring = narrow - wide
    y, x = (np.indices(SHAPE) + 0.5) / CELLS_PER_PX
    centre = [np.average(axis, weights=ring) for axis in (x, y)]
    assert np.allclose(centre, eye.pupil_px(motion)[0], atol=0.15)


def test_a_brightening_patch_fires_on_events_and_a_darkening_one_off_events():
    pictures = np.zeros((10, *SHAPE), np.float32)
    pictures[5:, 10:20, 30:40], pictures[5:, 80:90, 100:110] = 1, -1
    events = Camera(np.random.default_rng(0), pictures[0]).events(pictures)
    t, x, y = (events[field].astype(int) for field in "txy")
    bright, dark = (x // 40 == 3) & (y // 40 == 1), (x // 40 == 10) & (y // 40 == 8)
    assert (bright | dark).mean() > 0.8 and (t[bright | dark] >= 25_000).mean() > 0.99
    assert events["p"][bright].mean() > 0.99 and events["p"][dark].mean() < 0.01


def test_the_activities_differ():
    def motion(activity):
        drawn = draw_motion(np.random.default_rng(0), activity, 12_000)
        return np.diff(drawn.gaze[:, 0]), (drawn.closure > 0.7).mean()

    (saccades, closed), (reading, _), (pursuit, _) = map(motion, ("saccades", "reading", "pursuit"))
    assert abs(saccades).max() > 2 * abs(pursuit).max()
    assert np.median(abs(pursuit)) > 1.3 * np.median(abs(saccades))
    assert abs(np.sign(reading[abs(reading) > 0.01]).mean()) > 0.2  # many steps along, one sweep back
    assert motion("blinks")[1] > 2 * closed > 0


@pytest.mark.parametrize(
    "flags", [("--seconds", 0), ("--seconds", "nan"), ("--seconds", 1e9), ("--recordings", 0), ("--seed", -1)]
)
def test_bad_settings_are_refused_and_write_nothing(cli, tmp_path, flags):
    cli("simulate", "-o", tmp_path / "eyes", *flags, code=2)
    assert not list(tmp_path.iterdir())


def test_the_command_never_writes_over_a_folder(cli, tmp_path):
    arguments = ("simulate", "-o", tmp_path / "eyes", "--recordings", 2, "--seconds", 0.1)
    cli(*arguments)
    assert [recording.frame_count for recording in Data(tmp_path).recordings()] == [10, 10]
    assert "not an empty folder" in cli(*arguments, code=2).output


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_full_disk_is_an_error_and_leaves_nothing(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))"
    command = [
        sys.executable,
        "-c",
        f"{limit}; from tdt_deploy.cli import main; main()",
        "simulate",
        "-o",
        "eyes",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 3 and done.stderr.count("\n") == 1 and "disk is full" in done.stderr
    assert not list(tmp_path.iterdir())


def test_an_interruption_stops_the_other_recordings_and_leaves_nothing(tmp_path, monkeypatch):
    running, made = threading.Event(), []

    def recording(seed, index, *_):
        def pieces():
            if index == 0 and running.wait(1):
                raise KeyboardInterrupt
            running.set()
            for _ in range(1000):
                made.append(time.sleep(0.001))
                yield np.zeros(1, EVENT)

        return np.zeros((1, 3)), pieces()

    monkeypatch.setattr(recordings, "available_cpus", lambda: 2)
    monkeypatch.setattr(recordings, "simulate_recording", recording)
    with pytest.raises(KeyboardInterrupt):
        simulate(tmp_path / "eyes", 50, 600)
    assert len(made) < 1000 and not list(tmp_path.iterdir())
