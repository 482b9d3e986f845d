"""The loop-free layers after the convolutions, as ONNX nodes. Sequences are time-major: (T, B, width)."""

from dataclasses import dataclass

import numpy as np

from tdt_deploy import spec
from tdt_deploy.convert.convs import Maps
from tdt_deploy.convert.graph import Graph, Value
from tdt_deploy.decoding import smoothing_matrix
from tdt_deploy.model.weights import Weights, adaptive_pool_matrix, fourier_matrices
from tdt_deploy.runners.signature import LOGITS, OUTPUT_SIZES, POSITIONS
from tdt_deploy.runtimes import GraphStyle


@dataclass(frozen=True)
class Layers:
    """Values pass between layers in fp32. Only products run in `dtype`, so statistics never overflow."""

    graph: Graph
    weights: Weights
    style: GraphStyle
    dtype: type[np.generic]
    batch: int

    def linear(self, x: Value, weight: np.ndarray, bias: np.ndarray | None = None) -> Value:
        """x times the transpose of `weight`, as in PyTorch."""
        y = self.widen(self.graph.op("MatMul", self.narrow(x), weight.T.astype(self.dtype)))
        return y if bias is None else self.graph.op("Add", y, bias)

    def module(self, x: Value, name: str) -> Value:
        """The network's linear layer of that name."""
        return self.linear(x, self.weights[f"{name}.weight"], self.weights.tensors.get(f"{name}.bias"))

    def narrow(self, x: Value) -> Value:
        return self.graph.cast(x, np.float32, self.dtype)

    def widen(self, x: Value) -> Value:
        return self.graph.cast(x, self.dtype, np.float32)

    def features(self, maps: Maps, step: np.ndarray | None) -> Value:
        """The adaptive pool, a linear map: maps (T·B, C, H, W) in units of `step` to (T, B, features)."""
        g, network = self.graph, self.weights.architecture
        g.begin("pool")
        channel, row, column = map(adaptive_pool_matrix, maps.shape, network.feature_shape)
        cells = np.kron(row, column).astype(self.dtype)
        x = self.widen(g.op("MatMul", g.reshape(maps.value, -1, len(cells)), cells))
        x = g.reshape(x, -1, len(channel), cells.shape[1])
        if step is not None:
            x = g.op("Mul", x, step[:, None].astype(np.float32))
        if len(channel) != network.feature_shape[0]:
            x = g.op("MatMul", channel.T, x)
        return g.reshape(x, -1, self.batch, network.features)

    def filtered(self, x: Value) -> Value:
        """For a fixed window the FFT is a matrix, which every runtime can multiply by."""
        g = self.graph
        g.begin("filter")
        forward, inverse = fourier_matrices()
        bins = len(forward) // 2
        spectrum = g.reshape(
            g.op("MatMul", forward, g.reshape(x, spec.FILTER_WINDOW, -1)), 2, bins, self.batch, -1
        )
        # (a + bi)(real + imaginary·i) = a·(real, imaginary) + b·(−imaginary, real)
        real, imaginary = np.moveaxis(self.weights["filter.weight"], -1, 0)[:, :, None]
        a, b = g.split(spectrum, 0, [1, 1])
        product = g.op(
            "Add", g.op("Mul", a, np.stack([real, imaginary])), g.op("Mul", b, np.stack([-imaginary, real]))
        )
        y = g.op("MatMul", inverse, g.reshape(product, 2 * bins, -1))
        return g.op("Relu", g.reshape(y, spec.FILTER_WINDOW, self.batch, -1))

    def normalized(self, x: Value) -> Value:
        """Features to the GRU's input: the frequency filter if there is one, then the layer norm."""
        g, gain, shift = self.graph, self.weights["layernorm.weight"], self.weights["layernorm.bias"]
        if self.weights.architecture.filter:
            x = self.filtered(x)
        g.begin("layernorm")
        return g.op("LayerNormalization", x, gain, shift, epsilon=spec.NORM_EPS)

    def heads(self, x: Value, frames: int) -> None:
        """The two heads and their decoding, which become the graph's outputs."""
        g, shape = self.graph, (self.batch, frames)
        g.begin("heads")
        x = g.transpose(x, 1, 0, 2) if self.batch > 1 else x
        x = g.reshape(x, self.batch * frames, -1)  # as a matrix, a product fuses with its bias and ReLU
        positions, peaks = [], []
        for name, head in zip(LOGITS, ("fc_1", "fc_2"), strict=True):
            [bins] = OUTPUT_SIZES[name]
            logits = self.module(g.op("Relu", self.module(x, f"{head}.0")), f"{head}.3")
            logits = g.reshape(logits, *shape, bins)
            g.output(name, logits, np.float32, (*shape, bins))
            positions.append(g.cast(g.op("ArgMax", logits, axis=2), np.int64, np.float32))
            smooth = g.op("MatMul", logits, smoothing_matrix(bins))
            peaks.append(g.op("ReduceMax", g.op("Softmax", smooth, axis=2), [2], keepdims=0))
        g.output(POSITIONS[0], g.concat(2, *positions), np.float32, (*shape, 2))
        g.output(POSITIONS[1], g.op("Add", *peaks), np.float32, shape)
