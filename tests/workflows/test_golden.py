"""The whole path, against the outputs of the authors' code on a real recording."""

import h5py
import numpy as np
import pytest

from tdt_deploy import BadInput, CheckFailed, Data, Tracker, export, storage
from tdt_deploy.convert.ranges import measure_ranges, read_ranges
from tdt_deploy.metrics import accuracy, drift_px
from tdt_deploy.model.checkpoint import load_checkpoint
from tdt_deploy.runners.base import RunOptions
from tdt_deploy.runners.open import open_runner
from tdt_deploy.tracking.tracker import fill_windows
from tdt_deploy.workflows.artifact import Converter
from tdt_deploy.workflows.calibrate import calibrate
from tdt_deploy.workflows.export_options import ExportOptions


@pytest.fixture(scope="module")
def ranges(golden, event_data, tmp_path_factory):
    path = tmp_path_factory.mktemp("ranges") / "ranges.json"
    calibrate(load_checkpoint(golden / "checkpoint.pth"), event_data / "train", path)
    return path


@pytest.mark.parametrize(
    "runtime", ["pytorch", "onnxruntime", pytest.param("openvino", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(("case", "window"), [("t100", 100), ("t200", 200), ("t7", 7), ("filter", 100)])
def test_logits(tmp_path, golden, filter_checkpoint, golden_frames, golden_outputs, runtime, case, window):
    engine = filter_checkpoint if case == "filter" else golden / "checkpoint.pth"
    if runtime != "pytorch":
        engine = export(
            engine, tmp_path / "a.onnx", runtime=runtime, window=window, calib=golden_frames[:7]
        ).paths[0]
    starts = range(0, len(golden_outputs[f"{case}_xy"]), window)
    with open_runner(engine, RunOptions(window)) as runner:
        for start in starts if case == "t100" else {starts[0], starts[-1]}:  # the last is part full
            frames = golden_frames[start : start + window]
            for head, got in zip("xy", runner.logits(fill_windows(frames, 1, window)), strict=True):
                wanted = golden_outputs[f"{case}_logits_{head}"][start : start + window]
                np.testing.assert_allclose(got[0, : len(frames)], wanted, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("runtime", "precision", "limit_px"),
    [
        ("onnxruntime", "int8", 0.10),
        pytest.param("openvino", "int8", 0.10, marks=pytest.mark.slow),
        pytest.param("tensorrt", "int8", 0.15, marks=pytest.mark.slow),
        pytest.param("tensorrt", "fp16", 0.02, marks=pytest.mark.slow),
    ],
)
def test_lower_precisions_keep_the_answers(
    tmp_path, golden, event_data, golden_outputs, ranges, runtime, precision, limit_px
):
    path = tmp_path / "a.onnx"
    reported = export(
        golden / "checkpoint.pth", path, runtime=runtime, precision=precision, calib=ranges
    ).manifest.drift
    [recording] = Data(event_data / "test").recordings()
    with Tracker.open(f"onnxruntime:{path}" if runtime == "tensorrt" else path) as tracker:
        xy, fp32, truth = tracker.track(recording).network_xy, golden_outputs["t100_xy"], recording.truth().xy
    assert drift_px(xy, fp32) <= limit_px
    assert reported.mean_px == pytest.approx(1.25 * drift_px(xy, fp32), rel=0.6, abs=0.02)  # half to twice
    assert accuracy(xy, truth).mean_px <= accuracy(fp32, truth).mean_px + 0.05


@pytest.mark.slow
def test_live_int8_keeps_the_answers(tmp_path, golden, event_data, ranges):
    tracks, loaded = [], load_checkpoint(golden / "checkpoint.pth")
    converter = Converter("golden", loaded.network.weights(), loaded.origin, read_ranges(ranges))
    for precision in ("fp32", "int8"):
        made = converter.make(ExportOptions(precision, "onnxruntime", live=True))
        (tmp_path / "a.onnx").write_bytes(made.content)
        with Tracker.open(tmp_path / "a.onnx") as tracker:
            tracks.append(tracker.track(event_data / "test").network_xy)
    assert drift_px(*tracks) <= 0.20
    # Running the whole window again at every tick scores 2.97.
    assert accuracy(tracks[0], Data(event_data / "test").recordings()[0].truth().xy).mean_px <= 2.97 + 0.10


def with_fixation(folder, event_data, before_s, after_s, movement=True):
    """7_3 between repeats of its stillest 0.3 s."""
    with h5py.File(event_data / "train" / "7_3" / "7_3.h5") as file:
        events = file["events"][:]
    events["t"] -= events["t"].min()
    slices = (events["t"] // 10_000).astype(int)
    start = np.convolve(np.bincount(slices)[:-2], np.ones(30), "valid").argmin()
    still = events[(slices >= start) & (slices < start + 30)]
    still["t"] -= np.uint64(start * 10_000)
    pieces = [still] * round(before_s / 0.3) + ([events] if movement else []) + [still] * round(after_s / 0.3)
    ends_us = np.cumsum(
        [0] + [300_000 if piece is still else (slices.max() + 1) * 10_000 for piece in pieces]
    )
    joined = np.concatenate(pieces)
    joined["t"] += np.repeat(ends_us[:-1], [len(piece) for piece in pieces]).astype(np.uint64)
    with h5py.File(folder / "long.h5", "w") as file:
        file["events"] = joined
    return Data(folder / "long.h5", sensor=(640, 480))


@pytest.mark.slow
@pytest.mark.parametrize(("before_s", "after_s"), [(20, 0), (296, 296)])
def test_calibration_and_its_check_find_the_movement(
    tmp_path, golden, event_data, golden_outputs, before_s, after_s
):
    data = with_fixation(tmp_path, event_data, before_s, after_s)
    reported = export(
        golden / "checkpoint.pth", tmp_path / "a.onnx", precision="int8", calib=data
    ).manifest.drift
    with Tracker.open(tmp_path / "a.onnx") as tracker:
        drift = drift_px(tracker.track(event_data / "test").network_xy, golden_outputs["t100_xy"])
    assert drift <= 0.15 and drift / 2 <= reported.mean_px <= 2 * drift
    assert reported.measured_on.startswith("held-out movement")


def test_a_still_eye_is_refused(tmp_path, golden, event_data):
    data = with_fixation(tmp_path, event_data, 20, 0, movement=False)
    with pytest.raises(BadInput, match="Nothing moves in"):
        export(golden / "checkpoint.pth", tmp_path / "a.onnx", precision="int8", calib=data)


@pytest.mark.slow
def test_ranges_from_a_still_eye_fail_the_check(tmp_path, golden, event_data):
    """As an earlier release could write them."""
    checkpoint = load_checkpoint(golden / "checkpoint.pth")
    [recording] = with_fixation(tmp_path, event_data, 1, 0, movement=False).recordings()
    windows = [slices.frames for slices in recording.windows(50)]
    storage.write_json(
        tmp_path / "r.json",
        measure_ranges(checkpoint.network.weights(), checkpoint.origin, windows, "resting"),
    )
    with pytest.raises(CheckFailed, match="drifts"):
        export(checkpoint.path, tmp_path / "a.onnx", precision="int8", calib=tmp_path / "r.json")
