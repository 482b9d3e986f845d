"""Which windows stand for a whole recording, from a coarse survey of where its events lie."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Survey:
    """A few points on the curve of events so far against time."""

    frame: np.ndarray  # (P,) ascending
    events_before: np.ndarray  # (P,) ascending, on any scale


def choose_windows(survey: Survey, frames: int, window: int, count: int) -> list[int]:
    """The first frames of `count` windows, in order. There must be more windows than that.

    A third lie evenly in time, for the quiet stretches, and a third evenly in events. The rest are the
    busiest, which finds a short movement in a long stillness.
    """
    edges = np.arange(0, frames + window, window)
    events_before = np.interp(edges, survey.frame, survey.events_before)
    in_time = _middles((count + 1) // 3, 0, len(edges) - 1).astype(int)
    in_events = events_before[1:].searchsorted(_middles(count // 3, events_before[0], events_before[-1]))
    spread = np.union1d(in_time, in_events)
    busiest = np.argsort(-np.diff(events_before), kind="stable")[:count]
    chosen = np.union1d(spread, busiest[~np.isin(busiest, spread)][: count - len(spread)])
    return (chosen * window).tolist()


def _middles(parts: int, low: float, high: float) -> np.ndarray:
    return np.linspace(low, high, 2 * parts + 1)[1::2]
