import os
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from recordings import write_recording

from tdt_deploy import Data
from tdt_deploy.training.augment import augment
from tdt_deploy.training.batches import Batches
from tdt_deploy.training.cache import Cached, cached, write_cache
from tdt_deploy.training.recipe import Augment, Phase, Recipe
from tdt_deploy.training.split import split_recordings

NONE = Augment(mirror_x=False, mirror_y=False, rotate_deg=0)


@given(st.integers(0, 2**32), st.integers(2, 77), st.integers(2, 57))
def test_a_label_stays_on_its_spot_or_is_dropped(seed, x, y):
    frames = np.zeros((1, 2, 60, 80), np.uint8)
    frames[0, 1, y - 2 : y + 2, x - 2 : x + 2] = 9
    how = Augment(zoom=0.2, shift_px=10)
    moved, [label] = augment(frames, np.array([[x, y]], float), how, np.random.default_rng(seed))
    rows, columns = np.nonzero(moved[0, 1])
    assert not moved[0, 0].any() and set(np.unique(moved)) <= {0, 9}
    if np.isnan(label).any():
        assert np.minimum.reduce([rows, 59 - rows, columns, 79 - columns]).max(initial=0) < 4
    elif (abs(label - [40, 30]) < [36, 26]).all():
        assert np.allclose([columns.mean() + 0.5, rows.mean() + 0.5], label, atol=0.55)


def test_thinning_only_removes_cells():
    frames, xy = np.full((2, 2, 60, 80), 7, np.uint8), np.ones((2, 2))
    how = Augment(rotate_deg=0, thin=0.5)
    kept = [augment(frames, xy, how, np.random.default_rng(seed))[0].mean() / 7 for seed in range(10)]
    assert 0.49 < min(kept) < 0.9 and max(kept) == 1


def numbered(path, first, count):
    """A recording whose frames and labels both hold their own number."""
    numbers = np.arange(first, first + count)
    np.broadcast_to(numbers.astype(np.uint8).reshape(-1, 1, 1, 1), (count, 2, 60, 80)).tofile(path)
    return Cached(path, "binary_map", np.stack([numbers, numbers], 1).astype(float))


def test_an_epoch_visits_every_half_window_once_and_short_recordings_are_filled_unlabelled(tmp_path):
    recordings = [numbered(tmp_path / "long", 0, 19), numbered(tmp_path / "short", 30, 5)]
    batches = Batches(recordings, Recipe(augment=NONE, phase=(Phase(epochs=2, batch=5, window=8),)), 0)
    assert len(batches) == 2
    for frames, xy in (batches[0], batches[1]):
        numbers = frames[:, :, 0, 0, 0].float()
        assert sorted(numbers[:, 0].tolist()) == [0, 4, 8, 11, 30]
        assert numbers[numbers[:, 0] == 30].tolist() == [[30, 31, 32, 33, 34, 34, 34, 34]]
        assert xy[..., 0].isnan().sum() == 3 and (xy[..., 0] == numbers).sum() == 37


def test_processes_share_out_the_same_batch_and_speeding_up_keeps_labels_with_frames(tmp_path):
    recordings = [numbered(tmp_path / "one", 0, 50)]
    how = Augment(mirror_x=False, mirror_y=False, rotate_deg=0, speed_up=3)
    recipe = Recipe(augment=how, phase=(Phase(batch=12, window=4),))
    frames, xy = Batches(recordings, recipe, 0)[7]
    assert torch.equal(frames[:, :, 0, 0, 0].float(), xy[..., 0])
    assert set(xy[..., 0].diff().flatten().tolist()) == {1, 2, 3}
    assert torch.equal(Batches(recordings, recipe, 0, rank=1, processes=2)[7][0], frames[1::2])


LOADING = """
import pathlib, pickle, torch
print("begun", flush=True)
batches = pickle.loads(pathlib.Path("batches").read_bytes())
loaded = [frames for frames, _ in batches.loader(range(2, 5), for_gpu=True)]
print([torch.equal(frames, batches[step][0]) for step, frames in enumerate(loaded, 2)])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_a_gpus_loaders_give_the_same_batches_and_do_not_run_the_callers_script_again(tmp_path):
    batches = Batches([numbered(tmp_path / "one", 0, 50)], Recipe(phase=(Phase(batch=2, window=4),)), 0)
    (tmp_path / "batches").write_bytes(pickle.dumps(batches))
    (tmp_path / "script.py").write_text(LOADING)
    output = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
    assert output.splitlines() == ["begun", "[True, True, True]"]


@pytest.mark.parametrize("representation", ["binary_map", "voxel_grid"])
def test_the_cache_holds_the_frames_and_is_not_used_for_other_options_or_a_changed_file(
    tmp_path, representation
):
    def place(data):
        [item] = split_recordings(data, None, 0).training
        write_cache(item, target := cached(item, representation, tmp_path / "cache"))
        return target

    data = Data(write_recording(tmp_path))
    [recording], first = data.recordings(), place(data)
    assert np.array_equal(first.window(5, 20)[0], next(recording.windows(30, representation)).frames[5:25])
    assert place(data).path == first.path
    assert place(Data(data.path, crop=(0, 0, 480, 360))).path != first.path
    os.utime(recording.path, (1, 1))
    assert place(data).path != first.path


@given(st.integers(0, 2**32))
def test_a_pause_has_no_events_and_its_label_stands_still(seed):
    frames = np.arange(1, 21, dtype=np.uint8)[:, None, None, None] * np.ones((2, 60, 80), np.uint8)
    xy = np.arange(1.0, 21)[:, None].repeat(2, 1)
    paused, labels = augment(frames, xy, replace(NONE, pause=0.999999), np.random.default_rng(seed))
    numbers = paused[:, 0, 0, 0]
    assert numbers[numbers > 0].tolist() == list(range(1, np.count_nonzero(numbers) + 1))
    assert (labels[numbers > 0, 0] == numbers[numbers > 0]).all()
    assert (labels[numbers == 0, 0] == np.maximum.accumulate(numbers)[numbers == 0] + 1).all()


@pytest.mark.parametrize(("dtype", "most"), [(np.uint8, 15), (np.float32, 1)])
def test_noise_adds_events_to_half_of_the_windows_and_moves_no_label(dtype, most):
    frames, xy = np.zeros((5, 2, 60, 80), dtype), np.full((5, 2), 9.0)
    noisy = [
        augment(frames, xy, replace(NONE, noise=0.02), np.random.default_rng(seed)) for seed in range(40)
    ]
    assert 10 < sum(cells.any() for cells, _ in noisy) < 30 and not frames.any()
    assert all(
        (labels == xy).all() and cells.max() <= most and (cells > 0).mean() < 0.025 for cells, labels in noisy
    )
