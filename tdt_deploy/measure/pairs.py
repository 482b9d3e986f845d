"""Two engines' turns as one ratio of latencies, which a neighbour on the machine cannot move.

A turn in which no thread waited for a core is as on a quiet machine. With one thread, the wait can also be
taken off. With several it cannot, since each spins while another waits: if too few such turns are left, the
engines must be timed on one thread.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tdt_deploy.measure.timing import FEWEST_ROUNDS, Turn

_CALM_WAITING = 0.03
_ONE_THREAD = 1.2  # busy ones
_LOST_THREADS = 1.3  # under load, the count of busy threads is too rough to show less

Sides = Sequence[Sequence[Turn]]  # BASE's turns, and NEW's of the same rounds


class Ratios:
    """NEW over BASE for each pair of processes, as logarithms."""

    def __init__(self) -> None:
        self.logs: list[float] = []
        self.busy: tuple[float, float] | None = None  # once it is set, each pair must run on one thread

    def add(self, sides: Sides) -> bool:
        """False if load spoilt these turns, and has set `busy`."""
        found = log_ratio(sides, max(self.busy[0], 1) if self.busy else 1)
        if found is not None:
            self.logs.append(found + (log_lost_threads(*self.busy) if self.busy else 0))
        elif self.busy:  # it runs several threads even when asked for one
            self.logs.append(log_ratio(unwatched(sides)) or 0)
        else:
            self.busy = busy_threads(sides)
            return False
        return True


def log_ratio(sides: Sides, threads: float = 1) -> float | None:
    """NEW over BASE, or None if too many turns were disturbed.

    Each turn is set against the other side's nearest, which met the same clock speed and caches. `threads`
    would have shared the work of these turns, and not their sleep.
    """
    times_ms = np.array([[_undisturbed_ms(turn, threads) for turn in own] for own in sides])
    counts = np.isfinite(times_ms).sum(1)
    if (
        counts.min() == 0
        and counts.max() >= 0.9 * times_ms.shape[1]
        and min(busy_threads(sides)) > _ONE_THREAD
    ):
        # No neighbour hinders only one of two such engines: its threads are in each other's way.
        return log_ratio(unwatched(sides))
    if counts.min() < FEWEST_ROUNDS:
        return None
    base, new = (np.flatnonzero(np.isfinite(own)) for own in times_ms)
    apart = abs(base[:, None] - new)
    base, new = np.r_[base, base[apart.argmin(0)]], np.r_[new[apart.argmin(1)], new]
    return float(np.median(np.log(times_ms[1, new] / times_ms[0, base])))


def unwatched(sides: Sides) -> list[list[Turn]]:
    """The same turns, all of which then count as they are."""
    return [[replace(turn, threads=None) for turn in own] for own in sides]


def _undisturbed_ms(turn: Turn, threads: float) -> float:
    median_ms, own = float(np.median(turn.latency_ms)), turn.threads
    if own is None or "device" in turn.parts_ms:  # a GPU works on while its caller waits
        return median_ms
    if own.busy > _ONE_THREAD:
        return median_ms if own.waiting < _CALM_WAITING else math.nan
    # The waits fall on a few short calls, which the median leaves out, or on every long one.
    awake = max(1 - own.waiting, own.running)
    alone_ms = min(median_ms, float(np.mean(turn.latency_ms)) * awake)
    asleep = max(1 - own.busy, 0) / awake
    return alone_ms * (asleep + (1 - asleep) / threads)


def busy_threads(sides: Sides) -> tuple[float, float]:
    """How many each side keeps running or ready to run. Load changes which of the two, and hardly the sum."""
    base, new = (float(np.median([turn.threads.busy for turn in own if turn.threads])) for own in sides)
    return base, new


def log_lost_threads(base: float, new: float) -> float:
    """What fewer busy threads add to a ratio that was measured on one. More earn nothing: they may spin."""
    return math.log(base / new) if base / new > _LOST_THREADS else 0
