"""An engine's inputs and outputs, checked against TDTracker's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tdt_deploy import spec
from tdt_deploy.errors import BadInput
from tdt_deploy.spec import Representation, Variant

if TYPE_CHECKING:
    import onnx

FRAMES = "frames"
LOGITS = ("logits_x", "logits_y")
POSITIONS = ("xy", "confidence")
# Of each output, after its batch and window.
OUTPUT_SIZES = dict(zip(LOGITS + POSITIONS, [(spec.GRID_WIDTH,), (spec.GRID_HEIGHT,), (2,), ()], strict=True))
# A live step's input `state_a` starts as zeros, and is then its output `next_state_a`.
STATE_PREFIX = "state_"
NEXT_PREFIX = "next_"
DYNAMIC = -1


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype

    def __str__(self) -> str:
        sizes = ", ".join("?" if size == DYNAMIC else str(size) for size in self.shape)
        return f"{self.name} {self.dtype} ({sizes})"

    def zeros(self) -> np.ndarray:
        return np.zeros(self.shape, self.dtype)


@dataclass(frozen=True)
class Signature:
    frames: TensorSpec  # with no dynamic size left
    states: tuple[TensorSpec, ...]
    names: dict[str, str]  # our name for each output that the engine has → the engine's own

    @property
    def decodes(self) -> bool:
        return all(name in self.names for name in POSITIONS)

    @property
    def representation(self) -> Representation:
        """What an engine with no manifest reads: the authors' binary map, unless it has five channels."""
        return "voxel_grid" if self.frames.shape[2:] == spec.frame_shape("voxel_grid") else "binary_map"


def checkpoint_signature(variant: Variant, window: int | None, batch: int | None) -> Signature:
    window, batch = window or spec.DEFAULT_WINDOW, batch or 1
    spec.check_shape(window, batch, variant)
    shape = (batch, window, *spec.frame_shape(variant.representation))
    frames = TensorSpec(FRAMES, shape, np.dtype(spec.frame_dtype(variant.representation)))
    return Signature(frames, (), {name: name for name in LOGITS + POSITIONS})


def engine_signature(
    path: Path,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    window: int | None = None,
    batch: int | None = None,
) -> Signature:
    """Recognise TDTracker's tensors by their shapes. `window` and `batch` fill in dynamic sizes."""
    output_names = {tensor.name for tensor in outputs}
    states = tuple(
        t for t in inputs if t.name.startswith(STATE_PREFIX) and NEXT_PREFIX + t.name in output_names
    )
    others = [tensor for tensor in inputs if tensor not in states]
    results = [tensor for tensor in outputs if not tensor.name.startswith(NEXT_PREFIX + STATE_PREFIX)]
    heads = [
        [t.name for t in results if len(t.shape) == 3 and t.shape[-1] == bins and t.dtype.kind == "f"]
        for bins in (spec.GRID_WIDTH, spec.GRID_HEIGHT)
    ]
    if not (len(others) == 1 and _takes_frames(others[0]) and all(len(found) == 1 for found in heads)):
        raise BadInput(
            f"{path} is not a TDTracker: it takes {'; '.join(map(str, inputs)) or 'nothing'} and gives "
            f"{'; '.join(map(str, outputs))}. It needs one input (batch, window, 2, 60, 80) and two logit "
            "outputs, (batch, window, 80) and (batch, window, 60)."
        )
    frames = others[0]
    batch, window = (
        asked if size == DYNAMIC else size
        for size, asked in zip(frames.shape, (batch or 1, window or spec.DEFAULT_WINDOW), strict=False)
    )
    spec.check_shape(window, batch, Variant())
    names = {name: found[0] for name, found in zip(LOGITS, heads, strict=True)}
    if {tensor.name for tensor in results if tensor.dtype.kind == "f"} >= {*LOGITS, *POSITIONS}:
        names |= {name: name for name in POSITIONS}
    return Signature(replace(frames, shape=(batch, window, *frames.shape[2:])), states, names)


def _takes_frames(tensor: TensorSpec) -> bool:
    shapes = (spec.frame_shape("binary_map"), spec.frame_shape("voxel_grid"))
    return tensor.shape[2:] in shapes and (tensor.dtype.kind == "f" or tensor.dtype == np.uint8)


def graph_tensors(graph: "onnx.ModelProto") -> tuple[list[TensorSpec], list[TensorSpec]]:
    """An ONNX graph's inputs and outputs."""
    import onnx

    def describe(value: onnx.ValueInfoProto) -> TensorSpec:
        kind = value.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type) if kind.elem_type else np.dtype(object)
        return TensorSpec(value.name, tuple(dim.dim_value or DYNAMIC for dim in kind.shape.dim), dtype)

    weights = {tensor.name for tensor in graph.graph.initializer}
    inputs = [describe(value) for value in graph.graph.input if value.name not in weights]
    return inputs, [describe(value) for value in graph.graph.output]
