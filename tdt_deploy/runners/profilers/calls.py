"""What the readers share."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

OVERHEAD = "call overhead"  # what a call spends outside the runtime's own clock: bindings and copies

TimedCall = Callable[[], float]
"""Runs the engine once, and returns the ms that this took."""


def medians(calls: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Of each node over the calls."""
    rows = list(calls)
    return {name: float(np.median([row.get(name, 0) for row in rows])) for name in rows[-1]}
