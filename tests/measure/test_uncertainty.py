import numpy as np
import pytest

from tdt_deploy.measure.uncertainty import ratio_interval


def test_one_process_gives_the_sign_tests_interval():
    # From a table: of 20 samples, the 6th and the 15th hold the median at 95%.
    assert ratio_interval([np.arange(1.0, 21)], [np.full(5, 2.0)]) == (3, 7.5)


def test_processes_that_differ_widen_it():
    above = [np.full(50, np.exp(log)) for log in (1.0, 1.1, 1.2)]
    half_width = 4.303 * 0.1 / 3**0.5  # from a table: 95%, two degrees of freedom
    assert np.log(ratio_interval(above, [np.ones(50)] * 3)) == pytest.approx(
        [1.1 - half_width, 1.1 + half_width], abs=1e-4
    )
