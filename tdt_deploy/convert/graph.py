"""A few lines of sugar for writing an ONNX graph node by node."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from tdt_deploy.version import __version__

OPSET = 19  # the first with FP16 scales, and the newest that TensorRT 10.3's parser knows well
IR_VERSION = 9

Value = str
"""A tensor in the graph, by name."""
Operand = Value | np.ndarray | np.generic | Sequence[int] | int
"""An array becomes a constant of its own type, and Python integers an int64 constant."""


def onnx_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Graph:
    def __init__(self, numbers: Iterator[int] | None = None, prefix: str = "") -> None:
        self._numbers, self._prefix = numbers or itertools.count(), prefix
        self._proto = onnx.GraphProto(name="tdtracker")
        self._names: set[str] = set()
        self._constants: dict[tuple[str, tuple[int, ...], bytes], Value] = {}

    def body(self) -> "Graph":
        """An empty graph to nest in this one."""
        return Graph(self._numbers, self._prefix)

    def begin(self, layer: str) -> None:
        """The nodes that follow are named for this layer, which is how a profile finds it."""
        self._prefix = f"{layer}/"

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int]) -> Value:
        self._proto.input.append(helper.make_tensor_value_info(name, onnx_type(dtype), shape))
        return name

    def output(self, name: str, value: Value, dtype: DTypeLike, shape: Sequence[int]) -> None:
        self._proto.node.append(helper.make_node("Identity", [value], [name], f"output_{name}"))
        self._proto.output.append(helper.make_tensor_value_info(name, onnx_type(dtype), shape))

    def op(self, kind: str, *operands: Operand, name: str | None = None, **attributes: Any) -> Value:
        return self.ops(1, kind, *operands, name=name, **attributes)[0]

    def ops(
        self, count: int, kind: str, *operands: Operand, name: str | None = None, **attributes: Any
    ) -> list[Value]:
        """An operator with `count` outputs."""
        name = name or f"{self._prefix}{kind}_{next(self._numbers)}"
        if name in self._names:  # a layer that runs again, on another piece of the input
            name = f"{name}/{next(self._numbers)}"
        self._names.add(name)
        outputs = [f"{name}_out{index}" for index in range(count)]
        attributes = {key: v._proto if isinstance(v, Graph) else v for key, v in attributes.items()}
        self._proto.node.append(
            helper.make_node(kind, [self._value(x) for x in operands], outputs, name, **attributes)
        )
        return outputs

    def cast(self, x: Value, source: DTypeLike, target: DTypeLike) -> Value:
        return x if np.dtype(source) == np.dtype(target) else self.op("Cast", x, to=onnx_type(target))

    def reshape(self, x: Value, *shape: int) -> Value:
        return self.op("Reshape", x, shape)

    def transpose(self, x: Value, *order: int) -> Value:
        return self.op("Transpose", x, perm=order)

    def slice(self, x: Value, axis: int, start: int, stop: int) -> Value:
        return self.op("Slice", x, [start], [stop], [axis])

    def split(self, x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
        return [x] if len(sizes) == 1 else self.ops(len(sizes), "Split", x, sizes, axis=axis)

    def concat(self, axis: int, *parts: Operand) -> Value:
        return self._value(parts[0]) if len(parts) == 1 else self.op("Concat", *parts, axis=axis)

    def model(self) -> onnx.ModelProto:
        return helper.make_model(
            self._proto,
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="tdt-deploy",
            producer_version=__version__,
        )

    def _value(self, operand: Operand) -> Value:
        if isinstance(operand, str):
            return operand
        array = np.asarray(operand, None if isinstance(operand, np.ndarray | np.generic) else np.int64)
        key = (array.dtype.str, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = f"constant_{next(self._numbers)}"
            self._proto.initializer.append(numpy_helper.from_array(array, self._constants[key]))
        return self._constants[key]
