"""The post-processing, as an ONNX graph that Python and C++ both run. It takes any number of frames T.

    frames → active cells in each block → support → gain ─┬→ position ← position + gain·(measured − position)
                                        → detector ───────┴→ blink, valid
    logits → measured

What moves the position, and both flags, come from the events alone, so no threshold depends on a checkpoint.
Each recurrence is one of ONNX's recurrent operators with set weights, so that a window needs no loop.
"""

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
MEMORY_FRAMES = 3_000  # with no sign of an eye for so long, nothing is left of the belief in one

_REGION = (3, 2)  # in blocks: large enough that the few events of a drifting eye stand out
_NOISE_SIGMAS, _NOISE_CELLS = 5, 1  # how far above the mean region noise and hot pixels can lift one
_DRIFT_SUPPORT, _SACCADE_SUPPORT, _DRIFT_GAIN = (5, 6), (65, 85), 0.31
_SHUT, _OPEN = 0.5, 0.3  # a blink begins above one probability, and ends below the other
_EYE, _BELIEF_RATE, _VALID = 0.3, 0.3, 0.25

_T: Any = "T"


def postprocess_graph(representation: spec.Representation = "binary_map") -> onnx.ModelProto:
    g = Graph()
    counts = _block_counts(g, representation)
    measured, gain = _decode(g), _gain(g, counts)
    blink, valid = _flags(g, _detect(g, counts), gain)
    g.output("xy", _follow(g, measured, g.op("Where", blink, np.float32(0), gain)), np.float32, (1, _T, 2))
    g.output("blink", g.reshape(blink, 1, -1), bool, (1, _T))
    g.output("valid", g.reshape(valid, 1, -1), bool, (1, _T))
    model = g.model()
    model.producer_name += " postprocess"  # so that neither it nor an engine is written over the other
    return model


def _block_counts(g: Graph, representation: spec.Representation) -> Value:
    """(T, 2, 15, 20): how many cells of each block have an event, for each polarity."""
    frames = g.input(FRAMES, spec.frame_dtype(representation), (1, _T, *spec.frame_shape(representation)))
    if representation == "voxel_grid":  # its channels are times, and its sign is the polarity
        off, on = g.op("Neg", g.op("ReduceMin", frames, [2])), g.op("ReduceMax", frames, [2])
        active = g.cast(g.op("Greater", g.concat(2, off, on), np.float32(0)), bool, np.uint8)
    else:
        active = g.op("Clip", frames, np.uint8(0), np.uint8(1))
    blocks = _summing(BLOCK, spec.GRID_WIDTH, BLOCK, np.int8)
    counts = g.op("MatMulInteger", g.reshape(active, -1, len(blocks)), blocks)
    return g.reshape(g.cast(counts, np.int32, np.float32), -1, *BLOCKS)


