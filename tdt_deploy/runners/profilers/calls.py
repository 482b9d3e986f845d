"""What the readers share."""

from collections.abc import Callable, Iterable, Mapping
from time import perf_counter

import numpy as np

OVERHEAD = "call overhead"  # what a call spends outside the runtime's own clock: bindings and copies


def wall_ms(call: Callable[[], object]) -> float:
    start = perf_counter()
    call()
    return (perf_counter() - start) * 1e3


def medians(calls: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Of each node over the calls."""
    rows = list(calls)
    return {name: float(np.median([row.get(name, 0) for row in rows])) for name in rows[-1]}
