"""One tick of a live stream: a frame and the state in, a position and the next state out.

A causal network runs as it was trained. For any other, the step stands in for the end of a window.

There, a frame's features are final once the convolutions have seen every frame ahead of it. Until then they
are provisional: computed as the end of a window would be, and again at the next tick. The newest final frame
and the provisional ones are `pending`.

The sliding form then runs the GRU and Mamba over the whole window. The carried form runs them over the recent
frames only, and keeps what the rest of the window left in them. `model/live.py` says the same in PyTorch.
"""

import numpy as np

from tdt_deploy import spec
from tdt_deploy.architecture import Conv
from tdt_deploy.convert.convs import Maps
from tdt_deploy.convert.graph import Value
from tdt_deploy.convert.gru import BACKWARD, FORWARD, GruNodes
from tdt_deploy.convert.layers import Layers
from tdt_deploy.convert.mamba import MambaNodes
from tdt_deploy.manifest import Live
from tdt_deploy.runners.signature import NEXT_PREFIX, STATE_PREFIX

_HOLD = 1e4  # added to the GRU's update gate, it keeps the hidden state as it is


def recurrent_frames(live: Live, window: int) -> int:
    """How many frames the recurrent layers run over at each tick."""
    return {"causal": 1, "carried": live.lookahead + spec.RECENT_FRAMES, "sliding": window}[live.form]


def live_step(layers: Layers, gru: GruNodes, live: Live, window: int) -> "CausalStep | WindowStep":
    """Give its `taps` to the convolutions, and their features to its `write`."""
    return CausalStep(layers, gru) if live.form == "causal" else WindowStep(layers, gru, live, window)


class _Step:
    def __init__(self, layers: Layers, gru: GruNodes) -> None:
        self.layers, self.graph, self.gru = layers, layers.graph, gru
        self.network = layers.weights.architecture

    def _state(self, name: str, shape: tuple[int, ...], dtype: type[np.generic] = np.float32) -> Value:
        return self.graph.input(STATE_PREFIX + name, dtype, shape)

    def _keep(
        self, name: str, value: Value, shape: tuple[int, ...], dtype: type[np.generic] = np.float32
    ) -> None:
        self.graph.output(NEXT_PREFIX + STATE_PREFIX + name, value, dtype, shape)


class CausalStep(_Step):
    """One frame through the convolutions, and one step of the GRU. Nothing is ever computed again."""

    def taps(self, x: Maps, layer: Conv) -> list[Value]:
        names, shape = [f"{layer.name}_{tap}" for tap in range(layer.kernel[0] - 1)], (1, *x.frame_dims)
        taps = [*(self._state(name, shape, x.dtype) for name in names), x.value]
        for name, newer in zip(names, taps[1:], strict=True):
            self._keep(name, newer, shape, x.dtype)
        return taps

    def write(self, features: Value) -> None:
        shape = (1, 1, self.gru.size)
        x = self.gru.window(self.layers.normalized(features), 1, self._state("gru", shape))
        self._keep("gru", x, shape)
        self.layers.heads(x, 1)


