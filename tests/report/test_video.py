import numpy as np
import pytest
from PIL import Image, ImageSequence
from recordings import make_events, pupil_path, write_dataset, write_recording
from toy_engines import toy_engine

import tdt_deploy
from tdt_deploy import Data, extras
from tdt_deploy.report import video
from tdt_deploy.tracking.tracker import Track

WHITE, GREEN, YELLOW = (255, 255, 255), (60, 255, 140), (255, 225, 60)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return toy_engine(tmp_path_factory.mktemp("toy") / "toy.onnx")


def centre_of(colour, picture):
    """On the grid, leaving out the caption."""
    rows, columns = np.nonzero((np.asarray(picture.convert("RGB"))[:360] == colour).all(2))
    return (columns.mean() / 6, rows.mean() / 6) if len(rows) else None


def drawn(folder, blink=(), invalid=()):
    """The pictures of a track that stays at (70, 50), given in parts that do not end with a picture."""
    (recording,) = Data(folder).recordings()
    frame, pictures = np.arange(recording.frame_count), []
    xy = np.tile(np.float32([70, 50]), (len(frame), 1))
    track = Track(
        xy, frame, frame * 10_000, frame, frame, np.isin(frame, blink), ~np.isin(frame, invalid), xy
    )
    parts = [track[start : start + 7] for start in frame[::7]]
    assert [*map(id, video.filmed(recording, iter(parts), pictures.append))] == [*map(id, parts)]
    return pictures


def test_each_picture_shows_the_position_state_and_label_of_its_frames(tmp_path):
    pictures = drawn(write_recording(tmp_path, frames=18), blink=[5], invalid=range(8, 12))
    assert [centre_of(GREEN, picture) for picture in pictures] == [(70, 50), None, None, (70, 50), (70, 50)]
    assert [bool(centre_of(YELLOW, picture)) for picture in pictures] == [False, True, False, False, False]
    labels = [centre_of(WHITE, picture) for picture in pictures]
    np.testing.assert_allclose(labels, pupil_path(18)[[3, 7, 11, 15, 17]] / 8, atol=0.15)


def test_events_are_drawn_where_and_when_they_were(tmp_path):
    events = make_events(frames=12, per_slice=2000)
    events["x"], events["y"], events["p"] = 80 + 160 * (events["t"] // 40_000), 400, events["t"] < 80_000
    pictures = drawn(write_recording(tmp_path, events=events, labels=None))
    on, off = (255, 120, 70), (70, 150, 255)
    found = [centre_of(colour, picture) for colour, picture in zip([on, on, off], pictures, strict=True)]
    np.testing.assert_allclose(found, [(10.5, 50.5), (30.5, 50.5), (50.5, 50.5)], atol=0.1)
    assert not any(centre_of(WHITE, picture) for picture in pictures)


def test_labels_at_20_hz_are_in_every_picture(tmp_path):
    folder = write_recording(tmp_path, frames=40)
    (folder / "label.txt").write_text("(320, 240, 0)\n" * 8)
    assert {centre_of(WHITE, picture) for picture in drawn(folder)} == {(40, 30)}


def test_a_gif_and_an_mp4_play_the_same_pictures_in_real_time(cli, engine, tmp_path):
    av = pytest.importorskip("av")
    data = write_dataset(tmp_path / "data", names=["1_1", "глаз %s"])
    for _ in range(2):  # each replaces an earlier one
        tdt_deploy.track(data, engine, tmp_path / "a.csv", video=tmp_path / "a.gif")
        cli("track", data, "--engine", engine, "-o", tmp_path / "b.csv", "--video", tmp_path / "a.MP4")
    tdt_deploy.track(data, engine, tmp_path / "plain.csv")
    assert (tmp_path / "a.csv").read_text() == (tmp_path / "plain.csv").read_text()
    with Image.open(tmp_path / "a.gif") as gif, av.open(tmp_path / "a.MP4") as mp4:
        assert (gif.n_frames, gif.info["duration"], gif.info["loop"]) == (16, 40, 0)
        assert mp4.duration / av.time_base == pytest.approx(0.64)
        exact = np.array([picture.convert("L") for picture in ImageSequence.Iterator(gif)], int)
        lossy = [np.asarray(frame.to_image().convert("L")) for frame in mp4.decode(video=0)]
    assert [abs(exact - picture).mean((1, 2)).argmin() for picture in lossy] == [*range(16)]


@pytest.mark.parametrize(
    ("name", "frames", "message", "code"),
    [
        ("a.gif", 6004, "would last 61 s, past a GIF's limit of 60 s", 2),
        ("a.avi", 30, "must end in .mp4", 2),
        ("holiday.gif", 30, "is not a video from track", 2),
        ("a.mp4", 30, 'pip install ".[video]"', 3),
    ],
)
def test_refusals_come_before_the_engine_is_opened(cli, tmp_path, monkeypatch, name, frames, message, code):
    monkeypatch.setattr(extras, "is_installed", lambda module: module != "av")
    monkeypatch.chdir(tmp_path)
    write_recording("data", events=make_events(frames, per_slice=10), labels=None)
    Image.new("P", (4, 4)).save("holiday.gif")
    (tmp_path / "a.onnx").write_text("not an engine")
    output = cli("track", "data", "--engine", "a.onnx", "-o", "a.csv", "--video", name, code=code).output
    assert message in output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.onnx", "data", "holiday.gif"]


@pytest.mark.parametrize("name", ["a.gif", "a.mp4"])
def test_an_interrupted_run_keeps_the_earlier_video(engine, tmp_path, name):
    def interrupt(label, done, total):
        if done:
            raise KeyboardInterrupt

    if name == "a.mp4":
        pytest.importorskip("av")
    data, out = write_dataset(tmp_path / "data"), tmp_path / "out"
    tdt_deploy.track(data, engine, out / "a.csv", video=out / name)
    before = {path: path.read_bytes() for path in out.iterdir()}
    with pytest.raises(KeyboardInterrupt):
        tdt_deploy.track(data, engine, out / "a.csv", video=out / name, progress=interrupt)
    assert {path: path.read_bytes() for path in out.iterdir()} == before
