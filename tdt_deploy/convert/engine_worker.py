"""One TensorRT build, as a process of its own: `python -m THIS MODULE ARCH`, in the folder with the graph.

After a failed build, TensorRT-RTX has silently built the next engine in that process with float convolutions.
"""

import importlib
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from tdt_deploy import storage
from tdt_deploy.runners.tensorrt_log import logger_of

GRAPH_FILE, PLAN_FILE, REPORT_FILE = "graph.onnx", "graph.engine", "report.json"


@dataclass(frozen=True)
class BuildLog:
    format: int = 1
    version: str = ""
    layers: str = ""  # one line per layer of the engine, as TensorRT describes it
    parser_error: str = ""
    builder_error: str = ""


def build(trt: ModuleType, arch: str, graph: bytes) -> tuple[bytes, BuildLog]:
    log = logger_of(trt)
    builder = trt.Builder(log)
    # Strong typing leaves every precision as the graph has it. The flag's bit differs between versions.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log)
    if not parser.parse(graph):
        return b"", BuildLog(parser_error=_parser_error(parser) if parser.num_errors else log.cause())
    config = builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    config.clear_flag(trt.BuilderFlag.TF32)  # on by default, and then fp32 is not fp32
    rtx = trt.__name__ == "tensorrt_rtx"
    if rtx:
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # or its stream cannot be captured
        config.num_compute_capabilities = 1
        config.set_compute_capability(getattr(trt.ComputeCapability, arch.upper()), 0)
    serialized = builder.build_serialized_network(network, config)
    if serialized is None:
        return b"", BuildLog(builder_error=log.cause())
    plan = bytes(serialized)
    if rtx:  # it may have no GPU to load the plan on
        return plan, BuildLog(version=trt.__version__, layers=log.layers)
    runtime = trt.Runtime(log)
    engine = runtime.deserialize_cuda_engine(plan)
    if engine is None:
        return b"", BuildLog(builder_error=log.cause())
    layers = engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.ONELINE)
    return plan, BuildLog(version=trt.__version__, layers=layers)


def _parser_error(parser: Any) -> str:
    error = parser.get_error(0)
    node = f"node {error.node_name()} ({error.node_operator()}): " if error.node_operator() else ""
    return node + " ".join(error.desc().split()).rstrip(".")


def main(module: str, arch: str) -> None:
    plan, report = build(importlib.import_module(module), arch, Path(GRAPH_FILE).read_bytes())
    Path(PLAN_FILE).write_bytes(plan)
    storage.write_json(REPORT_FILE, report)


if __name__ == "__main__":
    main(*sys.argv[1:])
