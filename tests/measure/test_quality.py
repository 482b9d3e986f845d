import numpy as np
import pytest

from tdt_deploy.dataset import Truth
from tdt_deploy.measure.movement import Movement
from tdt_deploy.measure.quality import Blinks, count_blinks, jitter_px, lag_frames

FRAMES = np.arange(300)
# At rest at x = 20, then 2 px a frame from frame 100 to 110, and at rest at x = 40.
PATH = np.stack([np.interp(FRAMES, [100, 110], [20, 40]), np.full(300, 30.0)], 1)


def flags(*spans):
    return np.any([(start <= FRAMES) & (stop > FRAMES) for start, stop in [(0, 0), *spans]], axis=0)


def eye(xy=PATH, closed=(), stride=1):
    labelled = FRAMES % stride == 0
    return Movement.of(Truth(np.where(labelled[:, None], xy, np.nan), flags(*closed) & labelled))


def delayed(frames):
    return PATH[(FRAMES - frames).clip(0, 299)]


def test_the_labels_say_what_the_eye_does():
    moving = eye(closed=[(200, 205)])
    assert np.array_equal(moving.saccade, flags((99, 112)))
    assert np.array_equal(moving.fixation, flags((2, 99), (112, 190), (215, 298)))


def test_labels_at_20_hz_are_joined_and_longer_gaps_are_not():
    sparse = eye(np.where(flags((50, 70))[:, None], np.nan, PATH), [(200, 206)], stride=5)
    assert np.array_equal(sparse.labelled, flags((0, 46), (70, 296)))
    assert np.allclose(sparse.xy[70:296], PATH[70:296])
    assert np.array_equal(sparse.closed, flags((200, 210)))


def test_jitter_is_the_rms_step_in_fixations_alone():
    shaking = PATH + np.outer(FRAMES % 2, [0.3, 0.4])
    shaking[195:210] += 9  # in a blink
    assert jitter_px([(shaking, eye(closed=[(200, 205)]))]) == pytest.approx(0.5)
    assert jitter_px([(PATH + np.outer(FRAMES % 2, [0.3, 0.4]), eye()), (PATH + 7, eye())]) == pytest.approx(
        0.5 / 2**0.5
    )


@pytest.mark.parametrize("stride", [1, 5])
@pytest.mark.parametrize("lag", [-2, 0, 1, 7])
def test_lag_is_the_best_alignment_whatever_the_offset(lag, stride):
    assert lag_frames([(delayed(lag) - (4, 1), eye(stride=stride))]) == lag


@pytest.mark.parametrize(
    "xy",
    [np.full((300, 2), 30.0), 30 + 0.1 * PATH, np.random.default_rng(0).normal(30, 5, (300, 2))],
    ids=["frozen", "damped", "noise"],
)
def test_a_track_that_does_not_follow_has_neither(xy):
    pairs = [(xy, eye()), (xy + 25, eye(PATH + 25))]
    assert (jitter_px(pairs), lag_frames(pairs)) == (None, None)


def test_a_still_eye_has_jitter_and_no_lag():
    still = np.full((300, 2), 30.0)
    pairs = [(still + np.outer(FRAMES % 2, [1, 0]), eye(still))]
    assert (jitter_px(pairs), lag_frames(pairs)) == (1, None)


@pytest.mark.parametrize(
    ("flagged", "counts"),
    [
        ([(45, 80), (199, 201)], (2, 2, 0)),
        ([(42, 46), (130, 131)], (1, 2, 1)),  # the lid's fall, and nothing
        ([(45, 52), (55, 70)], (1, 1, 0)),  # a short gap
        ([(45, 52), (60, 70)], (1, 2, 1)),  # one blink reported twice
        ([(0, 300)], (0, 1, 1)),
        ([(n, n + 1) for n in range(0, 300, 2)], (0, 1, 1)),
        ([], (0, 0, 0)),
    ],
)
def test_blinks_are_counted_whole(flagged, counts):
    assert count_blinks([(flags(*flagged), eye(closed=[(50, 60), (200, 230)]))]) == Blinks(2, *counts)


def test_precision_and_recall():
    some, none_flagged, none_labelled = Blinks(4, 3, 5, 2), Blinks(4, 0, 0, 0), Blinks(0, 0, 2, 2)
    assert (some.precision, some.recall) == (0.6, 0.75)
    assert (none_flagged.precision, none_flagged.recall) == (None, 0)
    assert (none_labelled.precision, none_labelled.recall) == (None, None)
