"""A model folder for Triton Inference Server."""

import json
from pathlib import Path

import onnx

from tdt_deploy.errors import BadInput, Unavailable
from tdt_deploy.extras import install_command
from tdt_deploy.files import atomic_path, write_atomic
from tdt_deploy.manifest import Manifest, write_artifact
from tdt_deploy.runners.signature import NEXT_PREFIX, STATE_PREFIX, TensorSpec, graph_tensors
from tdt_deploy.runtimes import RUNTIMES

DEFAULT_NAME = "tdtracker"
CONFIG_FILE = "config.pbtxt"
_TYPES = {"uint8": "TYPE_UINT8", "float16": "TYPE_FP16", "float32": "TYPE_FP32"}
# By default the server gives a model without batching one stream, and ends it after 1 s of silence.
_STREAM_LIMITS = [
    "  oldest { max_candidate_sequences: 64 }  # streams at once",
    "  max_sequence_idle_microseconds: 120000000  # a stream that is silent for longer is ended",
]


def check_servable(manifest: Manifest, builder_module: str | None) -> None:
    if builder_module == "tensorrt_rtx":
        raise Unavailable(
            "Triton Inference Server cannot load the plans of TensorRT-RTX, the only builder here. "
            f"Serve an .onnx file, or install the server's version of TensorRT: {install_command('tensorrt')}"
        )
    if builder_module is None and not RUNTIMES[manifest.runtime].served:
        raise BadInput("--triton-repository serves an .engine, or an .onnx file with --runtime onnxruntime.")


def write_model(folder: Path, config: str, content: bytes, manifest: Manifest) -> Path:
    """Write `folder/config.pbtxt` and version 1."""
    model = Path("1", "model.plan" if manifest.plan else "model.onnx")
    if folder.exists():
        write_artifact(folder / model, content, manifest)
        write_atomic(folder / CONFIG_FILE, config)
    else:
        with atomic_path(folder) as scratch:
            write_atomic(scratch / CONFIG_FILE, config)
            write_artifact(scratch / model, content, manifest)
    return folder


def check_replaceable(folder: Path, config: str) -> None:
    """An existing model must have this config. It may lack the stream limits, which it then gains."""
    path, lines = folder / CONFIG_FILE, config.splitlines()
    found = path.read_text(encoding="utf-8", errors="replace").splitlines() if path.is_file() else None
    if folder.exists() and found not in (lines, [line for line in lines if line not in _STREAM_LIMITS]):
        raise BadInput(
            f"{folder} exists and has another {CONFIG_FILE}. Move it away, or choose another name."
        )


def model_config(graph: onnx.ModelProto, manifest: Manifest, as_plan: bool) -> str:
    """It has no `name`, so that the server takes the folder's."""
    inputs, outputs = graph_tensors(graph)
    lines = [
        f'platform: "{"tensorrt_plan" if as_plan else "onnxruntime_onnx"}"',
        "max_batch_size: 0  # the batch is fixed at export, and is the first of the dims",
        *(f'input {{ name: "{t.name}" {_typed(t)} }}' for t in inputs if not t.name.startswith(STATE_PREFIX)),
        *(
            f'output {{ name: "{t.name}" {_typed(t)} }}'
            for t in outputs
            if not t.name.startswith(NEXT_PREFIX)
        ),
    ]
    if manifest.precision == "int8" and not as_plan:
        lines.append("instance_group { kind: KIND_CPU }  # this int8 graph is shaped for the CPU provider")
    if states := [tensor for tensor in inputs if tensor.name.startswith(STATE_PREFIX)]:
        lines.append("sequence_batching {  # each stream is a sequence, and the server keeps its state")
        lines += _STREAM_LIMITS
        for state in states:
            lines.append(f'  state {{ input_name: "{state.name}" output_name: "{NEXT_PREFIX}{state.name}"')
            lines.append(
                f'    {_typed(state)} initial_state {{ name: "zeros" {_typed(state)} zero_data: true }} }}'
            )
        lines.append("}")
    return "\n".join(lines) + "\n"


def _typed(tensor: TensorSpec) -> str:
    return f"data_type: {_TYPES[tensor.dtype.name]} dims: {json.dumps(tensor.shape)}"
