"""TensorRT's IProfiler, which times each layer of an engine between CUDA events."""

import json
from collections.abc import Callable
from types import ModuleType
from typing import Any

from tdt_deploy.runners.profilers.calls import OVERHEAD, TimedCall, medians


def new_profiler(trt: ModuleType) -> Any:
    """Its `times_ms` collects what it is told. Keep it for as long as a context refers to it."""

    class Profiler(trt.IProfiler):  # type: ignore[name-defined]
        def __init__(self) -> None:
            trt.IProfiler.__init__(self)
            self.times_ms: dict[str, float] = {}

        def report_layer_time(self, layer_name: str, ms: float) -> None:
            self.times_ms[layer_name] = self.times_ms.get(layer_name, 0) + ms

    return Profiler()


def onnx_names(trt: ModuleType, engine: Any) -> dict[str, str]:
    """For each layer, the ONNX nodes in it. A fused layer's own name, like `__myl_CastAdd`, has none.

    An engine that was built without detailed verbosity lists only names.
    """
    text = engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.JSON)
    layers = json.loads(text, strict=False).get("Layers", [])  # control characters part the nodes
    return {layer["Name"]: layer.get("Metadata", "") for layer in layers if isinstance(layer, dict)}


def node_ms(
    profiler: Any, call: TimedCall, report: Callable[[], float], count: int, names: dict[str, str]
) -> dict[str, float]:
    """`report` has the last call's times sent to `profiler`, and returns that call's GPU time."""
    calls = []
    for _ in range(count):
        profiler.times_ms = {}
        outside_ms = call() - report()
        calls.append(profiler.times_ms | {OVERHEAD: max(outside_ms, 0)})
    return {f"{name} {names.get(name, '')}".strip(): ms for name, ms in medians(calls).items()}
