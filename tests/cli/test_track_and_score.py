import csv
import json
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
from recordings import events_at, make_events, plain_binary_maps, pupil_path, write_dataset, write_recording
from stand_in import StandIn, brightest

import tdt_deploy
from tdt_deploy import LiveTracker, Tracker
from tdt_deploy.convert.graph import Graph
from tdt_deploy.model.probe import probe_frames
from tdt_deploy.postprocess.graph import postprocess_graph

ERRORS = [
    np.hypot(*(brightest(plain_binary_maps(make_events(30, s), 30)) - pupil_path(30, s) / 8).T)
    for s in (0, 1)
]


@pytest.fixture
def data(tmp_path):
    return write_dataset(tmp_path / "data")


@pytest.fixture
def track(cli, tmp_path, monkeypatch):
    """`track` with the stand-in engine, by default its own positions. Returns the output's path."""
    monkeypatch.setattr("tdt_deploy.tracking.tracker.open_runner", lambda *_: StandIn(window=8))

    def run(data, *flags):
        cli("track", data, "--engine", "stand-in", "-o", tmp_path / "out.csv", "--no-postprocess", *flags)
        return tmp_path / "out.csv"

    return run


@pytest.fixture
def score(cli, tmp_path):
    def run(*arguments):
        cli("score", *arguments, "--json", tmp_path / "score.json")
        return json.loads((tmp_path / "score.json").read_text())

    return run


def test_the_table_has_a_row_per_frame(track, data):
    header, *rows = track(data).read_text().splitlines()
    x, y = brightest(plain_binary_maps(make_events(30, 1), 30))[29].astype(int)
    assert header == "recording,frame,t_us,x,y,sensor_x,sensor_y,confidence,blink,valid"
    assert len(rows) == 60
    assert re.fullmatch(rf"2_1,29,290000,{x},{y},{8 * x},{8 * y},0\.1931\d+,0,[01]", rows[-1])


@pytest.mark.parametrize("format", ["table", "challenge"])
def test_both_formats_score_the_same_in_any_row_order(track, score, data, format):
    path = track(data, "--format", format)
    header, *rows = path.read_text().splitlines()
    path.write_text("\r\n".join([header, *sorted(rows)[::-1]]).replace(",", ";"), "utf-8-sig")
    result = score(path, "--truth", data)
    assert (result["frames"], result["p3"]) == (60, np.mean(np.less(ERRORS, 3)))
    assert result["mean_px"] == pytest.approx(np.mean(ERRORS))


@pytest.mark.parametrize(("format", "rows"), [("table", 30), ("challenge", 6)])
def test_truth_at_20_hz_is_scored_at_its_own_rate(cli, track, score, data, format, rows):
    labels = data / "1_1" / "label.txt"
    labels.write_text("\n".join(labels.read_text().splitlines()[::5]))
    path = track(labels.parent, "--format", format)
    assert len(path.read_text().splitlines()) == 1 + rows
    result = score(path, "--truth", labels.parent)
    assert (result["frames"], result["mean_px"]) == (6, pytest.approx(ERRORS[0][::5].mean()))
    assert "20 Hz" in cli("score", path, "--truth", labels.parent).output


def test_positions_are_post_processed_unless_asked_otherwise(cli, track, tmp_path):
    [folder] = tdt_deploy.simulate(tmp_path / "eye", 1, 1, seed=4242)
    path, tracker = track(folder), Tracker(StandIn(window=8))
    for flags, choice in (
        ([], True),
        (["--postprocess"], True),
        (["--no-postprocess"], False),
        (["--paper-rule"], "paper"),
    ):
        output = cli("track", folder, "--engine", "stand-in", "-o", path, *flags).output
        wanted = tracker.track(folder, choice)
        rows = np.loadtxt(path, delimiter=",", skiprows=1, usecols=(3, 4, 8, 9))
        np.testing.assert_allclose(rows, np.c_[wanted.xy, wanted.blink, wanted.valid], rtol=1e-6)
        assert (wanted.xy % 1).any() == (choice is True) and "No eye" not in output
    assert f"held {wanted.held.mean():.1%} of the frames" in output
    both = ("--paper-rule", "--no-postprocess")
    assert "Leave one out" in cli("track", folder, "--engine", "stand-in", "-o", path, *both, code=2).output


def test_a_recording_with_no_eye_is_named(cli, track, tmp_path):
    folder = write_recording(tmp_path, events=events_at(np.arange(0, 300_000, 50)))
    output = cli("track", folder, "--engine", "stand-in", "-o", tmp_path / "out.csv").output
    assert "No eye was found in 100% of the frames of 1_1" in output


