from importlib import resources

import numpy as np
import onnx
import pytest
from recordings import events_at
from scenes import scene_events
from scipy.special import softmax
from stand_in import StandIn, brightest, peaked

from tdt_deploy import Data, LiveTracker, Tracker
from tdt_deploy.dataset import Truth
from tdt_deploy.decoding import decode
from tdt_deploy.measure.movement import Movement, runs
from tdt_deploy.measure.quality import count_blinks, jitter_px, lag_frames
from tdt_deploy.metrics import accuracy
from tdt_deploy.postprocess.graph import MEMORY_FRAMES, postprocess_graph
from tdt_deploy.postprocess.stream import Answers, Postprocessor
from tdt_deploy.simulator.recordings import frames_of, simulate_recording

SEED = 4242  # of eyes that neither the detector nor a threshold was chosen on
EMPTY = np.zeros((1, 2, 60, 80), np.uint8)


def post(frames, logits=None, representation="binary_map"):
    """With no `logits`, the network answers a new random place in every frame."""
    if logits is None:
        logits = peaked(np.random.default_rng(0).integers(0, 60, (len(frames), 2)), 50)
    answers = Postprocessor(representation)(frames[None], *(head[None] for head in logits))
    return Answers(*(column[0] for column in answers))


def noise(count, density, hot_pixels=0):
    """Twice as dense on the right as on the left."""
    random = np.random.default_rng(1)
    frames = random.random((count, 2, 60, 80), np.float32) < density * np.linspace(2 / 3, 4 / 3, 80)
    frames[(slice(None), *random.integers(0, [[2], [60], [80]], (3, hot_pixels)))] = True
    return frames * np.uint8(9)


def lowered(frames, rows):
    return np.pad(frames, ((0, 0), (0, 0), (rows, 0), (0, 0)))[:, :, :60]


def simulated(index, count):
    labels, pieces = simulate_recording(SEED, index, count)
    return np.concatenate(list(pieces)), Truth(labels[:, :2] / 8, labels[:, 2] > 0)


@pytest.fixture(scope="module")
def eye_events():
    """A second with no blink, which ends in a saccade."""
    events, truth = simulated(1, 100)
    assert not truth.closed.any()
    return events


@pytest.fixture(scope="module")
def eye(eye_events):
    return frames_of(eye_events, 100)


@pytest.fixture(scope="module")
def real(event_data):
    return {r.name: np.concatenate([c.frames for c in r.chunks()]) for r in Data(event_data).recordings()}


def test_positions_lie_between_the_bins_and_a_far_second_peak_does_not_pull():
    logits = [
        -((np.arange(bins, dtype=np.float32)[None] - at) ** 2) / 2 for bins, at in ((80, 30.3), (60, 0))
    ]
    logits[0][0, 70] = -0.1
    answers = post(EMPTY, logits)
    np.testing.assert_allclose(answers.xy[0], [30.3, softmax(logits[1][0, :4]) @ np.arange(4)], atol=0.01)
    wanted = decode(*logits)
    assert answers.network_xy.tolist() == wanted.xy.tolist() == [[30, 0]]
    np.testing.assert_allclose(answers.confidence, wanted.confidence, rtol=1e-5)


def test_a_position_moves_as_far_as_the_events_support():
    """Patches of 768, 32, 5 and 768 cells: a saccade, a drift, noise and a saccade."""
    frames = EMPTY.repeat(4, 0)
    frames[0, 0, :24, :32] = frames[3, 0, :24, :32] = frames[1, 1, :4, :8] = frames[2, 1, 0, :5] = 1
    xy = np.array([[10, 10], [20, 10], [70, 50], [40, 30]])
    part_way = [13.1, 10]
    np.testing.assert_allclose(post(frames, peaked(xy, 50)).xy, [xy[0], part_way, part_way, xy[3]], atol=1e-4)


@pytest.mark.parametrize(
    ("density", "hot_pixels"), [(0, 0), (0, 100), (0.0005, 0), (0.003, 20), (0.02, 50), (0.1, 20)]
)
def test_a_still_eye_holds_for_ten_seconds_and_noise_alone_is_no_eye(eye, density, hot_pixels):
    quiet = noise(1000, density, hot_pixels)
    answers = post(np.concatenate([eye, quiet]))
    assert (answers.xy[100:] == answers.xy[99]).all()
    assert answers.valid[100:].all() and not answers.blink.any()
    alone = post(quiet)
    assert not alone.valid.any() and not alone.blink.any()
    np.testing.assert_allclose(alone.xy, alone.network_xy, atol=1e-4)


