import numpy as np
import pytest

from tdt_deploy.measure.verdict import (
    Ratio,
    Side,
    judge,
    on_labelled,
    paired_ratio,
    unpaired_ratio,
)


def test_the_paired_interval_is_students():
    half_width = 9.925 * 0.01 / 3**0.5  # from a table: 99%, two degrees of freedom
    assert np.log(paired_ratio([0.01, 0.02, 0.03]).interval) == pytest.approx(
        [0.02 - half_width, 0.02 + half_width], abs=1e-5
    )


def test_the_unpaired_interval_is_welchs():
    half_width = 2.776 * 0.01 * (2 / 3) ** 0.5  # from a table: 95%, four degrees of freedom
    ratio = unpaired_ratio(np.exp([0.99, 1, 1.01]), np.exp([1.09, 1.1, 1.11]))
    assert np.log(ratio.interval) == pytest.approx([0.1 - half_width, 0.1 + half_width], abs=1e-5)


@pytest.mark.parametrize(
    "ratio", [paired_ratio([0.7, 0.7001]), unpaired_ratio([1], [2]), unpaired_ratio([1, 1.001], [2])]
)
def test_too_few_processes_decide_nothing(ratio):
    assert ratio.estimate == pytest.approx(2, rel=0.01)
    assert ratio.verdict(0.05) == "inconclusive"


@pytest.mark.parametrize(
    ("interval", "new_px", "verdict"),
    [
        ((0.9, 1.05), 2.04, "pass"),
        ((1.04, 1.06), 2.0, "inconclusive"),
        ((1.051, 1.2), 1.0, "regression"),
        ((0.4, 0.5), 2.5, "regression"),
        ((0.5, 2.0), 2.06, "regression"),
    ],
)
def test_latency_and_accuracy_are_judged_together(interval, new_px, verdict):
    ratio = Ratio(np.mean(interval), interval, 0.99, 3)
    finding = judge(Side("a"), Side("b"), ratio, 0.05, "Try again.", on_labelled(2.0, new_px, 0.05, "data"))
    assert finding.verdict == verdict
    assert ("Try again." in finding.reason) == (verdict == "inconclusive")


@pytest.mark.slow
def test_repeated_looks_seldom_err_at_the_very_threshold():
    def decide(pairs):
        verdicts = (paired_ratio(pairs[:count]).verdict(0.05) for count in range(3, len(pairs) + 1))
        return next((verdict for verdict in verdicts if verdict != "inconclusive"), "inconclusive")

    verdicts = [decide(pairs) for pairs in np.random.default_rng(0).normal(np.log(1.05), 0.02, (400, 16))]
    assert max(verdicts.count("regression"), verdicts.count("pass")) <= 0.05 * len(verdicts)
