"""From pooled maps to positions: each layer's weights in the form that its kernel reads."""

import math
from typing import Literal, cast

import torch
from torch import Tensor, nn
from triton import cdiv, next_power_of_2

from tdt_deploy import spec
from tdt_deploy.decoding import smoothing_matrix
from tdt_deploy.model.mamba import Mamba
from tdt_deploy.model.network import TDTracker
from tdt_deploy.model.weights import adaptive_pool_matrix, fourier_matrices
from tdt_deploy.runners.fused import sequence_kernels as kernels
from tdt_deploy.runners.fused.launch import MIN_BLOCK, Launch, block_size, launch, padded, placed

MAX_RESIDENT_UNITS = 128  # a wider GRU's hidden weights do not fit one multiprocessor's registers
_GRU_LANE = 8
_SCAN_TIMES = 128
_SCAN_CHANNELS = 2


class SequencePlan:
    """`launches` read maps (B, T, 4, 4, C) and write `logits` and `positions`, a row a frame."""

    def __init__(self, network: TDTracker, maps: Tensor, channels: int) -> None:
        self._network, self._sizes, self._like = network, network.architecture, maps
        self._batch, self._window = maps.shape[:2]
        self._count = self._batch * self._window
        self.launches: list[Launch] = []
        self._units = block_size(self._sizes.gru)
        self._inner = block_size(self._sizes.mamba.inner) if self._sizes.mamba else 0
        features = self._pool_channels(maps.flatten(0, 3), channels).view(self._count, self._sizes.features)
        self.features = self._filter(features, network.filter.weight) if network.filter else features
        # The GRU's output and the scan's lie side by side, so that one product does Mamba's output
        # projection, its residual and the heads' first layer.
        self.states = self._buffer(2 * self._units + self._inner, dtype=torch.float16)
        self._gru()
        if network.mamba:
            self._mamba(network.mamba)
        self._decode(self._heads())

    def _buffer(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._like.new_zeros((self._count, *shape), dtype=dtype)

    def _weight(self, values: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return placed(values, self._like, dtype)

    def _linear(
        self,
        stage: str,
        source: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        then: Literal["float32", "float16", "relu"] = "float32",
        norm_over: int = 0,
        centred: bool = False,
    ) -> Tensor:
        depth, width = weight.shape
        target = source.new_zeros(len(source), width, dtype=torch.float32 if then == "float32" else None)
        columns = math.gcd(
            width, 32
        )  # small tiles: one window has few rows, and the GPU many multiprocessors
        self.launches.append(launch(
            stage, kernels.linear, (cdiv(len(source), MIN_BLOCK), width // columns),
            source=source, weight=self._weight(weight, torch.float16), target=target, count=len(source),
            bias=self._weight(torch.zeros(width) if bias is None else bias),
            STRIDE=source.stride(0), DEPTH=depth, WIDTH=width, RELU=then == "relu",
            NORM_OVER=norm_over, CENTRED=centred, EPS=spec.NORM_EPS,
            ROWS=MIN_BLOCK, COLUMNS=columns, BLOCK_DEPTH=math.gcd(depth, 128), num_stages=5,
        ))  # fmt: skip
        return target

    def _pool_channels(self, cells: Tensor, channels: int) -> Tensor:
        wanted = self._sizes.feature_shape[0]
        if channels == wanted:
            return cells
        means = torch.from_numpy(adaptive_pool_matrix(channels, wanted))
        return self._linear("channel pool", cells, padded(means, cells.shape[1], wanted), then="float16")

    def _filter(self, features: Tensor, weight: Tensor) -> Tensor:
        times, bins, columns = block_size(spec.FILTER_WINDOW), block_size(len(weight)), 32
        forward, inverse = map(torch.from_numpy, fourier_matrices())
        forward = padded(forward.unflatten(0, (2, -1)), 2, bins, times)
        inverse = padded(inverse.unflatten(1, (2, -1)).transpose(0, 1), 2, times, bins)
        target, width = torch.zeros_like(features), self._sizes.features
        self.launches.append(launch(
            "filter", kernels.frequency_filter, (self._batch, width // columns),
            source=features, target=target,
            forward=self._weight(forward, torch.float16), inverse=self._weight(inverse, torch.float16),
            weight=self._weight(padded(_channels_last(weight.permute(2, 0, 1)), 2, bins, width)),
            WINDOW=spec.FILTER_WINDOW, FEATURES=width, TIMES=times, BINS=bins, COLUMNS=columns,
        ))  # fmt: skip
        return target

    def _gru(self) -> None:
        units, norm = self._units, self._network.layernorm

        def both_ways(name: str) -> Tensor:
            """(direction, gate, unit, ...), with the gates in PyTorch's order: reset, update, new."""
            pair = torch.stack([getattr(self._network.gru, f"{name}_l0{way}") for way in ("", "_reverse")])
            gates = pair.unflatten(1, (3, -1))
            return padded(gates, 2, 3, units, *gates.shape[3:])

        from_input, hidden_bias = both_ways("weight_ih"), both_ways("bias_hh")
        bias = both_ways("bias_ih") + from_input @ norm.bias
        bias[:, :2] += hidden_bias[:, :2]  # the new gate's is scaled by the reset gate, so it stays apart
        scaled = _channels_last(from_input * norm.weight).flatten(0, 2)
        centring = (scaled - scaled.mean(1, keepdim=True)).T  # as if each frame's mean were subtracted
        gates = self._linear(
            "gru input", self.features, centring, bias.flatten(), norm_over=self._sizes.features, centred=True
        )
        from_hidden = padded(both_ways("weight_hh"), 2, 3, units, units)
        self.launches.append(launch(
            "gru", kernels.gru, (self._batch, 2),
            gates=gates, bias=self._weight(hidden_bias[:, 2]), target=self.states,
            weight=self._weight(from_hidden.unflatten(3, (-1, _GRU_LANE)).transpose(2, 3)),
            WINDOW=self._window, UNITS=units, LANE=_GRU_LANE, STRIDE=self.states.stride(0),
            num_warps=min(units // 16, 32), num_stages=1,
        ))  # fmt: skip

    def _from_gru(self, weight: Tensor) -> Tensor:
        """A layer's (out, 2 × gru) weights as (2 × units, out), to suit each direction's padding."""
        return padded(weight.T.unflatten(0, (2, -1)), 2, self._units, len(weight)).flatten(0, 1)

    def _mamba(self, mamba: Mamba) -> None:
        mixer, sizes, inner = mamba.mixer, self._sizes.mamba, self._inner
        assert sizes
        rank, state, taps = map(next_power_of_2, (sizes.rank, sizes.state, sizes.kernel))
        halves = (mixer.in_proj.weight * mamba.norm.weight).unflatten(0, (2, -1))
        in_proj = self._from_gru(padded(halves, 2, inner, halves.shape[2]).flatten(0, 1))
        xz = self._linear("mamba input", self.states, in_proj, norm_over=2 * self._sizes.gru)
        parts = zip(mixer.x_proj.weight.split(mixer.splits), (rank, state, state), strict=True)
        x, delta, bc = self._buffer(inner), self._buffer(inner), self._buffer(2, state)
        self.launches.append(launch(
            "mamba select", kernels.mamba_select, (self._count,),
            xz=xz, x_out=x, delta_out=delta, bc_out=bc, window=self._window,
            conv_weight=self._weight(padded(mixer.conv1d.weight[:, 0].T.flip(0), taps, inner)),
            conv_bias=self._weight(padded(cast(Tensor, mixer.conv1d.bias), inner)),
            x_weight=self._weight(torch.cat([padded(part, size, inner) for part, size in parts])),
            dt_weight=self._weight(padded(mixer.dt_proj.weight.T, rank, inner)),
            dt_bias=self._weight(padded(mixer.dt_proj.bias, inner)),
            INNER=inner, TAPS=taps, RANK=rank, STATE=state, num_warps=8,
        ))  # fmt: skip
        self.launches.append(launch(
            "mamba scan", kernels.mamba_scan, (self._batch, inner // _SCAN_CHANNELS),
            xz=xz, x_in=x, delta_in=delta, bc_in=bc, target=self.states[:, 2 * self._units :],
            a_weight=self._weight(padded(-mixer.A_log.exp(), inner, state)),
            d_weight=self._weight(padded(mixer.D, inner)),
            WINDOW=self._window, INNER=inner, STATE=state, STRIDE=self.states.stride(0),
            TIMES=min(_SCAN_TIMES, next_power_of_2(self._window)), CHANNELS=_SCAN_CHANNELS, num_stages=1,
        ))  # fmt: skip

    def _heads(self) -> Tensor:
        network, hidden = self._network, block_size(self._sizes.head)
        layers = [cast(nn.Linear, head[0]) for head in (network.fc_1, network.fc_2)]
        first = torch.cat([padded(layer.weight, hidden, layer.in_features) for layer in layers])
        weight = self._from_gru(first)
        if network.mamba:
            from_scan = (first @ network.mamba.mixer.out_proj.weight).T
            weight = torch.cat([weight, padded(from_scan, self._inner, 2 * hidden)])
        bias = torch.cat([padded(layer.bias, hidden) for layer in layers])
        return self._linear("heads", self.states, weight, bias, then="relu")

    def _decode(self, source: Tensor) -> None:
        hidden, bins = source.shape[1] // 2, block_size(spec.GRID_WIDTH)
        weight, bias = torch.zeros(2, hidden, 2, bins), torch.full((2, 2, bins), -math.inf)
        for index, head in enumerate((self._network.fc_1, self._network.fc_2)):
            layer = cast(nn.Linear, head[-1])
            raw = torch.cat([layer.weight.T, layer.bias[None]])
            smooth = raw @ torch.from_numpy(smoothing_matrix(layer.out_features))
            for kind, rows in enumerate((raw, smooth)):
                weight[index, :, kind] = padded(rows[:-1], hidden, bins)
                bias[index, kind, : rows.shape[1]] = rows[-1]
        self.logits, self.positions = self._buffer(2, bins), self._buffer(3)
        self.launches.append(launch(
            "decode", kernels.decode, (cdiv(self._count, MIN_BLOCK),),
            hidden=source, weight=self._weight(weight, torch.float16), bias=self._weight(bias),
            logits=self.logits, positions=self.positions, count=self._count,
            HIDDEN=hidden, BINS=bins, ROWS=MIN_BLOCK, BLOCK_DEPTH=min(hidden, 64),
        ))  # fmt: skip


def _channels_last(weights: Tensor) -> Tensor:
    """Reorder a last axis of features from the network's (channel, cell) to the maps' (cell, channel)."""
    return weights.unflatten(-1, (-1, math.prod(spec.FEATURE_MAP))).transpose(-1, -2).flatten(-2)
