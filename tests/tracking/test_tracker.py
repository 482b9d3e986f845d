import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from recordings import make_events, plain_binary_maps, write_dataset, write_recording
from stand_in import StandIn, brightest

from tdt_deploy import BadInput, Data, Tracker
from tdt_deploy.metrics import accuracy, drift_px
from tdt_deploy.postprocess.paper import paper_rule
from tdt_deploy.tracking.tracker import Track, fill_windows


def held(xy, confidence, ratio):
    return np.array(list(paper_rule(np.c_[xy, confidence, ratio].tolist())))[:, :2]


@pytest.mark.parametrize(
    "shape", [{"window": 7}, {"window": 50, "batch": 2}, {"window": 200}, {"lookahead": 0}, {"lookahead": 5}]
)
@pytest.mark.parametrize("frames", [3, 130])
def test_every_kind_of_engine_gives_one_row_per_frame(tmp_path, shape, frames):
    events = make_events(frames, per_slice=30)
    track = Tracker(StandIn(**shape)).track(write_recording(tmp_path, frames=frames, events=events))
    np.testing.assert_array_equal(track.network_xy, brightest(plain_binary_maps(events, frames)))
    np.testing.assert_array_equal(track.t_us, 10_000 * np.arange(frames))


def test_short_recordings_share_a_batch_and_keep_their_own_answers(tmp_path):
    class Counting(StandIn):
        calls = 0

        def _execute(self, frames, outputs):
            self.calls += 1
            return super()._execute(frames, outputs)

    for seed, frames in enumerate([25, 5, 10, 41]):
        write_recording(tmp_path, f"{seed}_1", frames, seed)
    recordings, batched = Data(tmp_path).recordings(), Tracker(Counting(window=10, batch=4))
    for recording, parts in zip(recordings, batched.streams(recordings), strict=True):
        alone = Tracker(StandIn(window=10)).track(recording)
        np.testing.assert_equal(vars(Track.join(list(parts))), vars(alone))
    assert batched.runner.calls == 3


def test_the_last_window_is_filled_with_its_last_frame():
    assert fill_windows(np.arange(4), 2, 3).tolist() == [[0, 1, 2], [3, 3, 3]]


def test_a_folder_of_several_recordings_is_not_one_track(tmp_path):
    with pytest.raises(BadInput, match="holds 2 recordings"):
        Tracker(StandIn()).track(write_dataset(tmp_path))


def test_two_streams_never_share_a_live_state(tmp_path):
    a, b = (write_recording(tmp_path, f"{seed}_1", 110, seed) for seed in (0, 1))
    tracker = Tracker(StandIn(lookahead=2))
    alone = tracker.track(b)
    with pytest.raises(BadInput, match="Another stream"):
        list(zip(tracker.stream(a), Tracker(tracker.runner).stream(b), strict=True))
    abandoned = tracker.stream(a)
    next(abandoned)
    np.testing.assert_equal(vars(tracker.track(b)), vars(alone))


def test_threads_take_turns(tmp_path):
    class Yielding(StandIn):
        def _execute(self, frames, outputs):
            time.sleep(1e-4)
            return super()._execute(frames, outputs)

    folders = [write_recording(tmp_path, f"{seed}_1", seed=seed) for seed in range(4)]
    tracker = Tracker(Yielding(lookahead=2))
    with ThreadPoolExecutor(4) as pool:
        tracks = list(pool.map(tracker.track, folders))
    np.testing.assert_equal([*map(vars, tracks)], [vars(tracker.track(folder)) for folder in folders])


def test_the_papers_rule_reaches_across_windows(tmp_path):
    events = make_events(12)
    events["y"][events["t"] // 10_000 == 5] = 400
    tracker, folder = Tracker(StandIn(window=2)), write_recording(tmp_path, frames=12, events=events)
    plain, ruled = tracker.track(folder, False), tracker.track(folder, "paper")
    np.testing.assert_array_equal(ruled.xy, plain.xy[[0, 1, *[2] * 6, 8, 9, 10, 11]])
    assert np.flatnonzero(ruled.held).tolist() == [3, 4, 5, 6, 7]


@given(st.lists(st.tuples(st.sampled_from([0.49, 0.5]), st.sampled_from([0.0, *[0.09] * 6])), min_size=1))
def test_the_papers_rule_is_as_the_paper_states_it(rows):
    confidence, ratio = np.transpose(rows)
    xy = np.arange(2.0 * len(rows)).reshape(-1, 2)
    expected = xy.copy()
    blink = [(ratio[max(frame - 2, 0) : frame + 3] < 0.09).any() for frame in range(len(rows))]
    for flagged in (confidence < 0.5, np.array(blink)):
        for frame in range(len(rows)):
            if flagged[frame] and not flagged[:frame].all():
                expected[frame] = expected[frame - 1]
    np.testing.assert_array_equal(held(xy, confidence, ratio), expected)


def test_the_papers_rule_gives_the_authors_rows(shared):
    raw, done = (
        np.genfromtxt(shared / "data" / "tdtracker_submission" / name, delimiter=",", names=True)
        for name in ("submission.csv", "submission_postprocess.csv")
    )
    xy = held(np.c_[raw["x"], raw["y"]], raw["prob"], raw["num_events_y"])
    np.testing.assert_allclose(xy, np.c_[done["x"], done["y"]], rtol=0, atol=1e-9)
    assert round(accuracy(xy, np.c_[raw["x_gt"], raw["y_gt"]]).mean_px, 4) == 1.4932


def test_thresholds_are_strict_and_frames_without_truth_do_not_count():
    xy = np.array([[3, 4], [0, 1], [0, 0], [70, 50]])
    result = accuracy(xy, np.array([[0, 0], [0, 0], [0, 0], [np.nan, np.nan]]))
    assert (result.frames, result.p1, result.p5, result.p6, result.mean_px) == (3, 1 / 3, 2 / 3, 1, 2)
    assert drift_px(xy[:2], xy[:2] * 2) == 3
    with pytest.raises(BadInput, match="nothing to score"):
        accuracy(xy, np.full((4, 2), np.nan))
