"""OpenVINO's performance counters: each node's mean over all calls, in whole µs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tdt_deploy.runners.profilers.calls import OVERHEAD, TimedCall

_ROUNDED_OFF_MS = 0.001  # it rounds each call down to a µs, and then their mean


def node_ms(requests: Sequence[Any], call: TimedCall, count: int) -> dict[str, float]:
    """`call` runs the first of `requests`, and moves it last. They share counters, which start at zero."""
    walls_ms, inside_ms = np.array([(call(), requests[-1].latency) for _ in range(count)]).T
    # A mean holds the first call and every interruption, which a typical call has not.
    typical = np.median(inside_ms) / inside_ms.mean()
    nodes = {
        node.node_name: float(typical * (node.real_time.total_seconds() * 1e3 + _ROUNDED_OFF_MS))
        for node in requests[0].profiling_info
        if node.real_time
    }
    uncounted_ms = max(float(np.median(inside_ms)) - sum(nodes.values()), 0)
    return nodes | {"nodes under 1 µs": uncounted_ms, OVERHEAD: float(np.median(walls_ms - inside_ms))}