def test_a_submission_replaces_an_earlier_one_but_never_the_truth(cli, track, data, tmp_path):
    path, flags = tmp_path / "out.csv", ("--engine", "stand-in", "--format", "challenge")
    path.write_text("row_id,x,y\n" + "".join(f"{row},35.1250,23.0000\n" for row in range(999)))
    for _ in range(2):
        cli("track", data, *flags, "-o", path)
    for truth in ("0,34.875,22.625\n1,35.25,22.625\n", "0,35,23\n1,36,23\n"):
        path.write_text("row_id,x,y\n" + truth)
        assert "not a submission" in cli("track", data, *flags, "-o", path, code=2).output


@pytest.mark.parametrize("columns", [8, 10])
def test_a_table_of_any_release_is_scored_without_its_header(track, score, data, columns):
    path = track(data)
    path.write_text(
        "".join(",".join(row.split(",")[:columns]) + "\n" for row in path.read_text().split()[1:])
    )
    assert score(path, "--truth", data)["mean_px"] == pytest.approx(np.mean(ERRORS))


def test_the_post_processing_graph_is_written_but_never_over_an_engine(cli, tmp_path):
    for _ in range(2):
        cli("postprocess", "-o", tmp_path / "post.onnx")
    assert onnx.load(tmp_path / "post.onnx") == postprocess_graph()
    assert (
        "not an ONNX file from export" in cli("export", "demo", "-o", tmp_path / "post.onnx", code=2).output
    )
    onnx.save(Graph().model(), tmp_path / "engine.onnx")
    assert (
        "not an ONNX file from postprocess"
        in cli("postprocess", "-o", tmp_path / "engine.onnx", code=2).output
    )


def test_the_rate_of_2024_needs_no_labels(cli, track, score, data, tmp_path):
    path = track(write_dataset(tmp_path / "bare", labels=None), "--format", "challenge", "--rate", 20)
    result = score(path, "--truth", data)
    assert (result["frames"], result["mean_px"]) == (12, pytest.approx(np.mean(np.array(ERRORS)[:, ::5])))
    assert "needs --format" in cli("track", data, "--engine", "e", "-o", path, "--rate", 20, code=2).output


def test_truth_may_be_a_table(cli, score, tmp_path):
    path, truth = tmp_path / "guess.csv", tmp_path / "truth.csv"
    path.write_text("row_id,x,y\n2,5,5\n0,3,4\n1,9,9\n")
    truth.write_text("row_id,x,y\n0,0,0\n1,,\n2,5,6\n")
    assert [score(path, "--truth", truth)[key] for key in ("frames", "mean_px")] == [2, 3]
    truth.write_text("x,y\n1,1\n")
    assert "has 3 rows" in cli("score", path, "--truth", truth, code=2).output


def test_the_2024_challenges_files(score, shared):
    folder = shared / "data" / "challenge"
    result = score(folder / "sample_submission_2024.csv", "--truth", folder / "truth_2024.csv")
    assert [round(result[key], 4) for key in ("frames", "p10", "mean_px")] == [1899, 0.5719, 9.8402]


def test_skipped_recordings_are_counted(cli, track, data):
    (split := data / "list.txt").write_text("2_1\n9_9\n")
    flags = ("--split", split, "--skip-missing")
    assert "Skipped 1 of the 2" in cli("score", track(data, *flags), "--truth", data, *flags).output


def test_zero_labels_are_never_scored(cli, track, score, data):
    test = write_recording(data, "3_1", labels="zeros")
    assert "all zero" in cli("score", track(test), "--truth", test, code=2).output
    path = track(data)
    assert "3_1 is not scored" in cli("score", path, "--truth", data).output
    assert score(path, "--truth", data)["frames"] == 60
    path.write_text("row_id,x,y,x_gt,y_gt\n0,1,2,0,0\n")
    assert "holds no truth" in cli("score", path, code=2).output


