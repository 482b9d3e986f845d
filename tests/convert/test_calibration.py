import json

import h5py
import numpy as np
import pytest
import torch
from recordings import make_events, write_dataset, write_recording

from tdt_deploy import Data, storage
from tdt_deploy.architecture import Conv
from tdt_deploy.convert.quantize import int8_plan
from tdt_deploy.convert.ranges import measure_ranges
from tdt_deploy.convert.selection import CalibrationRecipe, read_recipe, select_windows
from tdt_deploy.model.checkpoint import load_checkpoint
from tdt_deploy.model.probe import probe_frames
from tdt_deploy.model.weights import FoldedConv


@pytest.fixture(scope="module")
def checkpoint(small_checkpoint):
    return load_checkpoint(small_checkpoint)


@pytest.fixture(scope="module")
def plan(checkpoint):
    ranges = measure_ranges(checkpoint.network.weights(), checkpoint.origin, [probe_frames(20)], "resting")
    return int8_plan(checkpoint.network.weights().convs(), ranges.limits, keep_resting=True, signed=False)


def test_resting_values_are_whole_steps(plan):
    resting, fitted = np.zeros(2), 0
    for conv in plan.convs:
        resting = np.maximum(conv.weight.sum((2, 3, 4)) @ resting.round() * conv.scale + conv.bias, 0)
        np.testing.assert_allclose(resting[resting > 0.6], resting[resting > 0.6].round(), atol=1e-3)
        fitted += (resting > 0.6).sum()
        resting = resting if conv.pool_gain is None else resting * conv.pool_gain
    assert fitted > 20


def test_no_pair_of_weights_can_saturate_16_bits(plan):
    for conv in plan.convs:
        weight = conv.weight.astype(int)
        assert 255 * abs(weight[:, ::2] + weight[:, 1::2]).max() <= 32767
        assert abs(weight).max() > 64  # better than 7 bits, which would also do


def test_baselines_are_per_tensor(checkpoint):
    minmax, percentile = (
        measure_ranges(checkpoint.network.weights(), checkpoint.origin, [probe_frames(10)] * 2, m).limits
        for m in ("minmax", "percentile")
    )
    maps = (
        checkpoint.network.conv_blocks[0](torch.tensor(probe_frames(10) / 15).float().transpose(0, 1)[None])
        .detach()
        .numpy()
    )
    np.testing.assert_allclose(minmax["conv1_spatial"], maps.max(), rtol=1e-3)
    np.testing.assert_allclose(
        percentile["conv1_spatial"], np.percentile(maps[..., :79], 99.99), rtol=2e-3
    )  # the pool drops the rest


def test_selection_covers_each_kind_of_movement_by_the_labels(event_data):
    chosen = select_windows(
        Data(event_data / "train").recordings(), CalibrationRecipe(), "binary_map"
    ).calibration

    def labels(window):
        truth, span = window.recording.truth(), slice(window.start, window.start + len(window.frames))
        return truth.closed[span].any(), np.ptp(truth.xy[span], axis=0).max()

    found = {kind: np.array([labels(window) for window in windows]) for kind, windows in chosen.items()}
    assert found["blinks"][:, 0].any()
    assert np.median(found["saccades"][:, 1]) > 2 * np.median(found["fixations"][:, 1])
    assert all(len({window.recording.name for window in windows}) == 3 for windows in chosen.values())


def test_no_window_is_taken_twice_and_the_burst_is_found(tmp_path):
    quiet, burst = make_events(60), make_events(1, per_slice=5000)
    burst["t"] += 420_000
    write_recording(tmp_path, events=np.sort(np.concatenate([quiet, burst]), order="t"), labels=None)
    chosen = select_windows(
        Data(tmp_path).recordings(), CalibrationRecipe(window=10), "binary_map"
    ).calibration
    assert chosen["blinks"][0].start == 40
    assert sorted(window.start for windows in chosen.values() for window in windows) == list(range(0, 60, 10))


def test_calibrate_needs_no_labels_and_repeats(tmp_path, cli, small_checkpoint, checkpoint):
    data = write_dataset(tmp_path / "data", labels=None)
    for name in ("a.json", "b.json"):
        cli("calibrate", small_checkpoint, "--data", data, "-o", tmp_path / name)
    assert (tmp_path / "a.json").read_bytes() == (tmp_path / "b.json").read_bytes()
    assert json.loads((tmp_path / "a.json").read_text())["checkpoint_sha256"] == checkpoint.origin.sha256
    assert "1_1, 2_1" in cli("inspect", tmp_path / "a.json").output


def test_bundled_recipes_are_valid():
    recipes = {name: read_recipe(name) for name in storage.bundled_recipes("calib")}
    assert recipes["default"] == CalibrationRecipe()
    assert len(set(recipes.values())) == len(recipes) > 1


def test_a_preprocessed_file_is_sampled_from_end_to_end(tmp_path):
    frames = probe_frames(300)
    with h5py.File(tmp_path / "train.h5", "w") as file:
        file["frames"] = frames.reshape(10, 30, 2, 60, 80) / np.float32(15)
    recipe = CalibrationRecipe(window=20, seconds=1)
    chosen = select_windows(Data(tmp_path).recordings(), recipe, "binary_map").calibration
    windows = [window for kind in chosen.values() for window in kind]
    starts = [window.start for window in windows]
    assert len(starts) == 5 and min(starts) < 100 < 200 < max(starts)
    for window in windows:
        np.testing.assert_array_equal(window.frames, frames[window.start : window.start + 20])


def test_the_check_gets_movement_that_calibration_does_not(event_data):
    selection = select_windows(Data(event_data / "train").recordings(), CalibrationRecipe(), "binary_map")
    seen = {(w.recording.name, w.start) for windows in selection.calibration.values() for w in windows}
    assert selection.held_out and len(selection.check) >= 12
    assert not seen & {(window.recording.name, window.start) for window in selection.check}
    spans = [
        np.ptp(w.recording.truth().xy[w.start : w.start + len(w)], axis=0).max() for w in selection.check
    ]
    assert min(spans) > 1


@pytest.mark.parametrize("density", [0, 0.002, 0.02, 0.2, 0.6])
def test_noise_of_any_density_is_no_movement(density):
    frames = (np.random.default_rng(0).random((400, 2, 60, 80)) < density).astype(np.uint8)
    assert select_windows(frames, CalibrationRecipe(), "binary_map").check == []


def test_an_odd_channel_count_cannot_saturate_either():
    """Signs alternate, so each pair cancels within a tap, and the pair that spans two taps does not."""
    weight = np.broadcast_to(np.resize([1.0, -1.0], 7)[:, None, None, None], (4, 7, 3, 3, 3))
    conv = FoldedConv(Conv(4, (3, 3, 3), name="conv1"), weight, np.zeros(4))
    [planned] = int8_plan([conv], {"conv1": [1] * 4}, keep_resting=True, signed=False).convs
    # Rows, columns, time, channel.
    in_memory = planned.weight.astype(int).transpose(0, 3, 4, 2, 1).reshape(4, -1)
    assert 255 * abs(in_memory[:, :-1:2] + in_memory[:, 1::2]).max() <= 32767
