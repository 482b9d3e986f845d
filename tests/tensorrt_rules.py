"""What a graph may ask of TensorRT, as a strongly typed network, from 10.3 (JetPack 6) on.

The builders that run without a GPU accept more than 10.3 does, so these rules come from its source:

- importers (onnxOpImporters.cpp), utils (importerUtils.cpp), checkers (onnxOpCheckers.cpp) and
  ModelImporter.cpp of github.com/onnx/onnx-tensorrt. Element types are from its docs/operators.md.
- NvInfer.h and NvInferRuntimeBase.h of github.com/NVIDIA/TensorRT, for limits that the parser does not check.

Every source is 10.3's (parser commit 62bdde2). The parser of 10.10 (3b9c961) asks no more of these graphs.
The table allows only what was read, which is less than TensorRT takes. To extend it, read the importer first.

CumSum has no rule on purpose: up to 10.7 its importer makes a loop, and reads an int64 axis as int32.
"""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 19
MAX_RANK = 8  # NvInferRuntimeBase.h, Dims::MAX_DIMS
MAX_ELEMENTS = 2**31 - 1  # NvInfer.h, ITensor

ABSENT = "absent"  # the type of an optional input that is named "", which most importers cannot take
FP32, INT8, INT64 = {"float32"}, {"int8"}, {"int64"}
FLOAT = {"float32", "float16"}
INDEX = {"int32", "int64"}
NUMBER = FLOAT | INDEX  # int8 exists only on its way into DequantizeLinear, and uint8 only into Cast
ANY = None


@dataclass(frozen=True)
class Tensor:
    type: str
    shape: tuple[int, ...] = ()  # -1 where it is not fixed
    constant: onnx.TensorProto | None = None

    @property
    def value(self) -> np.ndarray:
        return numpy_helper.to_array(self.constant)


@dataclass(frozen=True)
class Node:
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    attributes: Mapping[str, Any]


@dataclass(frozen=True)
class Rule:
    source: str
    types: Sequence[Collection[str]]  # for each input
    attributes: Mapping[str, Collection[Any] | None] = field(default_factory=dict)  # and their values
    constants: Collection[int] = ()  # the inputs that must be initializers, if they are given
    conditions: Mapping[str, Callable[[Node], Any]] = field(default_factory=dict)
    variadic: bool = False  # every input has the types of the first


def _rank(*ranks: int) -> dict[str, Callable[[Node], bool]]:
    return {f"the input's rank must be in {ranks}": lambda n: len(n.inputs[0].shape) in ranks}


def _int8_groups_of_four(n: Node) -> bool:
    """Weights that are not an initializer come from DequantizeLinear."""
    groups, weight = n.attributes.get("group", 1), n.inputs[1]
    if groups == 1 or weight.constant is not None:
        return True
    return weight.shape[0] // groups % 4 == 0 and weight.shape[1] % 4 == 0


def _plain_equation(n: Node) -> bool:
    terms = re.fullmatch(r"([a-z]+),([a-z]+)->[a-z]*", n.attributes["equation"])
    if not terms or any(len(set(term)) < len(term) for term in terms.groups()):
        return False
    sizes = set(zip(terms[1] + terms[2], n.inputs[0].shape + n.inputs[1].shape, strict=True))
    return len(sizes) == len(dict(sizes))


def _quantization(data: Collection[str]) -> Rule:
    return Rule(
        "importers QuantDequantLinearHelper; NvInfer.h IQuantizeLayer, IDequantizeLayer",
        [data, FLOAT, INT8],
        {"axis": ANY},
        constants=[1, 2],
        conditions={
            "scales must be positive": lambda n: (n.inputs[1].value > 0).all(),
            "the zero point must be given, and 0": lambda n: n.inputs[2:] and not n.inputs[2].value.any(),
            # Without an axis, 10.3 takes 0, and 10.15 takes 1 as ONNX does.
            "only a constant may have a scale per channel, and needs an axis": lambda n: (
                n.inputs[1].value.size == 1 or (n.inputs[0].constant is not None and "axis" in n.attributes)
            ),
        },
    )


_WINDOW = {"kernel_shape": ANY, "strides": ANY, "pads": ANY}

