import gc
import itertools
import threading
import time

import numpy as np
import pytest

from tdt_deploy.measure import timing
from tdt_deploy.measure.paced import count_deadlines, delays_ms


class FakeClock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now

    def spend(self, seconds):
        self.now += seconds


def test_percentiles():
    latency = timing.Latency.of(range(101, 0, -1))
    assert (latency.p50, latency.p90, latency.p99) == (51, 91, 100)
    assert latency.samples[:2] == [101, 100]


def test_only_the_call_is_on_the_clock_after_an_untimed_one():
    clock, costs = FakeClock(), iter([0.004] + [0.001] * 99)

    def after():
        clock.spend(0.002)
        return {"device": 0.5}

    turn = timing.time_turn(lambda: clock.spend(next(costs)), 0.0325, after, clock)
    assert turn.latency_ms == pytest.approx([1] * 12)
    assert turn.parts_ms == {"device": [0.5] * 12}


def test_a_long_call_is_timed_once():
    clock = FakeClock()
    assert timing.time_turn(lambda: clock.spend(0.3), 0.03, clock=clock).latency_ms == pytest.approx([300])


def test_the_collector_is_off_only_during_a_turn():
    seen = []
    timing.time_turn(lambda: seen.append(gc.isenabled()), 0)
    assert not seen[-1] and gc.isenabled()


def test_interleaving_cancels_a_machine_that_slows_down():
    clock = FakeClock()

    def engine(cost_s):
        return lambda s: timing.time_turn(lambda: clock.spend(cost_s * (1 + clock.now / 4)), s, clock=clock)

    first, second = timing.interleave([engine(0.04), engine(0.04)], 4, clock=clock)
    assert first[-1].latency_ms[0] > 1.8 * first[0].latency_ms[0]
    assert np.mean(timing.samples_of(second)) == pytest.approx(np.mean(timing.samples_of(first)), rel=0.002)


def test_rounds_count_only_once_every_engine_has_settled():
    costs_ms = itertools.chain([860, 600, 400], itertools.repeat(250))
    engines = [lambda s: timing.Turn([40]), lambda s: timing.Turn([next(costs_ms)])]
    assert set(timing.samples_of(timing.interleave(engines, 1e-9)[1])) == {250}


def test_fast_and_slow_engines_get_equal_time():
    clock = FakeClock()
    engines = [
        lambda s, cost=cost: timing.time_turn(lambda: clock.spend(cost), s, clock=clock)
        for cost in (0.3, 0.001)
    ]
    slow, fast = (sum(timing.samples_of(turns)) for turns in timing.interleave(engines, 12, clock=clock))
    assert fast == pytest.approx(slow, rel=0.1)


def test_the_next_engine_waits_for_spinning_threads(monkeypatch):
    clock, spinning_s = FakeClock(), 0.042
    monkeypatch.setattr(time, "sleep", clock.spend)
    monkeypatch.setattr(time, "process_time", lambda: min(clock.now, spinning_s))
    timing.wait_until_idle()
    assert spinning_s <= clock.now <= spinning_s + 0.011


def test_any_callables_can_be_timed():
    found = timing.time_calls({"sleep": lambda: time.sleep(0.002), "nothing": threading.get_ident}, 0.01)
    assert found["sleep"].p50 >= 2 > found["nothing"].p50


def test_a_slow_tick_makes_the_next_miss_their_deadlines_too():
    clock, costs_s = FakeClock(), iter([0.002, 0.031, 0.002, 0.002, 0.002, 0.002])

    class Tracker:
        def push(self, events):
            clock.spend(next(costs_s))

        def advance(self, t_us):
            pass

    slices = [(7_000_000 + 10_000 * n, None) for n in range(6)]
    delays = list(delays_ms(Tracker(), slices, clock, clock.spend))
    assert delays == pytest.approx([2, 31, 23, 15, 7, 2])
    paced = count_deadlines(delays)
    assert (paced.ticks, paced.missed, paced.delay_max_ms) == (6, 3, 31)


@pytest.mark.parametrize(("seconds", "slow_calls"), [(2, 19), (0.1, 11)])
def test_a_slow_engine_gets_more_calls_until_the_overtime_is_spent(seconds, slow_calls):
    now = [0.0]

    def engine(ms):
        def turn(length_s):
            calls = max(int(length_s * 1e3 / ms), 1)
            now[0] += (calls + 1) * ms / 1e3
            return timing.Turn([ms] * calls)

        return turn

    turns = [[timing.Turn([800] * 3)], [timing.Turn([10] * 99)]]
    timing.catch_up([engine(800), engine(10)], turns, 19, seconds, lambda: now[0])
    assert len(timing.samples_of(turns[0])) == slow_calls and len(turns[1]) == len(turns[0])
