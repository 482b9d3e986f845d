"""Each kind of TensorRT rule, on a tiny graph that breaks it and on a neighbour that does not."""

import pytest
from onnx import parser
from tensorrt_rules import RULES, violations

STATELESS = "num_scan_inputs = 1, body = step (float item) => (float result) { result = Relu(item) }"


def model(inputs, output, nodes, constants="", opset=19):
    header = f'<ir_version: 9, opset_import: ["" : {opset}]>'
    return parser.parse_model(f"{header} tiny ({inputs}) => ({output}) <{constants}> {{ {nodes} }}")


def pad(before=1, after=0, mode="constant"):
    pads, output = f"int64[2] pads = {{{before}, {after}}}", f"float[{4 + before + after}] y"
    return model("float[4] x", output, f'y = Pad <mode = "{mode}"> (x, pads)', pads)


def gru(dtype="float", state=False, attributes="hidden_size = 1"):
    inputs = f"{dtype}[5,1,2] x, {dtype}[1,3,2] w, {dtype}[1,3,1] r, {dtype}[1,1,1] h"
    operands = 'x, w, r, "", "", h' if state else "x, w, r"
    return model(inputs, f"{dtype}[5,1,1,1] y", f"y = GRU <{attributes}> ({operands})")


def int8_conv(attributes="kernel_shape = [1, 1]", axis="<axis = 0>", scale=1, zero=0, channels=2):
    weights = ", ".join(["1"] * 2 * channels)
    return model(
        "float[1,2,3,3] x",
        "float[1,2,3,3] y",
        f"""q = QuantizeLinear(x, step, zero)
            dq = DequantizeLinear(q, step, zero)
            weight = DequantizeLinear {axis} (w, scales, zeros)
            y = Conv <{attributes}> (dq, weight)""",
        f"""float step = {{1}}, int8 zero = {{0}}, int8[2,{channels},1,1] w = {{{weights}}},
            float[2] scales = {{1, {scale}}}, int8[2] zeros = {{0, {zero}}}""",
    )


def scan(step="Add(h, item)"):
    body = f"step (float[2] h, float[2] item) => (float[2] next) {{ next = {step} }}"
    return model(
        "float[2] start, float[5,2] x",
        "float[2] y",
        f"y = Scan <num_scan_inputs = 1, body = {body}> (start, x)",
    )


def cast(source, target, to):
    return model(f"{source}[2] x", f"{target}[2] y", f"y = Cast <to = {to}> (x)")


def relu(shape="2", opset=19):
    return model(f"float[{shape}] x", f"float[{shape}] y", "y = Relu(x)", opset=opset)


def einsum(equation, other="2,2"):
    return model(
        f"float[2,2] a, float[{other}] b", "float[2,2] y", f'y = Einsum <equation = "{equation}"> (a, b)'
    )


def layer_norm(operands="x, gain, gain", outputs="y"):
    return model("float[1,2] x, float[2] gain", "float[1,2] y", f"{outputs} = LayerNormalization({operands})")


def argmax(axis):
    return model("float[1,1,1,1,1] x", "int64[1,1,1,1,1] y", f"y = ArgMax <axis = {axis}> (x)")


ALLOWED = {
    "pad": pad(),
    "gru": gru(),
    "gru with a state": gru(state=True),
    "int8 conv": int8_conv(),
    "layer norm": layer_norm(),
    "scan": scan(),
    "uint8 input cast at once": cast("uint8", "float16", 10),
    "largest tensor": relu(2**31 - 1),
    "highest rank": relu("1,1,1,1,1,1,1,1"),
    "einsum": einsum("ij,jk->ik"),
    "argmax": argmax(1),
    "argmax counted from the end": argmax(-4),
}

BROKEN = [
    ("Pad y: pads must not be negative", pad(1, -1)),
    ("GRU y: input 0 must be float32, not float16", gru("float16")),
    ("GRU y: input 5 must be float32, not float16", gru("float16", state=True)),
    ("need kernel_shape", int8_conv("strides = [1, 1]")),
    ("CumSum y: there is no rule", model("float[2] x", "float[2] y", "y = CumSum(x, at)", "int64 at = {0}")),
    ("only its first output", layer_norm(outputs="y, mean")),
    ("it needs a bias", layer_norm("x, gain")),
    ("no rule for attribute layout", gru(attributes="hidden_size = 1, layout = 0")),
    ("it needs hidden_size", gru(attributes="linear_before_reset = 1")),
    ("mode must be in ['constant'], not 'edge'", pad(mode="edge")),
    ("input 1 must be a constant", model("float[4] x, int64[2] pads", "float[5] y", "y = Pad(x, pads)")),
    ("not absent", model("float[2,2] x", "float[2,2] y", 'y = Gemm(x, x, "")')),
    ("scales must be positive", int8_conv(scale=0)),
    ("the zero point must be given, and 0", int8_conv(zero=3)),
    ("needs an axis", int8_conv(axis="")),
    ("multiple of 4 channels", int8_conv("kernel_shape = [1, 1], group = 2", channels=1)),
    ("not int8", model("int8[2] x", "int8[4] y", "y = Concat <axis = 0> (x, x)")),
    ("not uint8", model("uint8[2,3] x", "uint8[3,2] y", "y = Transpose(x)")),
    ("uint8 casts only to a float", cast("uint8", "int32", 6)),
    ("to must be in", cast("float", "uint8", 2)),
    (
        "rank must be in",
        model(
            "float[1,1,1,1,1,1] x", "float[1,1,1,1,1,1] y", "y = AveragePool <kernel_shape = [1,1,1,1]> (x)"
        ),
    ),
    ("one of the last four", argmax(0)),
    ("two terms", model("float[2] x", "float[2] y", 'y = Einsum <equation = "i,i,i->i"> (x, x, x)')),
    ("no ellipsis", einsum("...j,jk->...k")),
    ("diagonal", einsum("ii,ik->ik")),
    ("broadcast", einsum("ij,jk->ik", "1,2")),
    ("Pow next: there is no rule", scan("Pow(h, item)")),
    ("it needs a state", model("float[5] x", "float[5] y", f"y = Scan <{STATELESS}> (x)")),
    ("tensor x has no fixed shape", relu("N")),
    ("more than 8 dimensions", relu("1,1,1,1,1,1,1,1,1")),
    ("2^31 elements", relu(2**31)),
    ("tensor x is empty", relu("2,0")),
    ("x is both an input and an output", model("float[2] x", "float[2] x", "")),
    ("for opset 19 alone", relu(opset=21)),
    ("not valid ONNX", model("float[2] a, float16[2] b", "float[2] y", "y = Add(a, b)")),
]


@pytest.mark.parametrize("name", ALLOWED)
def test_a_plain_graph_breaks_no_rule(name):
    assert violations(ALLOWED[name]) == []


@pytest.mark.parametrize(("fault", "graph"), BROKEN, ids=[fault for fault, _ in BROKEN])
def test_a_broken_rule_is_named(fault, graph):
    assert fault in "\n".join(violations(graph))


def test_a_violation_gives_its_source():
    assert violations(pad(-1)) == [f"Pad y: pads must not be negative ({RULES['Pad'].source})"]
