"""Where a call spends its time, by the network's own layers."""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tdt_deploy.architecture import Architecture
from tdt_deploy.measure.results import LayerTime, Profile
from tdt_deploy.measure.timing import take_turn
from tdt_deploy.measure.workload import Ticks, Windows
from tdt_deploy.runners.base import Runner
from tdt_deploy.runners.profilers.calls import OVERHEAD
from tdt_deploy.runners.signature import FRAMES, LOGITS, POSITIONS

_INPUT, OTHER = "input", "other"
TURN_S = 0.5
_FEWEST_CALLS, _MOST_CALLS = 7, 500
_MOST_NODES = 15  # of an engine that does not describe its network
# A layer goes by its name, and by what runtimes call the nodes that they make or fuse into an output.
_WORDS = {
    _INPUT: [FRAMES, "Convert"],
    "layernorm": ["layernorm", "LayerNormalization", "MVN"],
    "gru": ["gru", "GRU", "GRUSequence", "GRUCell"],
    "mamba": ["mamba", "Loop", "TensorIterator"],
    "heads": ["heads", "fc_1", "fc_2", "decode", *LOGITS, *POSITIONS],
}


def profile_engine(runner: Runner, work: Windows | Ticks) -> Profile | None:
    """None if the runtime has no profiler to go by. The runner is of no use for timing afterwards."""
    turn = take_turn(work.call, TURN_S, work.after)
    call_ms = float(np.median(turn.latency_ms))
    count = int(np.clip(1e3 * TURN_S / call_ms, _FEWEST_CALLS, _MOST_CALLS))

    def call() -> float:
        start = time.perf_counter()
        work.call()
        wall_ms = (time.perf_counter() - start) * 1e3
        return work.after().get("network", wall_ms)

    if not (nodes_ms := runner.profile(call, count)):
        return None
    stages = [
        LayerTime(name, float(np.median(times_ms)))
        for name, times_ms in turn.parts_ms.items()
        if name not in ("network", "device")
    ]
    return Profile(call_ms, [*stages[:1], *by_layer(nodes_ms, runner.architecture), *stages[1:]])


def median_profile(profiles: Sequence[Profile]) -> Profile:
    """Over processes, so that a burst of load in one of them moves nothing."""
    times_ms = [{layer.name: layer.ms for layer in profile.layers} for profile in profiles]
    layers = [
        replace(layer, ms=round(float(np.median([own.get(layer.name, 0) for own in times_ms])), 6))
        for layer in profiles[0].layers
    ]
    return Profile(round(float(np.median([profile.call_ms for profile in profiles])), 6), layers)


def by_layer(nodes_ms: Mapping[str, float], network: Architecture | None) -> list[LayerTime]:
    """In the network's order. A node fused from several layers goes to the one that it names most."""
    nodes_ms = dict(nodes_ms)
    overhead = [LayerTime(OVERHEAD, nodes_ms.pop(OVERHEAD))] if OVERHEAD in nodes_ms else []
    if network:
        counts = {_INPUT: 0, **network.layer_multiply_adds}
        owners = {word: layer for layer in counts for word in _WORDS.get(layer, [layer])}
        words = "|".join(sorted(owners, key=len, reverse=True))
        pattern = re.compile(rf"(?<![A-Za-z0-9])(?:{words})(?![A-Za-z0-9])")
        layer_of = {
            node: Counter(map(owners.__getitem__, found)).most_common(1)[0][0]
            for node in nodes_ms
            if (found := pattern.findall(node))
        }
    else:
        slowest = sorted(nodes_ms, key=nodes_ms.__getitem__, reverse=True)[:_MOST_NODES]
        counts, layer_of = dict.fromkeys(slowest, 0), {node: node for node in slowest}
    sums_ms: dict[str, float] = defaultdict(float)
    for node, ms in nodes_ms.items():
        sums_ms[layer_of.get(node, OTHER)] += ms
    named = [name for name in dict.fromkeys([*counts, OTHER]) if name in sums_ms]
    return [LayerTime(name, sums_ms[name], counts.get(name) or None) for name in named] + overhead
