"""Timestamps: their unit, their order, and the limits that keep one wild value from doing harm."""

from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np

from tdt_deploy.errors import BadInput
from tdt_deploy.events.arrays import ascends, extremes
from tdt_deploy.events.frames import NO_EVENTS, Events
from tdt_deploy.spec import SLICE_US

TimeUnit = Literal["s", "ms", "us", "ns"]

MAX_SPAN_US = 24 * 3600 * 10**6
MAX_SILENCE_US = 600 * 10**6
MAX_DISORDER_US = 100_000
MAX_EVENTS_PER_S = 15e6
BURST_EVENTS = 500

_NS_PER_UNIT = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_MAX_TIME = 1 << 62  # the difference of any two times fits an int64
UNIX_NS = 10**17  # 1973 in nanoseconds, and the year 5138 in microseconds
_MAX_HELD_EVENTS = 1 << 20
_ASK = "Give --time-unit s, ms, us or ns."


def microseconds(t: np.ndarray, unit: TimeUnit | None) -> np.ndarray:
    """One or more timestamps, as a new int64 array. With no unit, integers are microseconds."""
    ns = _NS_PER_UNIT[unit or "us"]
    t = np.array(t, np.float64 if t.dtype.kind == "f" else None)
    for value in extremes(t):
        if not abs(value) * max(ns // 1000, 1) < _MAX_TIME:
            raise BadInput(f"The timestamp {value} is not a possible time. Remove it, or check the unit.")
    if unit is None and t.dtype.kind == "f":
        raise BadInput(f"The timestamps are floats, such as {t[-1]}, so their unit is unknown. {_ASK}")
    if t.dtype.kind == "f":
        return np.rint(t * (ns / 1000)).astype(np.int64)
    t = t.astype(np.int64, copy=False)
    return t if ns == 1000 else t // 1000 if unit == "ns" else t * (ns // 1000)


def in_nanoseconds(t: np.ndarray) -> bool:
    """Whether a stream's first timestamps are too far apart to be a camera's microseconds."""
    steps = np.diff(np.unique(t))
    if len(t) <= 100 or len(steps) < 16:
        return False
    rate, many = len(t) / np.ptp(t) * 1e6, len(steps) >= 500
    sparse = rate < 5000 and np.median(steps) >= 5000
    # A still eye is quiet too, so it takes many steps to tell, or that all are whole thousands.
    if (steps % 1000).any():
        return bool(sparse and many)
    return bool(sparse or (many and rate < 2000))


def in_milliseconds(t: np.ndarray, pixels: int = 640 * 480) -> bool:
    """Whether a burst fills tick after tick faster than a sensor could in microseconds, as a saccade's does.

    Many events at one timestamp alone do not tell: some cameras stamp a whole readout at once.
    """
    events = BURST_EVENTS * max(round(pixels / (640 * 480)), 1)
    ticks = np.append(0, np.cumsum(t[1:] > t[:-1]))
    span, used = t[events:] - t[:-events], ticks[events:] - ticks[:-events]
    return bool(((used >= 3) & (span == used) & (span <= 10)).any())


def check_rate(sample_us: np.ndarray, events: int, span_us: int, known_layout: bool) -> None:
    """Refuse integers that make no sense as microseconds. `sample_us` is the first of `events` timestamps."""
    if sample_us[0] > UNIX_NS:
        raise BadInput(f"The timestamp {sample_us[0]} is an implausible Unix time in microseconds. {_ASK}")
    nanoseconds = in_nanoseconds(sample_us)
    if not nanoseconds and (events < 1000 or len(sample_us) <= 100):
        return
    rate = events / max(span_us, 1) * 1e6
    milliseconds = rate > 1e6 and in_milliseconds(sample_us)
    # A silent gap lowers the mean rate, but not the typical one.
    typical = 100 / max(float(np.median(np.diff(sample_us[::100]))), 1) * 1e6
    # Nanoseconds look like a thousandth of the true rate. 3ET+ and SEET are known to have microseconds.
    least = 500 if known_layout else 5000
    crowded = span_us < SLICE_US or rate > MAX_EVENTS_PER_S
    if nanoseconds or milliseconds or crowded or (rate < least and typical < 5000):
        raise BadInput(
            f"Read as microseconds, the timestamps give {rate:,.0f} events a second over "
            f"{span_us / 1e6:,.3f} s, which is implausible. {_ASK}"
        )


def check_steps(t_us: np.ndarray, newest_us: int | None, back_us: int, forward_us: int) -> int:
    """Refuse times that jump too far from the newest before them. Returns the newest of all."""
    previous = int(t_us[0]) if newest_us is None else newest_us
    low, _, high = sorted((previous, *extremes(t_us)))
    if high - low <= forward_us and (high - low <= back_us or (low == previous and ascends(t_us))):
        return high
    newest = np.concatenate([[previous], t_us[:-1]])
    if (t_us < newest).any():
        np.maximum.accumulate(newest, out=newest)
    steps = t_us - newest
    for way, jumps, limit in (("forwards", steps, forward_us), ("backwards", -steps, back_us)):
        if jumps[at := jumps.argmax()] > limit:
            raise BadInput(
                f"Time jumps {way} from {newest[at]} to {t_us[at]} µs, past the limit of {limit / 1e6:g} s. "
                "Remove the wild timestamp, or split the stream there."
            )
    return high


def in_order(chunks: Iterable[Events]) -> Iterator[Events]:
    """Sort a recording whose events are slightly out of order, holding back only the newest."""
    held, newest_us = NO_EVENTS, None
    for chunk in filter(len, chunks):
        newest_us = check_steps(chunk.t_us, newest_us, MAX_DISORDER_US, MAX_SILENCE_US)
        events = Events.join([held, chunk]).in_order()
        cut = max(int(events.t_us.searchsorted(newest_us - MAX_DISORDER_US)), len(events) - _MAX_HELD_EVENTS)
        held = events[cut:]
        yield events[:cut]
    yield held