def test_valid_ends_when_the_eye_is_long_gone_or_something_else_is_seen(eye):
    gone = post(np.concatenate([eye, EMPTY.repeat(MEMORY_FRAMES, 0), eye])).valid
    (found, lost), (found_again, _) = runs(gone)
    assert found < 90 and 2000 < lost < 2500 and 0 <= found_again - MEMORY_FRAMES - 100 < 90
    scenes = [frames_of(scene_events(np.random.default_rng([SEED, n]), 200), 100) for n in range(6)]
    assert np.mean([post(scene).valid for scene in scenes]) < 0.1
    assert sum(post(np.concatenate([eye, scene])).valid[-1] for scene in scenes) <= 1


@pytest.mark.parametrize("gap_s", [3, 25, 3600])
def test_silence_that_is_skipped_counts_as_if_it_had_run(eye_events, eye, gap_s):
    late = events_at([(1 + gap_s) * 10**6 + 5000])
    tracker = LiveTracker(StandIn(lookahead=2), time_unit="us")
    *_, last = tracker.push(eye_events) + tracker.push(late) + tracker.flush()
    assert tracker.ticks < 300 and last.valid == (gap_s < 20)
    np.testing.assert_allclose((last.x, last.y), post(eye, peaked(brightest(eye), 50)).xy[-1], atol=1e-4)


def test_blinks_of_unseen_eyes_are_found_and_held():
    flags = []
    for index in range(4, 70, 5):  # the eyes that blink most
        events, truth = simulated(index, 250)
        answers = post(frames_of(events, 250))
        flags.append((answers.blink, Movement.of(truth)))
        shut = np.flatnonzero(answers.blink[1:])
        assert (answers.xy[shut + 1] == answers.xy[shut]).all()
    blinks = count_blinks(flags)
    assert blinks.labelled >= 12 and blinks.precision >= 0.85 and blinks.recall >= 0.85


@pytest.mark.parametrize("rows", [0, 13, 30])
def test_real_eyes_are_valid_and_blink_once_wherever_they_lie(real, rows):
    for name, frames in real.items():
        answers = post(lowered(frames, rows))
        blinks = runs(answers.blink)
        true = [name == "12_2" and start < 470 and stop > 460 for start, stop in blinks]
        assert sum(true) == (name == "12_2") and len(blinks) - sum(true) <= 1, (name, blinks)
        assert answers.valid.mean() >= (0.95 if rows < 30 else 0.8), name  # at 30, part of the eye is cut off


def test_a_real_scene_is_not_valid(shared):
    assert Tracker(StandIn()).track(shared / "data" / "cameras" / "sample.aedat4").valid.mean() <= 0.1


def test_the_reference_track_gains_accuracy_and_steadiness_and_no_lag(real, golden_outputs, event_data):
    truth = Data(event_data / "test").recordings()[0].truth()
    answers = post(real["5_2"], [golden_outputs[f"t100_logits_{axis}"] for axis in "xy"])
    ours, own = ([(xy, Movement.of(truth))] for xy in (answers.xy, answers.network_xy))
    assert accuracy(answers.xy, truth.xy).mean_px < accuracy(answers.network_xy, truth.xy).mean_px
    assert jitter_px(ours) < jitter_px(own) / 2 and lag_frames(ours) <= lag_frames(own)


def test_calls_of_any_length_give_the_same_answers(eye):
    logits, postprocessor = (
        peaked(np.random.default_rng(0).integers(0, 60, (100, 2)), 50),
        Postprocessor("binary_map"),
    )
    pieces = [
        [column[0].copy() for column in postprocessor(*(part[None, start:stop] for part in (eye, *logits)))]
        for start, stop in ((0, 1), (1, 2), (2, 40), (40, 41), (41, 100))
    ]
    for whole, parts in zip(post(eye, logits), zip(*pieces, strict=True), strict=True):
        np.testing.assert_allclose(np.concatenate(parts), whole, atol=1e-4)


@pytest.mark.parametrize("representation", ["binary_map", "event_frame", "voxel_grid"])
def test_every_representation_finds_the_same_blinks(representation):
    onnx.checker.check_model(postprocess_graph(representation), full_check=True)
    events, truth = simulated(54, 250)
    answers = post(frames_of(events, 250, representation), representation=representation)
    blinks = count_blinks([(answers.blink, Movement.of(truth))])
    assert blinks.recall == blinks.precision == 1 and answers.valid.mean() > 0.95


def test_the_graphs_detector_is_the_network_that_was_trained():
    import torch
    from fit_detector import Detector, block_counts
    from safetensors.torch import load

    detector = Detector()
    detector.load_state_dict(
        load((resources.files("tdt_deploy.postprocess") / "detector.safetensors").read_bytes())
    )
    frames = frames_of(simulated(54, 250)[0], 250)
    with torch.no_grad():
        shut = detector(torch.tensor(block_counts(frames)[None]))[0, :, 0].sigmoid().numpy()
    wanted = [False]
    for probability in shut:
        wanted.append(probability > (0.3 if wanted[-1] else 0.5))
    assert any(wanted) and post(frames).blink.tolist() == wanted[1:]
