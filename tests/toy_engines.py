"""For the tests of measuring: ONNX engines with a fixed answer and a chosen cost, and made-up results."""

import os
import shutil

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info

from tdt_deploy import manifest
from tdt_deploy.measure.environment import Environment
from tdt_deploy.measure.results import EngineResult, Results
from tdt_deploy.measure.timing import Latency
from tdt_deploy.metrics import accuracy
from tdt_deploy.spec import Variant

MACHINE = Environment("Some CPU 9000", 4, ("avx", "avx2"), None, "Linux x86_64", {"onnxruntime": "1.0"})


def toy_engine(path, xy=(40, 20), window=10, batch=1, work=0, lookahead=None, calibrated_on=()):
    """Each unit of `work` is a matrix product of 34 MFLOP."""
    frames = window if lookahead is None else 1
    answers = {
        "logits_x": 9 * np.eye(80)[xy[0]],
        "logits_y": 9 * np.eye(60)[xy[1]],
        "xy": np.array(xy),
        "confidence": np.array(1),
    }
    values = {f"fixed_{name}": np.broadcast_to(a, (batch, frames, *a.shape)) for name, a in answers.items()}
    values |= {"zeros": np.zeros((256, 256))}
    nodes = [
        make_node("Cast", ["frames"], ["codes"], to=TensorProto.FLOAT),
        make_node("ReduceMax", ["codes"], ["peak"], keepdims=0),
        make_node("Min", ["peak", "zeros"], ["product_0"]),
        *(make_node("MatMul", [f"product_{n}"] * 2, [f"product_{n + 1}"]) for n in range(work)),
        make_node("ReduceMax", [f"product_{work}"], ["zero"], keepdims=0),
        *(make_node("Add", [f"fixed_{name}", "zero"], [name]) for name in answers),
    ]
    inputs = [make_tensor_value_info("frames", TensorProto.UINT8, (batch, frames, 2, 60, 80))]
    outputs = [
        make_tensor_value_info(name, TensorProto.FLOAT, values[f"fixed_{name}"].shape) for name in answers
    ]
    if lookahead is not None:
        inputs.append(make_tensor_value_info("state_a", TensorProto.FLOAT, (1,)))
        outputs.append(make_tensor_value_info("next_state_a", TensorProto.FLOAT, (1,)))
        nodes.append(make_node("Add", ["state_a", "zero"], ["next_state_a"]))
    weights = [numpy_helper.from_array(value.astype(np.float32), name) for name, value in values.items()]
    model = make_model(
        make_graph(nodes, "toy", inputs, outputs, weights), opset_imports=[make_opsetid("", 19)], ir_version=9
    )
    sources = tuple(
        manifest.RecordingId(recording.name, recording.fingerprint()) for recording in calibrated_on
    )
    described = manifest.Manifest(
        checkpoint_sha256="0" * 64,
        variant=Variant(),
        window=window,
        batch=batch,
        precision="fp32",
        runtime="onnxruntime",
        form=manifest.Form("2d", "loop", "operator"),
        live=None if lookahead is None else manifest.Live("sliding", lookahead, window + 6),
        calibration=manifest.Calibration("resting", sources, 1) if sources else None,
    )
    manifest.embed(model, described)
    onnx.save(model, path)
    return path


def made_up_result(engine="a.onnx", ms=10.0, error_px=None, spread=0.002, **fields):
    """As if from three processes, whose medians lie `spread` apart around `ms`."""
    samples = [ms * (1 + spread * process) * wobble for process in (-1, 0, 1) for wobble in (0.99, 1, 1.01)]
    defaults = {
        "runtime": "onnxruntime",
        "device": "cpu",
        "precision": "int8",
        "window": 100,
        "batch": 1,
        "threads": 2,
        "frame_ms": ms / 100,
        "process_calls": [3, 3, 3],
        "accuracy": None if error_px is None else accuracy(np.array([[error_px, 0]]), np.zeros((1, 2))),
    }
    return EngineResult(engine=engine, latency_ms=Latency.of(samples), **defaults | fields)


def made_up_results(*results, environment=MACHINE, **fields):
    return Results(environment=environment, results=list(results), **fields)


def tool(name):
    """A program that `.ci/run` installs, and that a developer may lack."""
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("TDT_REQUIRE_SHARED") else pytest.skip)(f"needs {name} on the PATH")
    return path
