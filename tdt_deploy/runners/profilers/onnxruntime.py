"""ONNX Runtime's profile: a file with one event a line, timed in whole µs."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from tdt_deploy.runners.profilers.calls import OVERHEAD, TimedCall

# It is not always JSON: 1.22 does not escape the nodes' names.
_EVENT = re.compile(r'"dur" ?: ?(\d+),.*?"name" ?: ?"(.*?)", ?"args"(?:.*"op_name" ?: ?"(\w+)")?')
_NODE, _CALL = "_kernel_time", "model_run"
_WITH_BODY = ("Loop", "Scan", "If")  # the nodes of a body have events of their own
_TRIMMED = 0.4  # on each side: nearly a median, and finer than a µs


def node_ms(session: Any, call: TimedCall, count: int) -> dict[str, float]:
    """`call` runs `session`, which was made with profiling on."""
    walls_ms = [call() for _ in range(count)]
    calls: list[dict[str, float]] = [defaultdict(float)]
    visits: dict[str, float] = defaultdict(float)  # of each node, in one call
    reshapes = set()
    for line in Path(session.end_profiling()).read_text(encoding="utf-8", errors="replace").splitlines():
        if not (event := _EVENT.search(line)):
            continue
        ms, name, operator = int(event[1]) / 1e3, event[2], event[3]
        if name == _CALL:
            calls[-1][OVERHEAD] = walls_ms[len(calls) - 1] - ms
            calls.append(defaultdict(float))
        elif name.endswith(_NODE) and operator not in _WITH_BODY:
            name = name.removesuffix(_NODE)
            calls[-1][name] += ms
            visits[name] += 1 / count
            if operator == "Reshape":
                reshapes.add(name)
    middle = slice(int(_TRIMMED * count), count - int(_TRIMMED * count))
    typical = {name: float(np.sort([row[name] for row in calls[:-1]])[middle].mean()) for name in calls[0]}
    # Each event holds about 2 µs of the profiler's own work, which would double a live step. A reshape
    # does no work, so the quickest one measures that.
    own_ms = min((typical[name] / visits[name] for name in reshapes & typical.keys()), default=0)
    return {name: max(ms - own_ms * visits[name], 0) for name, ms in typical.items()}
