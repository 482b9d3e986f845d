"""The GRU as ONNX nodes: the operator, or unrolled. Its recurrence is always in fp32.

    z = σ(x_z + W_z·h + b_z)                 r = σ(x_r + W_r·h + b_r)
    n = tanh(x_n + r·(W_n·h + b_n))          h ← n + z·(h − n)

The gates' inputs (x_z, x_r, x_n) do not depend on h, so `project` computes them for all frames at once.
"""

import numpy as np

from tdt_deploy.convert.graph import Value
from tdt_deploy.convert.layers import Layers

FORWARD, BACKWARD = 0, 1
State = Value | np.ndarray
_MOST_SUMMED_ROWS = 4  # past this, a matrix product is worth a kernel of its own


class GruNodes:
    """Weights are stacked by direction, with the gates in ONNX's order: z, r, n."""

    def __init__(self, layers: Layers, unrolled: bool) -> None:
        self.layers, self.graph, self.unrolled = layers, layers.graph, unrolled
        network = layers.weights.architecture
        self.size, self.sides = network.gru, list(range(network.directions))

        def stacked(name: str) -> np.ndarray:
            ends = ("", "_reverse")[: network.directions]
            r, z, n = np.split(np.stack([layers.weights[f"gru.{name}_l0{end}"] for end in ends]), 3, axis=1)
            return np.concatenate([z, r, n], axis=1)

        self.input, self.input_bias = stacked("weight_ih"), stacked("bias_ih")
        self.hidden, self.hidden_bias = stacked("weight_hh"), stacked("bias_hh")

    def window(self, x: Value, frames: int, start: Value | None = None) -> Value:
        """(T, B, features) to (T, B, directions × H). A one-way GRU may go on from `start` (1, B, H)."""
        g, layers = self.graph, self.layers
        g.begin("gru")
        if self.unrolled or layers.style.project_first or layers.dtype != np.float32:
            return g.concat(2, *self.recur(self.project(x), [frames] * len(self.sides), start))
        y = self._operator(x, self.sides, self.input, self.input_bias, start or self._zeros(len(self.sides)))
        return g.reshape(g.transpose(y, 0, 2, 1, 3), frames, layers.batch, -1)

    def project(self, x: Value) -> list[Value]:
        """(T, B, features) to the gates' inputs (T, B, 3H) of each direction."""
        self.graph.begin("gru")
        gates = self.layers.linear(x, np.concatenate(list(self.input)), self.input_bias.ravel())
        return self.graph.split(gates, 2, [3 * self.size] * len(self.sides))

    def recur(self, gates: list[Value], frames: list[int], start: Value | None = None) -> list[Value]:
        """Each direction's gates (frames, B, 3H) to its states (frames, B, H).

        The forward one may have fewer frames, and may go on from `start` (1, B, H) and not from zeros.
        """
        starts = [start or self._zeros(1), self._zeros(1)][: len(self.sides)]
        if self.unrolled and frames == [1] and self.layers.batch == 1:
            return [self.step(gates[FORWARD], starts[FORWARD], self.sides, 1)]
        if self.unrolled:
            return self._unrolled(gates, frames, starts)
        identity, no_bias = np.eye(3 * self.size)[None], np.zeros((1, 3 * self.size))  # it always projects
        states = (self._operator(gates[side], [side], identity, no_bias, starts[side]) for side in self.sides)
        return [self.graph.reshape(y, -1, self.layers.batch, self.size) for y in states]

    def step(self, gates: Value, state: State, sides: list[int], rows: int) -> Value:
        """Gates (sides, rows or 1, 3H) and a state (sides, rows, H) to the next state."""
        g, size, weight = self.graph, self.size, self.hidden[sides]
        if self.layers.style.one_kernel_steps and rows <= _MOST_SUMMED_ROWS:
            terms = g.op("Mul", g.op("Reshape", state, (len(sides), rows, 1, size)), weight[:, None])
            hidden = g.op("ReduceSum", terms, [3], keepdims=0)
        else:
            hidden = g.op("MatMul", state, weight.swapaxes(1, 2))
        hidden = g.op("Add", hidden, self.hidden_bias[sides, None])
        (x_zr, x_n), (h_zr, h_n) = (g.split(v, 2, [2 * size, size]) for v in (gates, hidden))
        z, r = g.split(g.op("Sigmoid", g.op("Add", x_zr, h_zr)), 2, [size, size])
        n = g.op("Tanh", g.op("Add", x_n, g.op("Mul", r, h_n)))
        return g.op("Add", n, g.op("Mul", z, g.op("Sub", state, n)))

    def _unrolled(self, gates: list[Value], frames: list[int], starts: list[State]) -> list[Value]:
        """The directions advance together, as one batch. The shorter repeats its last frame to fill up."""
        g, count, batch, steps = self.graph, len(self.sides), self.layers.batch, max(frames)
        orders = [np.arange(steps).clip(max=frames[FORWARD] - 1), np.arange(steps)[::-1]]
        in_order = [g.op("Gather", gates[side], orders[side].astype(np.int32)) for side in self.sides]
        states: list[State] = [g.concat(0, *starts)]
        for frame in g.split(g.reshape(g.concat(1, *in_order), steps * count, batch, -1), 0, [count] * steps):
            states.append(self.step(frame, states[-1], self.sides, batch))
        found = g.split(g.reshape(g.concat(0, *states[1:]), steps, count * batch, -1), 1, [batch] * count)
        return [
            g.op("Gather", found[side], orders[side][: frames[side]].astype(np.int32)) for side in self.sides
        ]

    def _operator(
        self, x: Value, sides: list[int], weight: np.ndarray, bias: np.ndarray, start: State
    ) -> Value:
        """(T, sides, B, H). TensorRT 10 mixes up its types in fp16, and without a start."""
        constants = (weight, self.hidden[sides], np.hstack([bias, self.hidden_bias[sides]]))
        return self.graph.op(
            "GRU",
            x,
            *(constant.astype(np.float32) for constant in constants),
            "",
            start,
            direction="bidirectional" if len(sides) == 2 else "forward" if sides == [FORWARD] else "reverse",
            hidden_size=self.size,
            linear_before_reset=1,  # as in PyTorch, and unlike the paper's equation
        )

    def _zeros(self, sides: int) -> State:
        return np.zeros((sides, self.layers.batch, self.size), np.float32)
