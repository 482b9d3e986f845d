"""A sample stands for the whole recording, and its frames are those of a plain read."""

import h5py
import numpy as np
import pytest
from recordings import events_at, write_recording

from tdt_deploy import Data
from tdt_deploy.events import hdf5

SECOND = 10**6


def still_eye(seconds, moves_at, per_second=200):
    """Noise, and twice as many events again for three seconds."""
    random = np.random.default_rng(0)
    noise = random.integers(0, seconds * SECOND, seconds * per_second)
    movement = random.integers(moves_at * SECOND, (moves_at + 3) * SECOND, 6 * per_second)
    return events_at(np.sort(np.r_[0, noise, movement]))


def saved(folder, kind, events):
    if kind == "npy":
        np.save(folder / "a.npy", events)
    elif kind == "npz":
        np.savez(folder / "a.npz", events=events)
    elif kind == "seet":
        with h5py.File(folder / "a.h5", "w") as file:
            file["events"] = np.c_[events["t"], events["x"] * 3 // 8, events["y"] * 3 // 8, events["p"]]
            file["frame_ts"] = np.arange(5000, events["t"].max(), 4400)
        return Data(folder).recordings()[0]
    else:
        write_recording(folder, events=events, labels=None)
    return Data(folder, sensor=(640, 480), time_unit="us").recordings()[0]


@pytest.mark.parametrize("kind", ["h5", "npy", "npz"])
@pytest.mark.parametrize("moves_at", [0, 217, 597])
def test_three_seconds_of_movement_in_ten_minutes_are_found(tmp_path, monkeypatch, kind, moves_at):
    monkeypatch.setattr("tdt_deploy.events.source.CHUNK_EVENTS", 5001)
    starts = [start for start, _ in saved(tmp_path, kind, still_eye(600, moves_at)).sample(9, 100)]
    assert len(starts) == 9 and starts == sorted(set(starts))
    assert {100 * second for second in range(moves_at, moves_at + 3)} <= {*starts}
    assert {start // 20_000 for start in starts} == {0, 1, 2}


@pytest.mark.parametrize("kind", ["h5", "npy", "npz", "seet"])
@pytest.mark.parametrize("representation", ["binary_map", "voxel_grid"])
def test_sampled_windows_are_those_of_a_plain_read(tmp_path, monkeypatch, kind, representation):
    monkeypatch.setattr("tdt_deploy.dataset.event_recording._SEEK_EVENTS", 16)
    events = still_eye(4, 1, per_second=6000)
    events = events[abs(events["t"] - 2 * SECOND) > 200_000]
    delay_us = np.random.default_rng(0).integers(0, 99_000, len(events))
    recording = saved(tmp_path, kind, events[np.argsort(events["t"] + delay_us)])
    windows = list(recording.windows(23, representation))
    for count in (1, len(windows) - 1, len(windows) + 1):
        sample = dict(recording.sample(count, 23, representation))
        assert len(sample) == min(count, len(windows))
        for start, slices in sample.items():
            np.testing.assert_equal(vars(slices), vars(windows[start // 23]))
    [whole] = recording.windows(10**6, representation)
    for start, stop in ((0, 1), (31, 33), (45, 140), (len(whole) - 3, len(whole) + 9)):
        np.testing.assert_equal(vars(recording.between(start, stop, representation)), vars(whole[start:stop]))


def test_a_longer_file_that_can_seek_costs_no_more_reading(tmp_path, monkeypatch):
    def events_read(seconds):
        recording = saved(tmp_path / str(seconds), "h5", still_eye(seconds, 9, per_second=2000))
        recording.check()
        sizes.clear()
        assert len(list(recording.sample(6, 50))) == 6
        return sum(sizes)

    sizes, columns_of = [], hdf5.columns_of
    monkeypatch.setattr(hdf5, "columns_of", lambda rows: sizes.append(len(rows)) or columns_of(rows))
    assert events_read(600) < 1.5 * events_read(30)


def test_movement_is_found_among_preprocessed_frames(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        frames = file.create_dataset("frames", (600, 100, 2, 60, 80), "f4", chunks=(1, 1, 2, 60, 80))
        frames[217:219, :, 0, :9] = 1
    sample = dict(Data(tmp_path).recordings()[0].sample(6, 50))
    assert len(sample) == 6 and min(sample) < 20_000 and max(sample) > 40_000
    assert [start for start in sample if sample[start].frames.any()] == [21_700, 21_750, 21_800, 21_850]