class WindowStep(_Step):
    def __init__(self, layers: Layers, gru: GruNodes, live: Live, window: int) -> None:
        super().__init__(layers, gru)
        self.carried, self.lookahead, self.window = live.form == "carried", live.lookahead, window
        self.frames = recurrent_frames(live, window)
        self.pending = 1  # grows with each convolution that looks ahead
        self.valid = self._slide("valid", np.ones((1, 1, 1), np.float32), (self.frames - 1, 1, 1))

    def taps(self, x: Maps, layer: Conv) -> list[Value]:
        """Output t reads inputs t − back … t + ahead: kept final frames, the pending ones, then zeros."""
        g, value, given = self.graph, x.value, self.pending
        if given > 1:  # a frame before the stream's start is padding, whatever the earlier layers made of it
            valid = g.cast(g.reshape(self._valid(given), given, 1, 1, 1), np.float32, x.dtype)
            value = g.op("Mul", value, valid)
        back, ahead = layer.padding[0]
        known = self._slide(layer.name, value, (back + ahead, *x.frame_dims), x.dtype)
        self.pending += ahead
        taps = [g.slice(known, 0, tap, tap + self.pending) for tap in range(back + 1)]
        for future in range(1, ahead + 1):
            seen = value if future == ahead else g.slice(known, 0, back + future, back + self.pending)
            taps.append(g.concat(0, seen, np.zeros((future, *x.frame_dims), x.dtype)))
        return taps

    def write(self, features: Value) -> None:
        g, layers, x = self.graph, self.layers, self._gru(features)
        seen = self.frames - self.lookahead  # up to the frame that is answered
        if not self.network.mamba:
            layers.heads(g.slice(x, 0, seen - 1, seen), 1)
            return
        mamba = MambaNodes(layers, g.slice(x, 0, 0, seen), seen, g.slice(self.valid, 0, 0, seen))
        layers.heads(self._carried_mamba(mamba) if self.carried else mamba.last_frame(), 1)

    def _gru(self, features: Value) -> Value:
        """The pending frames' features to the GRU's output for the last `frames`."""
        g, gru, finished = self.graph, self.gru, self.frames - self.pending
        if self.network.filter:  # it mixes the whole window, so only features can be kept
            features = self._slide("features", features, (finished, 1, self.network.features))
            features = g.op("Mul", features, self.valid)
        gates = gru.project(self.layers.normalized(features))
        for side, name in ((FORWARD, "forward_gates"), (BACKWARD, "backward_gates")):
            if side in gru.sides and not self.network.filter and not (self.carried and side == FORWARD):
                gates[side] = self._slide(name, gates[side], (finished, 1, 3 * gru.size))
        lengths = [self.pending if self.carried else self.frames, self.frames][: len(gates)]
        gates[FORWARD] = self._held(gates[FORWARD], lengths[FORWARD])
        states = gru.recur(gates, lengths, self._carried_start(gates[FORWARD]) if self.carried else None)
        if self.carried:
            states[FORWARD] = self._slide("forward", states[FORWARD], (finished, 1, gru.size))
        return g.concat(2, *states)

    def _carried_start(self, gates: Value) -> Value:
        """The forward state before the pending frames, from zeros at the window's start.

        A copy of the state starts at every frame, and each takes one step a tick, on the newest final frame:
            copies[i] ← GRU(frame, copies[i + 1]), with zeros past the last
        So copies[0] has seen just the window.
        """
        g, size, count = self.graph, self.gru.size, self.window - self.pending
        oldest, others = g.split(self._state("copies", (1, count, size)), 1, [1, count - 1])
        copies = g.concat(1, others, np.zeros((1, 1, size), np.float32))
        self._keep(
            "copies", self.gru.step(g.slice(gates, 0, 0, 1), copies, [FORWARD], count), (1, count, size)
        )
        return oldest

    def _carried_mamba(self, mamba: MambaNodes) -> Value:
        """The scan is linear, so its state h over the `kept` frames before the recent ones is a sliding sum.

        With frame 0 the oldest kept one, and frame k the one that has just stopped being recent:
            h ← exp(Δ_k·A)·h + B_k·drive_k − exp((Δ_1 + … + Δ_k)·A)·B_0·drive_0
        """
        g, (state, inner) = self.graph, mamba.a.shape
        first = mamba.sizes.kernel - 1  # the recent frames before it only feed Mamba's convolution
        kept = self.window - self.frames + first

        def history(name: str, value: Value, width: int) -> Value:
            return self._slide(name, g.slice(value, 0, first, first + 1), (kept, 1, width))

        delta, drive = history("delta", mamba.delta, inner), history("drive", mamba.drive, inner)
        b = history("b", mamba.b, state)

        def term(frame: int) -> Value:
            b_row, drive_row = (g.slice(value, 0, frame, frame + 1) for value in (b, drive))
            return g.op("Mul", g.reshape(b_row, 1, state, 1), drive_row)

        all_but_oldest = np.array([[0] + [1] * kept], np.float32)
        since_oldest = g.op("MatMul", all_but_oldest, g.reshape(delta, -1, inner))
        h = self._state("scan", (1, state, inner))
        grown = g.op("Add", g.op("Mul", h, mamba.decay(g.slice(delta, 0, kept, kept + 1))), term(kept))
        self._keep(
            "scan", g.op("Sub", grown, g.op("Mul", term(0), mamba.decay(since_oldest))), (1, state, inner)
        )
        return mamba.last_frame(first, h)

    def _valid(self, newest: int) -> Value:
        """(newest, 1, 1): 1 for a frame that the stream has delivered, and 0 for one before its start."""
        return self.graph.slice(self.valid, 0, self.frames - newest, self.frames)

    def _held(self, gates: Value, newest: int) -> Value:
        """Forward gates that leave the state at zero until the stream starts: x_z + (1 − valid)·HOLD."""
        g, hold = self.graph, np.repeat(np.array([_HOLD, 0, 0], np.float32), self.gru.size)
        return g.op("Add", gates, g.op("Mul", g.op("Sub", np.float32(1), self._valid(newest)), hold))

    def _slide(
        self, name: str, new: Value | np.ndarray, shape: tuple[int, ...], dtype: type[np.generic] = np.float32
    ) -> Value:
        """The kept rows, then `new`. The next state drops the oldest row, and gains the first of `new`."""
        rows = self.graph.concat(0, self._state(name, shape, dtype), new)
        self._keep(name, self.graph.slice(rows, 0, 1, shape[0] + 1), shape, dtype)
        return rows
