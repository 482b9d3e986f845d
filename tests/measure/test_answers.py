import numpy as np
import pytest

from tdt_deploy.measure.answers import Pair, on_simulated, on_unlabelled

TRUTH = np.random.default_rng(0).uniform((20, 15), (60, 45), (500, 2))


def off_by(px, seed=1):
    angle = np.random.default_rng(seed).uniform(0, 2 * np.pi, len(TRUTH))
    return TRUTH + px * np.stack([np.cos(angle), np.sin(angle)], 1)


STUCK = np.full_like(TRUTH, 30)


@pytest.mark.parametrize(
    ("base", "new", "one_checkpoint", "verdict", "words"),
    [
        (off_by(1), off_by(1.1), True, "pass", "0.10 px apart"),
        (off_by(1), off_by(1.5, 2), False, "pass", "within the limit of 2.50"),
        (off_by(1), off_by(1.5, 2), True, "regression", "past the limit of 1.35"),
        (off_by(1), (79, 0) + off_by(1) * (-1, 1), False, "regression", "follow the eye in x."),
        (off_by(6), off_by(6)[::-1], False, "regression", "in x or y"),
        (off_by(1), STUCK, False, "regression", "in x or y"),
        (off_by(1), STUCK * np.nan, False, "regression", "in x or y"),
        (off_by(1), off_by(2.8), False, "inconclusive", "too unlike its own"),
        (off_by(1), off_by(6), False, "regression", "over 3 times"),
        (off_by(5), off_by(6), False, "pass", "too unlike the models' own"),
        (off_by(5), off_by(6, 2), False, "inconclusive", "too unlike the models' own"),
        (STUCK, STUCK + 9, False, "inconclusive", "neither side follows"),
        (STUCK, STUCK, False, "pass", "0.00 px apart"),
        (STUCK, off_by(1), False, "pass", "to 1.00 px"),
    ],
)
def test_on_simulated_eyes(base, new, one_checkpoint, verdict, words):
    answers = on_simulated(Pair(base, new, one_checkpoint), TRUTH)
    assert answers.verdict == verdict and words in answers.reason and "simulated eyes" in answers.reason


@pytest.mark.parametrize(
    ("drift_px", "one_checkpoint", "simulated", "verdict"),
    [
        (0.4, True, off_by(1), "pass"),
        (0.6, True, off_by(1), "regression"),
        (1.9, False, off_by(2.8), "pass"),
        (1.9, False, off_by(6), "inconclusive"),
        (2.1, False, off_by(2.8), "regression"),
        (2.1, False, off_by(1, 2), "inconclusive"),
        (1.0, False, STUCK, "regression"),
    ],
)
def test_by_drift(drift_px, one_checkpoint, simulated, verdict):
    eyes = on_simulated(Pair(off_by(1), simulated, one_checkpoint), TRUTH)
    answers = on_unlabelled(Pair(TRUTH, off_by(drift_px), one_checkpoint), "data", eyes)
    assert (answers.verdict, answers.drift_px) == (verdict, pytest.approx(drift_px))