@pytest.mark.parametrize(
    ("format", "change", "message"),
    [
        ("table", lambda rows: rows[:-1], "29 rows for 2_1, which has 30"),
        ("table", lambda rows: rows[:5] + rows[6:], "frame 5 where 4 is due in 1_1"),
        ("table", lambda rows: [row.replace("2_1", "9_9") for row in rows], "predictions for 9_9"),
        ("challenge", lambda rows: rows[:-1], "59 rows, but the truth has 60"),
        ("challenge", lambda rows: [*rows[:-1], "59,320,240"], "divide by 8"),
        ("challenge", lambda rows: [*rows[:-1], "59,nan,3"], "no position in row 60"),
        ("challenge", lambda rows: [*rows[:9], "8,,", *rows[10:]], "no position in row 9"),
        ("challenge", lambda rows: [*rows[:9], ",,", *rows[10:]], "row_id 9 where 8 is due"),
        ("challenge", lambda rows: ["x,y", "1,2", ",", *["1,2"] * 59], "no position in row 2"),
        ("challenge", lambda rows: ["id,u,v", *rows[1:]], "columns named x and y"),
    ],
)
def test_predictions_that_do_not_fit_are_refused(cli, track, data, format, change, message):
    path = track(data, "--format", format)
    path.write_text("\n".join(change(path.read_text().splitlines())))
    assert message in cli("score", path, "--truth", data, code=2).output


@pytest.mark.parametrize("name", ["=SUM(1,2)", "#3; a", "007"])
def test_a_recordings_name_stays_text(track, score, tmp_path, name):
    folder = write_recording(tmp_path, name)
    path = track(folder)
    assert list(csv.reader(path.read_text().splitlines()))[1][0] == ("" if name == "007" else "'") + name
    assert score(path, "--truth", folder)["frames"] == 30


def test_a_failure_keeps_the_old_output_and_no_input_is_overwritten(cli, track, data):
    path = track(data)
    before = path.read_bytes()
    events = make_events()
    events["x"][-1] = 9999
    write_recording(data, "3_1", events=events)
    assert "3_1.h5" in cli("track", data, "--engine", "stand-in", "-o", path, code=2).output
    assert path.read_bytes() == before and sorted(path.parent.iterdir()) == [data, path]
    labels = data / "1_1" / "label.txt"
    assert "also an input" in cli("track", data, "--engine", "stand-in", "-o", labels, code=2).output
    assert "also an input" in cli("score", path, "--truth", data, "--json", path, code=2).output


def test_the_flags_of_data(cli, track, tmp_path):
    events = make_events().astype([("t", float), *((field, int) for field in "xyp")])
    events["t"] /= 1e6
    events["x"] += 100
    np.save(tmp_path / "wide.npy", events)
    path = track(tmp_path / "wide.npy", "--sensor", "1280x720", "--crop", "640x480+100+0", "--time-unit", "s")
    x, y = brightest(plain_binary_maps(make_events(), 30))[0].astype(int)
    assert path.read_text().splitlines()[1].startswith(f"wide,0,0,{x},{y},{100 + 8 * x},{8 * y},")
    assert "like 640x480" in cli("score", path, "--sensor", "vga", code=2).output
    assert "needs --truth" in cli("score", path, "--stretch", code=2).output


def test_the_authors_file_gives_the_authors_figures(score, shared):
    result = score(shared / "data" / "tdtracker_submission" / "submission.csv")
    expected = [8740, 0.4055, 0.7818, 0.9192, 0.9597, 0.9720, 0.9780, 0.9839, 0.9904, 0.9923, 0.9930, 1.5532]
    assert [round(value, 4) for value in result.values()] == expected


@pytest.mark.slow
def test_a_real_recording_gives_the_authors_positions(event_data, golden, golden_outputs):
    with Tracker.open(golden / "checkpoint.pth") as tracker:
        track = tracker.track(event_data / "test" / "5_2", postprocess=False)
    np.testing.assert_array_equal(track.xy, golden_outputs["t100_xy"])
    np.testing.assert_allclose(track.confidence, golden_outputs["t100_confidence"], atol=1e-4)


def test_a_live_export_tracks_without_torch_as_live_tracker_does(small_checkpoint, tmp_path):
    engine, output = tmp_path / "live.onnx", tmp_path / "out.csv"
    tdt_deploy.export(small_checkpoint, engine, window=8, live=True, lookahead=2, calib=probe_frames(12))
    script = "import sys; sys.modules['torch'] = None; from tdt_deploy.cli import main; main()"
    arguments = ["track", write_recording(tmp_path), "--engine", engine, "-o", output]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)
    with LiveTracker.open(engine) as tracker:
        positions = tracker.push(make_events()) + tracker.flush()
    rows = np.loadtxt(output, delimiter=",", skiprows=1, usecols=(2, 3, 4, 7))
    np.testing.assert_allclose(rows, [(p.t_us, p.x, p.y, p.confidence) for p in positions], rtol=1e-5)