def _summing(rows: int, width: int, columns: int, dtype: type[np.generic]) -> np.ndarray:
    """The matrix that takes `rows` rows of `width`, end to end, to their sums over each run of `columns`."""
    return np.tile(np.eye(width // columns, dtype=dtype).repeat(columns, 0), (rows, 1))


def _decode(g: Graph) -> Value:
    """(1, T, 2): the mean of each head's softmax near its peak. The network's own answers become outputs."""
    peaks, means, heights = [], [], []
    for name, count in zip(LOGITS, (spec.GRID_WIDTH, spec.GRID_HEIGHT), strict=True):
        logits, bins = g.input(name, np.float32, (1, _T, count)), np.arange(count, dtype=np.float32)
        peaks.append(g.op("ArgMax", logits, axis=2))
        far = np.where(abs(bins[:, None] - bins) > spec.PEAK_BINS, np.float32(-1e4), np.float32(0))
        near = g.op("Add", logits, g.op("GatherND", far, peaks[-1]))
        means.append(g.op("MatMul", g.op("Softmax", near), bins[:, None]))
        smooth = g.op("Softmax", g.op("MatMul", logits, smoothing_matrix(count)))
        heights.append(g.op("ReduceMax", smooth, [2], keepdims=0))
    g.output("network_xy", g.cast(g.concat(2, *peaks), np.int64, np.float32), np.float32, (1, _T, 2))
    g.output("confidence", g.op("Add", *heights), np.float32, (1, _T))
    return g.concat(2, *means)


def _gain(g: Graph, counts: Value) -> Value:
    """(T, 1, 1), from 0 to 1. Noise spreads evenly, and an eye's events crowd into a few regions.

    With n a region's active cells, and m the mean of n for its polarity:
        support = Σ max(n − m − SIGMAS·√m − CELLS, 0)

    The gain is 0 up to the support of a drifting eye, DRIFT_GAIN from there, and 1 from that of a saccade.
    """
    down, across = _REGION
    n = g.op("MatMul", g.reshape(counts, -1, down * BLOCKS[2]), _summing(down, BLOCKS[2], across, np.float32))
    n = g.reshape(n, -1, 2, BLOCKS[1] // down * BLOCKS[2] // across)
    m = g.op("ReduceMean", n, [2])
    noise = g.op("Sum", m, g.op("Mul", g.op("Sqrt", m), np.float32(_NOISE_SIGMAS)), np.float32(_NOISE_CELLS))
    support = g.op("ReduceSum", g.op("Relu", g.op("Sub", n, noise)), [1, 2])
    drift, saccade = (
        g.op("HardSigmoid", support, alpha=1 / (high - low), beta=-low / (high - low))
        for low, high in (_DRIFT_SUPPORT, _SACCADE_SUPPORT)
    )
    return g.op("Max", g.op("Mul", drift, np.float32(_DRIFT_GAIN)), saccade)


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
    h = _recurrent(
        g, "GRU", "detector", x, gates("weight_ih"), gates("weight_hh"), biases, linear_before_reset=1
    )
    head = g.op("Gemm", g.reshape(h, -1, len(bias)), weights["head.weight"], weights["head.bias"], transB=1)
    return g.reshape(g.op("Sigmoid", head), -1, 1, 2)


def _flags(g: Graph, detected: Value, gain: Value) -> list[Value]:
    """Blink and valid, each (T, 1, 1). A still eye sends nothing, so the belief in one fades only slowly.

    blink ← shut > (OPEN if blink else SHUT)
    belief ← clip(belief + RATE·gain·(eye − EYE) − 1 / MEMORY_FRAMES, 0, 1)
    """
    shut, eye = g.split(detected, 2, [1, 1])
    x = g.concat(2, shut, g.op("Mul", g.op("Sub", eye, np.float32(_EYE)), gain))
    steep = 1e4  # makes a step of the clip
    w, r = np.diag([steep, _BELIEF_RATE]), np.diag([steep * (_SHUT - _OPEN), 1])
    b = np.array([-steep * _SHUT, -1 / MEMORY_FRAMES, 0, 0])
    clip = {"activations": ["HardSigmoid"], "activation_alpha": [1.0], "activation_beta": [0.0]}
    levels = g.reshape(_recurrent(g, "RNN", "flags", x, w, r, b, **clip), -1, 1, 2)
    return g.split(g.op("Greater", levels, np.array([0.5, _VALID], np.float32)), 2, [1, 1])


def _follow(g: Graph, measured: Value, gain: Value) -> Value:
    """(1, T, 2). Dividing by a weight that also starts at 0 leaves no pull towards the grid's corner.

    (total, weight) ← (total, weight) + gain·((measured, 1) − (total, weight))

    That is a GRU whose update gate is 1 − gain, and whose candidate is (measured, 1). Until the first event
    that supports a position, the weight is 0 and the answer is the network's.
    """
    w, b = np.zeros((9, 3)), np.zeros(18)  # rows: three each of update gate, reset gate and candidate
    w[:3, 2], b[:3] = -1, 1
    w[6:8, :2], b[8] = np.eye(2), 1
    x = g.concat(2, g.reshape(measured, -1, 1, 2), gain)
    h = _recurrent(g, "GRU", "position", x, w, np.zeros((9, 3)), b, activations=["Relu", "Relu"])
    total, weight = g.split(g.reshape(h, 1, -1, 3), 2, [2, 1])
    return g.op("Where", g.op("Greater", weight, np.float32(0)), g.op("Div", total, weight), measured)


def _recurrent(g: Graph, kind: str, name: str, x: Value, *weights: np.ndarray, **attributes: Any) -> Value:
    """(T, 1, inputs) to (T, 1, 1, H), by ONNX's W, R and B. Its state enters and leaves the graph."""
    w, r, b = (array[None].astype(np.float32) for array in weights)
    shape = (1, 1, r.shape[2])
    state = g.input(STATE_PREFIX + name, np.float32, shape)
    every, last = g.ops(2, kind, x, w, r, b, "", state, hidden_size=shape[2], **attributes)
    g.output(NEXT_PREFIX + STATE_PREFIX + name, last, np.float32, shape)
    return every
