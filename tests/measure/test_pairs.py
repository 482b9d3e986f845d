import math
import os
import subprocess
import sys
import time

import pytest

from tdt_deploy.measure.load import Threads, ThreadWatch
from tdt_deploy.measure.pairs import Ratios, busy_threads, log_lost_threads, log_ratio
from tdt_deploy.measure.timing import Turn


def turns(ms, waits, running=2):
    """Of an engine that keeps `running` threads busy, and is held up by each share of waiting."""
    return [Turn([ms / (1 - wait)], threads=Threads(running - wait, wait)) for wait in waits]


def ratio(base, new, threads=1):
    return math.exp(log_ratio([base, new], threads))


def test_a_burst_that_the_scheduler_does_not_see_moves_no_pair():
    load = [1, 1, 3, 3, 3, 3, 1, 1]  # it begins and ends between two neighbours
    assert ratio([Turn([10 * x]) for x in load[:-1]], [Turn([11 * x]) for x in load[1:]]) == pytest.approx(
        1.1
    )


def test_turns_that_waited_are_left_out_even_if_they_are_most():
    base, new = turns(10, [0, 0, 0, 0, 0, 0.3, 0, 0]), turns(11, [0.5, 0, 0.4, 0.5, 0, 0.5, 0, 0.2])
    assert ratio(base, new) == pytest.approx(1.1)


def test_several_threads_under_steady_load_give_no_ratio():
    assert log_ratio([turns(10, [0.4] * 8), turns(10, [0.6] * 7 + [0])]) is None


def test_an_engine_that_fits_beside_the_load_is_not_set_against_one_that_does_not():
    assert log_ratio([turns(10, [0.5] * 8), turns(18, [0] * 8, running=1)]) is None


def test_an_engine_that_hinders_itself_gets_no_allowance():
    assert ratio(turns(10, [0] * 8), turns(10, [0.5] * 8)) == pytest.approx(2)


def test_one_threads_wait_is_taken_off_long_calls_and_not_twice_off_short_ones():
    assert ratio(turns(10, [0.1] * 3, running=1), turns(11, [0.6] * 3, running=1)) == pytest.approx(1.1)
    short = Turn([1] * 9 + [11], threads=Threads(0.5, 0.5))
    assert ratio(turns(1, [0] * 3, running=1), [short] * 3) == pytest.approx(1)


def test_sleep_is_not_shared_among_threads():
    # 20 ms of work is 10 on two threads, and 1.5 ms of sleep is then 15% more.
    sleeper = Turn([21.5], threads=Threads(20 / 21.5, 0))
    assert ratio(turns(20, [0] * 3, running=1), [sleeper] * 3, threads=2) == pytest.approx(1.15)


@pytest.mark.parametrize(("new", "factor"), [(1, 2), (1.8, 1), (4, 1)])
def test_lost_threads_count_as_time(new, factor):
    busy = busy_threads([turns(10, [0.5] * 3), turns(10, [0.1] * 3, running=new)])
    assert math.exp(log_lost_threads(*busy)) == pytest.approx(factor)


def test_after_a_spoilt_pair_the_rest_count_as_on_one_thread():
    ratios = Ratios()
    assert not ratios.add([turns(10, [0.5] * 8), turns(20, [0] * 8, running=1)])
    assert ratios.busy == (2, 1) and not ratios.logs
    assert ratios.add([turns(20, [0.2] * 3, running=1), turns(22, [0.2] * 3, running=1)])
    assert ratios.logs == pytest.approx([math.log(2 * 1.1)])


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="needs Linux's scheduler statistics")  # noqa: PTH110
def test_the_watch_tells_waiting_from_sleeping():
    def spin():
        watch, end = ThreadWatch(), time.perf_counter() + 0.2
        while time.perf_counter() < end:
            pass
        return watch.threads()

    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
            try:
                shared = spin()
            finally:
                rival.kill()
    finally:
        os.sched_setaffinity(0, cores)
    watch = ThreadWatch()
    time.sleep(0.2)
    assert shared.waiting > 0.2 and watch.threads().running < 0.5