RULES: dict[str, Rule] = {
    **dict.fromkeys(["Add", "Sub", "Mul", "Div"], Rule("utils elementwiseHelper", [NUMBER, NUMBER])),
    **dict.fromkeys(["Min", "Max"], Rule("utils elementwiseHelper", [NUMBER], variadic=True)),
    **dict.fromkeys(["Relu", "Sigmoid", "Tanh", "Softplus"], Rule("utils activationHelper", [FLOAT])),
    **dict.fromkeys(["Exp", "Log", "Sqrt", "Neg", "Reciprocal"], Rule("utils unaryHelper", [FLOAT])),
    **dict.fromkeys(
        ["ReduceMax", "ReduceMean", "ReduceSum"],
        Rule("utils reduceTensor", [FLOAT, INT64], {"keepdims": ANY}, constants=[1]),
    ),
    "ArgMax": Rule(
        "utils argMinMaxHelper; NvInfer.h addTopK",
        [FLOAT],
        {"axis": ANY, "keepdims": ANY},
        conditions={
            "the axis must be one of the last four": lambda n: (
                len(n.inputs[0].shape[n.attributes.get("axis", 0) :]) <= 4
            )
        },
    ),
    "AveragePool": Rule(
        "utils poolingHelper; checkers poolingCheckHelper",
        [FLOAT],
        {**_WINDOW, "count_include_pad": ANY},
        conditions=_rank(3, 4, 5),
    ),
    "Cast": Rule(
        "ModelImporter.cpp parseNode; NvInferRuntimeBase.h kUINT8",
        [NUMBER | {"uint8"}],
        {"to": [helper.np_dtype_to_tensor_dtype(np.dtype(name)) for name in sorted(NUMBER)]},
        conditions={
            "uint8 casts only to a float": lambda n: n.inputs[0].type != "uint8" or n.outputs[0].type in FLOAT
        },
    ),
    "Clip": Rule("importers Clip", [FLOAT, FLOAT | {ABSENT}, FLOAT], constants=[1, 2]),
    "Concat": Rule("importers Concat", [NUMBER], {"axis": ANY}, variadic=True),
    "Conv": Rule(
        "importers Conv; utils convMultiInput; NvInfer.h setNbGroups",
        [FLOAT, FLOAT, FLOAT],
        {**_WINDOW, "dilations": ANY, "group": ANY},
        constants=[2],
        conditions={
            **_rank(3, 4, 5),
            # Without it, 10.3 compares the weights' shape with uninitialised memory.
            "weights that are computed, as int8 ones are, need kernel_shape": lambda n: (
                n.inputs[1].constant is not None or "kernel_shape" in n.attributes
            ),
            "int8 groups must have a multiple of 4 channels": _int8_groups_of_four,
        },
    ),
    "DequantizeLinear": _quantization(INT8),
    "Einsum": Rule(
        "checkers Einsum; NvInfer.h IEinsumLayer, whose output is always fp32",
        [FP32],
        {"equation": ANY},
        conditions={"it must join two terms, with no ellipsis, diagonal or broadcast": _plain_equation},
        variadic=True,
    ),
    "Expand": Rule("importers Expand", [NUMBER, INT64], constants=[1]),
    "Flatten": Rule("importers Flatten", [NUMBER], {"axis": ANY}),
    "Gather": Rule("importers Gather", [NUMBER, INDEX], {"axis": ANY}),
    # Any other alpha or beta becomes an fp32 constant, whatever it multiplies.
    "Gemm": Rule("importers Gemm", [FLOAT] * 3, {"transA": ANY, "transB": ANY, "alpha": [1], "beta": [1]}),
    # In fp16, the default initial state is still fp32, even in 10.15, and 10.3 misreads the 1 of 1 - z.
    # The importer ignores `layout`, and masks sequence_lens with fp32 zeros.
    "GRU": Rule(
        "importers GRU; checkers GRU",
        [FP32, FP32, FP32, FP32 | {ABSENT}, {ABSENT}, FP32],
        {"direction": ANY, "hidden_size": ANY, "linear_before_reset": ANY},
        conditions={"it needs hidden_size": lambda n: "hidden_size" in n.attributes},
    ),
    "Identity": Rule("importers Identity", [NUMBER]),
    "LayerNormalization": Rule(
        "importers LayerNormalization; NvInfer.h addNormalization",
        [FLOAT] * 3,
        {"axis": ANY, "epsilon": ANY},  # strong typing ignores stash_type
        conditions={
            "only its first output exists": lambda n: len(n.outputs) == 1,
            "it needs a bias of the scale's shape": lambda n: (
                n.inputs[2:] and n.inputs[1].shape == n.inputs[2].shape
            ),
        },
    ),
    "MatMul": Rule("importers MatMul", [FLOAT, FLOAT]),
    # Negative pads are accepted from 10.4 on.
    "Pad": Rule(
        "importers Pad; utils convertOnnxPadding",
        [NUMBER, INT64, FLOAT | {ABSENT}, INDEX],
        {"mode": ["constant"]},
        constants=[1, 2, 3],
        conditions={"pads must not be negative": lambda n: (n.inputs[1].value >= 0).all()},
    ),
    "QuantizeLinear": _quantization(FLOAT),
    "Reshape": Rule("importers Reshape", [NUMBER, INT64], constants=[1]),
    # The importer counts a negative axis back from MAX_RANK, so the axes keep their default.
    "Scan": Rule(
        "importers Scan",
        [FLOAT],
        dict.fromkeys(["body", "num_scan_inputs", "scan_input_directions", "scan_output_directions"], ANY),
        conditions={"it needs a state": lambda n: len(n.inputs) > n.attributes["num_scan_inputs"]},
        variadic=True,
    ),
    "Slice": Rule("importers Slice; checkers Slice", [NUMBER, *[INDEX] * 4], constants=[1, 2, 3, 4]),
    "Softmax": Rule("utils addSoftmax", [FLOAT], {"axis": ANY}),
    "Split": Rule("importers Split", [NUMBER, INT64], {"axis": ANY, "num_outputs": ANY}, constants=[1]),
    "Squeeze": Rule("importers Squeeze", [NUMBER, INT64], constants=[1]),
    "Tile": Rule("importers Tile", [NUMBER, INT64], constants=[1]),
    "Transpose": Rule("importers Transpose", [NUMBER], {"perm": ANY}),
    "Unsqueeze": Rule("importers Unsqueeze", [NUMBER, INT64], constants=[1]),
}


