"""The post-processing, as an ONNX graph that Python and C++ both run. It takes any number of frames T."""

from importlib import resources
from typing import Any

import numpy as np
import onnx
import safetensors.numpy

from tdt_deploy import spec
from tdt_deploy.convert.graph import Graph, Value
from tdt_deploy.decoding import smoothing_matrix
from tdt_deploy.runners.signature import FRAMES, LOGITS, NEXT_PREFIX, STATE_PREFIX

BLOCK = 4  # cells along each side
BLOCKS = (2, spec.GRID_HEIGHT // BLOCK, spec.GRID_WIDTH // BLOCK)
PEAK_BINS = 3
MEMORY_FRAMES = 3000
_T: Any = "T"


def postprocess_graph(representation: spec.Representation = "binary_map") -> onnx.ModelProto:
    g = Graph()
    counts = _block_counts(g, representation)
    measured = _decode(g)
    shut, eye = g.split(_detect(g, counts), 2, [1, 1])
    blink = g.op("Greater", shut, np.float32(0.5))
    support = g.op("ReduceSum", g.op("Relu", g.op("Sub", counts, np.float32(4))), [1, 2, 3], keepdims=0)
    gain = g.op(
        "Relu", g.op("Mul", g.op("Sub", g.reshape(support, -1, 1, 1), np.float32(2)), np.float32(1 / 60))
    )
    x = g.concat(2, measured, eye, g.op("Where", blink, np.float32(0), gain), gain)
    w, b = np.zeros((3, 4, 5), np.float32), np.zeros((2, 3, 4), np.float32)
    w[0, :3, 3], w[0, 3, 4], b[0, 0] = -1, -1, 1
    w[2, 0, 0] = w[2, 1, 1] = w[2, 3, 2] = b[0, 2, 2] = 1
    h = _gru(
        g,
        "filter",
        x,
        w.reshape(12, 5),
        np.zeros((12, 4), np.float32),
        b.ravel(),
        activations=["Relu", "Relu"],
    )
    total, weight, belief = g.split(g.reshape(h, 1, -1, 4), 2, [2, 1, 1])
    xy = g.op(
        "Where",
        g.op("Greater", weight, np.float32(0)),
        g.op("Div", total, weight),
        g.reshape(measured, 1, -1, 2),
    )
    g.output("xy", xy, np.float32, (1, _T, 2))
    g.output("blink", g.reshape(blink, 1, -1), bool, (1, _T))
    g.output("valid", g.reshape(g.op("Greater", belief, np.float32(0.3)), 1, -1), bool, (1, _T))
    return g.model()


def _block_counts(g: Graph, representation: spec.Representation) -> Value:
    """(T, 2, 15, 20): how many cells of each block have an event, for each polarity."""
    frames = g.input(FRAMES, spec.frame_dtype(representation), (1, _T, *spec.frame_shape(representation)))
    if representation == "voxel_grid":  # its channels are times, and its sign is the polarity
        off, on = g.op("Neg", g.op("ReduceMin", frames, [2])), g.op("ReduceMax", frames, [2])
        active = g.cast(g.op("Greater", g.concat(2, off, on), np.float32(0)), bool, np.uint8)
    else:
        active = g.op("Clip", frames, np.uint8(0), np.uint8(1))
    blocks = np.tile(np.eye(BLOCKS[2], dtype=np.int8).repeat(BLOCK, 0), (BLOCK, 1))
    counts = g.op("MatMulInteger", g.reshape(active, -1, len(blocks)), blocks)
    return g.reshape(g.cast(counts, np.int32, np.float32), -1, *BLOCKS)


def _decode(g: Graph) -> Value:
    """(T, 1, 2): the mean of each head's softmax near its peak. The network's own answers become outputs."""
    peaks, means, heights = [], [], []
    for name, count in zip(LOGITS, (spec.GRID_WIDTH, spec.GRID_HEIGHT), strict=True):
        logits, bins = g.input(name, np.float32, (1, _T, count)), np.arange(count, dtype=np.float32)
        peaks.append(g.op("ArgMax", logits, axis=2))
        far = np.where(abs(bins[:, None] - bins) > PEAK_BINS, np.float32(-1e4), np.float32(0))
        near = g.op("Add", logits, g.op("GatherND", far, peaks[-1]))
        means.append(g.op("MatMul", g.op("Softmax", near), bins[:, None]))
        smooth = g.op("Softmax", g.op("MatMul", logits, smoothing_matrix(count)))
        heights.append(g.op("ReduceMax", smooth, [2], keepdims=0))
    g.output("network_xy", g.cast(g.concat(2, *peaks), np.int64, np.float32), np.float32, (1, _T, 2))
    g.output("confidence", g.op("Add", *heights), np.float32, (1, _T))
    return g.reshape(g.concat(2, *means), -1, 1, 2)


def _detect(g: Graph, counts: Value) -> Value:
    """(T, 1, 2): how likely it is that the lid is shut, and that the events are an eye's."""
    weights = safetensors.numpy.load((resources.files(__package__) / "detector.safetensors").read_bytes())
    x = counts
    for name, scale in (("conv1", 1 / BLOCK), ("conv2", 1)):
        kernel, bias = weights[f"{name}.weight"] * np.float32(scale), weights[f"{name}.bias"]
        x = g.op("Relu", g.op("Conv", x, kernel, bias, strides=(2, 2), pads=[kernel.shape[-1] // 2] * 4))
    x = g.reshape(g.op("GlobalMaxPool", x), -1, 1, len(bias))

    def gates(name: str) -> np.ndarray:
        r, z, n = np.split(weights[f"gru.{name}_l0"], 3)
        return np.concatenate([z, r, n])

    biases = np.concatenate([gates("bias_ih"), gates("bias_hh")])
    h = _gru(g, "detector", x, gates("weight_ih"), gates("weight_hh"), biases, linear_before_reset=1)
    head = g.op("Gemm", g.reshape(h, -1, len(bias)), weights["head.weight"], weights["head.bias"], transB=1)
    return g.reshape(g.op("Sigmoid", head), -1, 1, 2)


def _gru(
    g: Graph, name: str, x: Value, w: np.ndarray, r: np.ndarray, b: np.ndarray, **attributes: Any
) -> Value:
    """(T, 1, inputs) to (T, 1, 1, H), with its state as an input and an output of the graph."""
    shape = (1, 1, r.shape[1])
    state = g.input(STATE_PREFIX + name, np.float32, shape)
    every, last = g.ops(2, "GRU", x, w[None], r[None], b[None], "", state, hidden_size=shape[2], **attributes)
    g.output(NEXT_PREFIX + STATE_PREFIX + name, last, np.float32, shape)
    return every
