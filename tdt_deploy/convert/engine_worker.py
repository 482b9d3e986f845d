"""The jobs of a build that each need a process of their own: `python -m THIS JOB`, in the graph's folder.

After a failed build, TensorRT-RTX has silently built the next engine in that process with float convolutions.
ONNX Runtime aborts its process on a Jetson that has cores turned off.
"""

import importlib
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from tdt_deploy import storage
from tdt_deploy.model.probe import probe_frames
from tdt_deploy.runners.base import Runner
from tdt_deploy.runners.open import open_graph_file
from tdt_deploy.runners.tensorrt_log import logger_of

GRAPH_FILE, PLAN_FILE, LOG_FILE, LOGITS_FILE = "graph.onnx", "graph.engine", "log.json", "logits.npz"
RESULT_OF = {"build": LOG_FILE, "probe": LOGITS_FILE}
_LIVE_PROBE_STEPS = 24


@dataclass(frozen=True)
class BuildLog:
    version: str
    layers: str = ""  # one line per layer of the engine, as TensorRT describes it
    parser_error: str = ""
    builder_error: str = ""
    format: int = 1


def build(trt: ModuleType, arch: str, graph: bytes) -> tuple[bytes, BuildLog]:
    log, version = logger_of(trt), trt.__version__
    builder = trt.Builder(log)
    # Strong typing leaves every precision as the graph has it. The flag's bit differs between versions.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log)
    if not parser.parse(graph):
        return b"", BuildLog(
            version, parser_error=_parser_error(parser) if parser.num_errors else log.cause()
        )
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
        return b"", BuildLog(version, builder_error=log.cause())
    plan = bytes(serialized)
    if rtx:  # it may have no GPU to load the plan on
        return plan, BuildLog(version, layers=log.layers)
    runtime = trt.Runtime(log)
    engine = runtime.deserialize_cuda_engine(plan)
    if engine is None:
        return b"", BuildLog(version, builder_error=log.cause())
    layers = engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.ONELINE)
    return plan, BuildLog(version, layers=layers)


def _parser_error(parser: Any) -> str:
    error = parser.get_error(0)
    node = f"node {error.node_name()} ({error.node_operator()}): " if error.node_operator() else ""
    return node + " ".join(error.desc().split()).rstrip(".")


def probe_logits(runner: Runner) -> list[np.ndarray]:
    calls = 1 if runner.lookahead is None else runner.lookahead + _LIVE_PROBE_STEPS
    frames = probe_frames(calls * runner.batch * runner.window, runner.representation)
    steps = [runner.logits(call) for call in frames.reshape(calls, *runner.signature.frames.shape)]
    return [np.concatenate(head, axis=1) for head in zip(*steps[runner.lookahead or 0 :], strict=True)]


def main(job: str, module: str = "", arch: str = "") -> None:
    if job == "probe":
        with open_graph_file(Path(GRAPH_FILE)) as runner:
            np.savez(LOGITS_FILE, *probe_logits(runner))
        return
    plan, log = build(importlib.import_module(module), arch, Path(GRAPH_FILE).read_bytes())
    Path(PLAN_FILE).write_bytes(plan)
    storage.write_json(LOG_FILE, log)


if __name__ == "__main__":
    main(*sys.argv[1:])