def violations(model: onnx.ModelProto) -> list[str]:
    """One line for each way in which `model` breaks a rule."""
    opsets = {opset.domain: opset.version for opset in model.opset_import}
    if opsets != {"": OPSET}:
        return [f"the rules are for opset {OPSET} alone, not {opsets}"]
    try:  # ONNX's own rules cover broadcasting, and that operands have one type, as strong typing needs
        onnx.checker.check_model(model)
        graph = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return [f"not valid ONNX: {error}"]
    # ModelImporter.cpp importModel gives the input another name, which the runner would not find.
    both = {value.name for value in graph.input} & {value.name for value in graph.output}
    return [f"{name} is both an input and an output" for name in sorted(both)] + list(_graph(graph, {}))


def _graph(graph: onnx.GraphProto, outer: Mapping[str, Tensor]) -> Iterator[str]:
    own = {value.name: _declared(value) for value in [*graph.input, *graph.value_info, *graph.output]}
    own |= {c.name: Tensor(_type_name(c.data_type), tuple(c.dims), c) for c in graph.initializer}
    for name, tensor in own.items():
        if -1 in tensor.shape:  # the engine is built with no optimisation profile
            yield f"tensor {name} has no fixed shape"
        elif len(tensor.shape) > MAX_RANK:
            yield f"tensor {name} has more than {MAX_RANK} dimensions"
        elif math.prod(tensor.shape) > MAX_ELEMENTS:
            yield f"tensor {name} has 2^31 elements or more"
        elif 0 in tensor.shape:  # not every importer allows for one: Expand's strides go negative
            yield f"tensor {name} is empty"
    tensors = {"": Tensor(ABSENT), **outer, **own}
    for proto in graph.node:
        label, rule = f"{proto.op_type} {proto.name or proto.output[0]}", RULES.get(proto.op_type)
        if rule is None:
            yield f"{label}: there is no rule for this operator"
        else:
            node = Node(
                [tensors[name] for name in proto.input],
                [tensors[name] for name in proto.output],
                {attribute.name: _attribute(attribute) for attribute in proto.attribute},
            )
            yield from (f"{label}: {fault} ({rule.source})" for fault in _faults(node, rule))
        for attribute in proto.attribute:
            if attribute.HasField("g"):
                yield from _graph(attribute.g, tensors)


def _faults(node: Node, rule: Rule) -> list[str]:
    faults = []
    for name, value in node.attributes.items():
        if name not in rule.attributes:
            faults.append(f"there is no rule for attribute {name}")
        elif rule.attributes[name] is not ANY and value not in rule.attributes[name]:
            faults.append(f"{name} must be in {rule.attributes[name]}, not {value!r}")
    for index, tensor in enumerate(node.inputs):
        types = rule.types[0 if rule.variadic else index]
        if tensor.type not in types:
            faults.append(f"input {index} must be {' or '.join(sorted(types))}, not {tensor.type}")
        elif index in rule.constants and tensor.type != ABSENT and tensor.constant is None:
            faults.append(f"input {index} must be a constant")
    # A condition may count on the types and constants that its rule asks for.
    return faults or [text for text, holds in rule.conditions.items() if not holds(node)]


def _declared(value: onnx.ValueInfoProto) -> Tensor:
    tensor = value.type.tensor_type
    shape = tuple(dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim)
    return Tensor(_type_name(tensor.elem_type), shape if tensor.HasField("shape") else (-1,))


def _type_name(onnx_type: int) -> str:
    return helper.tensor_dtype_to_np_dtype(onnx_type).name


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    return value.decode() if isinstance(value, bytes) else value
