"""The one place where calls are timed."""

import gc
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import numpy as np

from tdt_deploy.measure.load import Threads, ThreadWatch
from tdt_deploy.spec import Progress, no_progress

T = TypeVar("T")
Clock = Callable[[], float]

WARM_UP_S = 0.15
SHORTEST_TURN_S = 0.03
_LONGEST_TURN_S = 0.5
FEWEST_ROUNDS = 3
MAX_SECONDS = 3_600  # for each engine
FEWEST_CALLS = 30  # for a median worth a headline
_MOST_OVERTIME = 10  # times the seconds that were asked for
_CATCH_UP_CALLS = 8
_MOST_SETTLING_ROUNDS = 6
_STILL_FALLING = 0.9
_IDLE_PROBE_S = 0.005
_IDLE_PROBES = 60


@dataclass(frozen=True)
class Latency:
    """In milliseconds."""

    p50: float
    p90: float
    p99: float
    samples: list[float]

    @classmethod
    def of(cls, samples_ms: Iterable[float]) -> "Latency":
        samples = np.round(list(samples_ms), 6)
        p50, p90, p99 = np.percentile(samples, [50, 90, 99]).round(6).tolist()
        return cls(p50, p90, p99, samples.tolist())


@dataclass(frozen=True)
class Turn:
    """Calls of one engine, back to back."""

    latency_ms: list[float]
    parts_ms: dict[str, list[float]] = field(default_factory=dict)  # such as each call's time on the GPU
    threads: Threads | None = None


def time_turn(
    call: Callable[[], object],
    seconds: float,
    after: Callable[[], Mapping[str, float]] = dict,
    clock: Clock = time.perf_counter,
    warm: bool = False,
) -> Turn:
    """Time as many calls as fit in `seconds`, and at least one.

    `after` runs off the clock, after each call, and returns the times of that call's parts.
    """
    if not warm:
        call()  # untimed: it wins back the caches, threads and memory that the other engines' turns took
        after()
    rows = []
    collecting = gc.isenabled()
    gc.disable()  # a collection would charge the engine for these very samples
    try:
        watch, deadline = ThreadWatch(), clock() + seconds
        while True:
            start = clock()
            call()
            end = clock()
            rows.append(((end - start) * 1e3, after()))
            if end + (end - start) >= deadline:
                break
        threads = watch.threads()
    finally:
        if collecting:
            gc.enable()
    parts_ms = {name: [row[name] for _, row in rows] for name in rows[0][1]}
    return Turn([ms for ms, _ in rows], parts_ms, threads)


def wait_until_idle() -> None:
    """OpenMP and TBB workers spin on after a call, and would take a core from whatever is timed next."""
    for _ in range(_IDLE_PROBES):
        before = time.process_time()
        time.sleep(_IDLE_PROBE_S)
        if time.process_time() - before < _IDLE_PROBE_S / 5:
            return


def take_turn(
    call: Callable[[], object],
    seconds: float,
    after: Callable[[], Mapping[str, float]] = dict,
    warm: bool = False,
) -> Turn:
    """Time a turn, and leave the machine free for the next."""
    turn = time_turn(call, seconds, after, warm=warm)
    wait_until_idle()
    return turn


def _settle(engines: Sequence[Callable[[float], Turn]]) -> None:
    """Untimed rounds, until no engine is still getting faster.

    One that was warm alone can be slow again once the others have loaded. Eager PyTorch maps fresh memory on
    each call, and in a virtual machine its next few calls can then take twice as long.
    """
    before = np.full(len(engines), np.inf)
    for _ in range(_MOST_SETTLING_ROUNDS):
        now = np.array([np.median(engine(SHORTEST_TURN_S).latency_ms) for engine in engines])
        if (now > _STILL_FALLING * before).all():
            return
        before = np.minimum(before, now)


def take_rounds(
    engines: Sequence[Callable[[float], Turn]],
    seconds: float,
    longest_turn_s: float,
    progress: Callable[[float], None] = lambda share: None,
    clock: Clock = time.perf_counter,
) -> list[list[Turn]]:
    """Give the engines short turns for `seconds` in all, so that changes in load reach all of them alike.

    Each is a function from a turn's length to that turn. The result is indexed by engine, then by round.
    """
    turns: list[list[Turn]] = [[] for _ in engines]
    order = list(range(len(engines)))
    start, turn_s = clock(), SHORTEST_TURN_S
    while clock() - start < seconds or len(turns[0]) < FEWEST_ROUNDS:
        for index in order:
            turns[index].append(engines[index](turn_s))
        order.reverse()  # A B B A: a steady drift then favours neither
        slowest_s = max(min(own[-1].latency_ms) for own in turns) / 1e3
        turn_s = min(max(slowest_s, SHORTEST_TURN_S), longest_turn_s)
        progress(min((clock() - start) / seconds, 1))
    return turns


def interleave(
    engines: Sequence[Callable[[float], Turn]],
    seconds: float,
    progress: Callable[[float], None] = lambda share: None,
    clock: Clock = time.perf_counter,
) -> list[list[Turn]]:
    """Rounds of engines that have settled, in which a fast one runs as long as the slowest one's call."""
    _settle(engines)
    return take_rounds(engines, seconds, _LONGEST_TURN_S, progress, clock)


def catch_up(
    engines: Sequence[Callable[[float], Turn]],
    turns: list[list[Turn]],
    calls: int,
    seconds: float,
    clock: Clock = time.perf_counter,
) -> None:
    """Add rounds to the `turns` that took `seconds`, until each engine has `calls`.

    A slow engine gets several calls a turn, since each turn costs it an untimed one.
    """
    deadline = clock() + _MOST_OVERTIME * seconds
    while any(len(samples_of(own)) < calls for own in turns) and clock() < deadline:
        for engine, own in zip(engines, turns, strict=True):
            samples_ms = samples_of(own)
            wanted = min(calls - len(samples_ms), _CATCH_UP_CALLS)
            own.append(engine(max((wanted + 0.5) * float(np.median(samples_ms)) / 1e3, SHORTEST_TURN_S)))


def samples_of(turns: Iterable[Turn]) -> list[float]:
    return [ms for turn in turns for ms in turn.latency_ms]


def time_calls(
    calls: Mapping[T, Callable[[], object]], seconds: float = 1.0, progress: Progress = no_progress
) -> dict[T, Latency]:
    """Warm up and time any callables, interleaved in this process, for about `seconds` each."""

    for call in calls.values():
        take_turn(call, WARM_UP_S)
    engines = [partial(take_turn, call) for call in calls.values()]
    turns = interleave(engines, seconds * len(calls), lambda share: progress("Timing", share, 1))
    return {name: Latency.of(samples_of(own)) for name, own in zip(calls, turns, strict=True)}
