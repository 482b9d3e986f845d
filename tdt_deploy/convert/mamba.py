"""The Mamba block as ONNX nodes. Its scan is a loop, log-depth, or for one frame a plain sum.

h ← exp(Δ·A)·h + B·drive, where drive = Δ·x        y = C·h + D·x
"""

import numpy as np

from tdt_deploy import spec
from tdt_deploy.convert.graph import Graph, Value
from tdt_deploy.convert.layers import Layers

_MIXER = "mamba.mixer."


class MambaNodes:
    """The block over u (T, B, width). Frames whose `valid` (T, 1, 1) is 0 lie before the stream's start."""

    def __init__(self, layers: Layers, u: Value, frames: int, valid: Value | None = None) -> None:
        g, weights, sizes = layers.graph, layers.weights, layers.weights.architecture.mamba
        assert sizes
        g.begin("mamba")
        self.layers, self.sizes, self.u, self.frames = layers, sizes, u, frames
        self.a = -np.exp(weights[_MIXER + "A_log"]).T  # (state, inner): the long axis last, for vector units
        self.x_weight, self.z_weight = np.split(
            weights[_MIXER + "in_proj.weight"] * weights["mamba.norm.weight"], 2
        )

        mean_square = g.op("ReduceMean", g.op("Mul", u, u), [2])
        self.normed = g.op("Div", u, g.op("Sqrt", g.op("Add", mean_square, np.float32(spec.NORM_EPS))))
        if valid:
            self.normed = g.op("Mul", self.normed, valid)
        padded = layers.linear(self.normed, self.x_weight)
        if sizes.kernel > 1:
            padded = g.concat(0, np.zeros((sizes.kernel - 1, layers.batch, sizes.inner), np.float32), padded)
        x: Value | np.ndarray = weights[_MIXER + "conv1d.bias"]
        for offset, tap in enumerate(weights[_MIXER + "conv1d.weight"][:, 0].T):
            x = g.op("Add", g.op("Mul", g.slice(padded, 0, offset, offset + frames), tap), x)
        self.x = _silu(g, x)
        selected = layers.module(self.x, _MIXER + "x_proj")
        delta, self.b, self.c = g.split(selected, 2, [sizes.rank, sizes.state, sizes.state])
        self.delta = _softplus(g, layers.module(delta, _MIXER + "dt_proj"))
        self.drive = g.op("Mul", self.delta, self.x)
        if valid:
            self.drive = g.op("Mul", self.drive, valid)

    def every_frame(self, loop: bool) -> Value:
        """(T, B, width)."""
        g, shape = self.layers.graph, (self.frames, self.layers.batch)
        delta, drive, c = (g.reshape(value, *shape, 1, -1) for value in (self.delta, self.drive, self.c))
        b = g.reshape(self.b, *shape, -1, 1)
        y = self._loop(delta, drive, b, c) if loop else self._log_depth(delta, drive, b, c)
        return self._gate(g.reshape(y, *shape, -1), self.x, self.normed, self.u)

    def last_frame(self, first: int = 0, earlier: Value | None = None) -> Value:
        """(1, 1, width), from frame `first` on. The scan's state before it is `earlier` (1, state, inner).

        It needs no scan: a frame reaches the last one decayed by exp(A · the Δs after it).
        """
        g, frames, count = self.layers.graph, self.frames, self.frames - first
        c, x, normed, u = (g.slice(v, 0, frames - 1, frames) for v in (self.c, self.x, self.normed, self.u))
        delta, drive, b = (g.slice(v, 0, first, frames) for v in (self.delta, self.drive, self.b))
        after = np.triu(np.ones((count, count), np.float32), 1)
        elapsed = g.reshape(g.op("MatMul", after, g.reshape(delta, count, -1)), count, 1, -1)
        reach = g.op("MatMul", g.op("Mul", b, c), self.decay(elapsed))
        y = g.op("ReduceSum", g.op("Mul", reach, drive), [0])
        if earlier:
            y = g.op(
                "Add", y, g.op("MatMul", c, g.op("Mul", earlier, self.decay(g.op("ReduceSum", delta, [0]))))
            )
        return self._gate(y, x, normed, u)

    def decay(self, delta: Value, graph: Graph | None = None) -> Value:
        """exp(ΔA): (..., 1, inner) to (..., state, inner)."""
        g = graph or self.layers.graph
        return g.op("Exp", g.op("Mul", delta, self.a))

    def _loop(self, *sequences: Value) -> Value:
        g, batch, (state, inner) = self.layers.graph, self.layers.batch, self.a.shape
        body = g.body()
        h = body.input("h", np.float32, (batch, state, inner))
        shapes = {"delta": (1, inner), "drive": (1, inner), "b": (state, 1), "c": (1, state)}
        delta, drive, b, c = (body.input(name, np.float32, (batch, *shape)) for name, shape in shapes.items())
        h = body.op("Add", body.op("Mul", self.decay(delta, body), h), body.op("Mul", b, drive))
        body.output("next_h", h, np.float32, (batch, state, inner))
        body.output("y", body.op("MatMul", c, h), np.float32, (batch, 1, inner))
        start = np.zeros((batch, state, inner), np.float32)
        return g.ops(2, "Scan", start, *sequences, body=body, num_scan_inputs=len(sequences))[1]

    def _log_depth(self, delta: Value, drive: Value, b: Value, c: Value) -> Value:
        """Each round joins every (decay, value) pair with the one `span` frames before it."""
        g, frames = self.layers.graph, self.frames

        def earlier(x: Value, span: int) -> Value:
            """x as it was `span` frames before, or zeros. TensorRT 10.3 pads by no negative amount."""
            return g.op("Pad", g.slice(x, 0, 0, frames - span), [span, 0, 0, 0, 0, 0, 0, 0])

        h, span = g.op("Mul", b, drive), 1
        while span < frames:
            h = g.op("Add", h, g.op("Mul", self.decay(delta), earlier(h, span)))
            if 2 * span < frames:
                # A product of decays is the decay of the summed Δs, which are `state` times fewer numbers.
                delta = g.op("Add", delta, earlier(delta, span))
            span *= 2
        return g.op("MatMul", c, h)

    def _gate(self, y: Value, x: Value, normed: Value, u: Value) -> Value:
        g = self.layers.graph
        y = g.op("Add", y, g.op("Mul", x, self.layers.weights[_MIXER + "D"]))
        gated = g.op("Mul", y, _silu(g, self.layers.linear(normed, self.z_weight)))
        return g.op("Add", u, self.layers.module(gated, _MIXER + "out_proj"))


def _silu(g: Graph, x: Value | np.ndarray) -> Value:
    return g.op("Mul", x, g.op("Sigmoid", x))


def _softplus(g: Graph, x: Value) -> Value:
    """Written out, since ONNX Runtime's operator is not vectorised. Past 20, softplus is x."""
    soft = g.op("Log", g.op("Add", g.op("Exp", g.op("Min", x, np.float32(20))), np.float32(1)))
    return g.op("Max", x, soft)
