"""The convolutions as ONNX nodes, in the style that each runtime runs fastest."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tdt_deploy.architecture import Architecture, Conv, Size
from tdt_deploy.convert.graph import Graph, Value
from tdt_deploy.convert.quantize import ConvPlan, pooled_name
from tdt_deploy.model.weights import FoldedConv
from tdt_deploy.runtimes import GraphStyle

Taps = Callable[["Maps", Conv], list[Value]]
"""Gives a temporal convolution its input once for each frame of its kernel, shifted in time, oldest first."""

_ONE = np.float32(1)
_CELLS_PER_PIXEL = 4
_DOT_CHANNELS = 4  # that an int8 dot product takes at once


@dataclass(frozen=True)
class Maps:
    """Feature maps on their way through the graph, as (frames, C, H, W) or (B, C, T, H, W)."""

    value: Value
    dtype: type[np.generic]
    shape: tuple[int, int, int]  # C, H, W
    channels_last: bool = False  # as (frames, H, W, C), which is how ONNX Runtime's int8 kernels hold them

    @property
    def frame_dims(self) -> tuple[int, ...]:
        return (*self.shape[1:], self.shape[0]) if self.channels_last else self.shape


def window_taps(g: Graph, window: int, batch: int) -> Taps:
    """Frames are time-major, so one step in time is `batch` rows, and no window sees another."""

    def taps(x: Maps, layer: Conv) -> list[Value]:
        back, ahead = layer.padding[0]
        before, after = (
            [g.op("Expand", np.full(1, 0, x.dtype), (frames * batch, *x.frame_dims))] if frames else []
            for frames in (back, ahead)
        )
        padded = g.concat(0, *before, x.value, *after)
        return [
            x.value if tap == back else g.slice(padded, 0, tap * batch, (tap + window) * batch)
            for tap in range(layer.kernel[0])
        ]

    return taps


@dataclass(frozen=True)
class ConvStack:
    graph: Graph
    architecture: Architecture
    plan: ConvPlan
    style: GraphStyle
    dtype: type[np.generic]
    taps: Taps | None  # None for 3-D convolutions. With it, they are 2-D, and time is the batch

    def __call__(self, codes: Maps) -> Maps:
        """Codes to the last maps, as floats in units of `plan.output_step`."""
        *_, (_, x) = self.each(codes)
        return Maps(self._float(x), self.dtype, x.shape)

    def each(self, x: Maps) -> Iterator[tuple[str, Maps]]:
        """The output of every convolution and pool, under its name in the ranges."""
        for index, (conv, size) in enumerate(zip(self.plan.convs, self._needed_sizes(), strict=True)):
            self.graph.begin(conv.layer.name)
            frames, rows, columns = conv.layer.kernel
            plain = index > 0 or conv.scale is None or frames > 1 or self.style.first_conv == "plain"
            if not plain and conv.layer.stride > 1:
                x = self._regrouped_conv(x, conv, size)
            elif not plain and self.style.first_conv == "wide pixels" and self.taps and columns <= 9:
                x = self._wide_pixel_conv(x, conv)
            elif not plain and self.style.first_conv == "paired rows" and rows >= 3:
                x = self._paired_rows_conv(x, conv, size)
            else:
                x = self._conv(x, conv, size)
            yield conv.layer.name, x
            if conv.layer.pool > 1:
                yield pooled_name(conv.layer), (x := self._pool(x, conv))

    def _needed_sizes(self) -> list[Size]:
        """How many rows and columns of each convolution's output matter, since pools drop remainders."""
        *inputs, needed = self.architecture.map_sizes
        sizes: list[Size] = []
        for layer, have in zip(self.architecture.convs[::-1], inputs[::-1], strict=True):
            sizes.insert(0, (needed[0] * layer.pool, needed[1] * layer.pool))
            rows, columns = map(min, _cells_read(layer, sizes[0]), have)
            needed = (rows, columns)
        return sizes

    def _conv(self, x: Maps, conv: FoldedConv, size: Size) -> Maps:
        g, weight, layer = self.graph, conv.weight, conv.layer
        (back, ahead), (top, _), (left, _) = layer.padding
        spare = np.subtract(x.shape[1:], _cells_read(layer, size))  # of rows and columns; short if negative
        height, width = (size + spare.clip(min=0) // layer.stride).tolist()
        bottom, right = (-spare).clip(min=0).tolist()
        flat: dict[str, Any] = {"pads": [top, left, bottom, right], "strides": [layer.stride] * 2}
        if self.taps is None:
            pads = [back, top, left, ahead, bottom, right]
            y = self._node(x, conv, pads=pads, strides=[1, *flat["strides"]])
        elif not layer.temporal:
            y = self._node(x, replace(conv, weight=weight[:, :, 0]), **flat)
        elif self.style.sum_taps and conv.scale is None:
            # Each sum fuses into its convolution, which is cheaper than laying out a concatenation.
            y = ""
            for tap, part in enumerate(self.taps(x, layer)):
                bias = np.zeros_like(conv.bias) if tap else conv.bias
                piece = FoldedConv(replace(layer, name=f"{layer.name}_{tap}"), weight[:, :, tap], bias)
                term = self._node(replace(x, value=part), piece, **flat)
                y = g.op("Add", term, y) if y else term
        else:
            side_by_side = weight.swapaxes(1, 2).reshape(len(weight), -1, *weight.shape[3:])
            joined = g.concat(3 if x.channels_last else 1, *self.taps(x, layer))
            y = self._node(replace(x, value=joined), replace(conv, weight=side_by_side), **flat)
        return self._result(g.op("Relu", y), conv.scale is not None, (len(weight), height, width))

    def _pool(self, x: Maps, conv: FoldedConv) -> Maps:
        (channels, height, width), size, gain = x.shape, conv.layer.pool, conv.pool_gain
        kernel = (size, size) if self.taps else (1, size, size)
        if gain is None:
            y = self.graph.op("AveragePool", self._float(x), kernel_shape=kernel, strides=kernel)
        else:  # as a depthwise convolution, an int8 pool is 3-4× faster, and can change each channel's step
            ones, scale = np.ones((channels, 1, *kernel), np.int8), (gain / size**2).astype(np.float32)
            mean = FoldedConv(
                replace(conv.layer, name=pooled_name(conv.layer)), ones, np.zeros(channels), scale
            )
            y = self._node(x, mean, group=channels, strides=kernel)
        return self._result(y, gain is not None, (channels, height // size, width // size))

    def _paired_rows_conv(self, x: Maps, conv: FoldedConv, size: Size) -> Maps:
        """The first convolution, over pixels that also hold the cell below, so it steps two rows at a time.

        An int8 dot product takes four channels at once. With two, OpenVINO falls back to float.
        """
        g, time = self.graph, [] if self.taps else [0]
        (channels, height, width), (out, _, _, rows, columns) = x.shape, conv.weight.shape
        _, (top, _), (left, _) = conv.layer.padding
        even = np.pad(conv.weight[:, :, 0], [(0, 0), (0, 0), (0, rows % 2), (0, 0)])
        bottom, right = even.shape[2] - 2 - top, max(_cells_read(conv.layer, size)[1] - width, 0)
        shifted = [
            g.op("Pad", x.value, [0, 0, *time, top - down, 0, 0, 0, *time, bottom + down, 0])
            for down in (0, 1)
        ]
        weight = even.reshape(out, channels, -1, 2, columns).transpose(0, 3, 1, 2, 4)
        weight = weight.reshape(out, 2 * channels, *[1] * len(time), -1, columns)
        y = self._node(
            replace(x, value=g.concat(1, *shifted)),
            replace(conv, weight=weight),
            pads=[*time, 0, left, *time, 0, right],
            dilations=[1] * len(time) + [2, 1],
        )
        return self._result(g.op("Relu", y), True, (out, height, left + width + right - columns + 1))

    def _wide_pixel_conv(self, x: Maps, conv: FoldedConv) -> Maps:
        """The first convolution, over pixels that each hold four neighbouring cells.

        Two channels starve ONNX Runtime's int8 kernel. It runs channels-last, where this regrouping is free.
        """
        g, cells = self.graph, _CELLS_PER_PIXEL
        (channels, height, width), (out, _, _, rows, columns) = x.shape, conv.weight.shape
        _, (top, bottom), (left, _) = conv.layer.padding
        assert conv.scale is not None
        weight: np.ndarray = np.zeros((cells, out, channels, rows, 3 * cells), np.int8)
        for cell in range(cells):
            weight[cell, ..., cells + cell - left :][..., :columns] = conv.weight[:, :, 0]
        weight = weight.reshape(-1, channels, rows, 3, cells).transpose(0, 4, 1, 2, 3)
        weight = weight.reshape(cells * out, cells * channels, rows, 3)
        wide = FoldedConv(conv.layer, weight, np.tile(conv.bias, cells), np.tile(conv.scale, cells))

        pixels = g.reshape(g.transpose(x.value, 0, 2, 3, 1), -1, height, width // cells, cells * channels)
        y = self._node(replace(x, value=pixels, channels_last=True), wide, pads=[top, 1, bottom, 1])
        result = self._result(g.op("Relu", y), True, (out, height, width))
        return replace(result, value=g.reshape(result.value, -1, *result.frame_dims))

    def _regrouped_conv(self, x: Maps, conv: FoldedConv, size: Size) -> Maps:
        """A strided first convolution, over pixels that hold the rows of one stride as channels.

        Channels-last, they hold its columns too, for free. One transpose of all axes would take far longer.
        """
        g, stride, (channels, height, width) = self.graph, conv.layer.stride, x.shape
        time = [] if self.taps else [0]
        _, (top, _), (left, _) = conv.layer.padding
        weight = conv.weight[:, :, 0]
        weight = np.pad(weight, [(0, 0), (0, 0), *((0, -side % stride) for side in weight.shape[2:])])
        out, rows, columns = len(weight), weight.shape[2] // stride, weight.shape[3]
        down, across = size[0] + rows - 1, (size[1] - 1) * stride + columns
        ends = [down * stride - top - height, across - left - width]  # negative where cells are never read
        cells = g.op("Pad", x.value, [0, 0, *time, top, left, 0, 0, *time, *ends])
        cells = g.transpose(g.op("Reshape", cells, (0, channels, -1, stride, across)), 0, 3, 1, 2, 4)
        cells = g.op("Reshape", cells, (0, stride * channels, *[-1] * len(time), down, across))
        weight = weight.reshape(out, channels, rows, stride, columns).transpose(0, 3, 1, 2, 4)
        weight = weight.reshape(out, -1, rows, columns)
        if spare := -weight.shape[1] % _DOT_CHANNELS:
            cells = g.op("Pad", cells, [0, 0, *time, 0, 0, 0, spare, *time, 0, 0])
            weight = np.pad(weight, [(0, 0), (0, spare), (0, 0), (0, 0)])
        if self.style.first_conv == "wide pixels" and self.taps:
            cells = g.op("Reshape", g.transpose(cells, 0, 2, 3, 1), (0, down, across // stride, -1))
            weight = weight.reshape(out, -1, rows, columns // stride, stride).transpose(0, 4, 1, 2, 3)
            wide = replace(conv, weight=weight.reshape(out, -1, *weight.shape[3:]))
            y = self._node(replace(x, value=cells, channels_last=True), wide)
        else:
            tall = replace(conv, weight=weight if self.taps else weight[:, :, None])
            y = self._node(replace(x, value=cells), tall, strides=[1] * len(time) + [1, stride])
        return self._result(g.op("Relu", y), True, (out, *size))

    def _node(self, x: Maps, conv: FoldedConv, **attributes: Any) -> Value:
        # TensorRT 10.3 reads the size of a quantised kernel from this attribute alone.
        g, attributes = (
            self.graph,
            attributes | {"name": conv.layer.name, "kernel_shape": conv.weight.shape[2:]},
        )
        if conv.scale is None:
            weights = conv.weight.astype(self.dtype), conv.bias.astype(self.dtype)
            return g.op("Conv", self._float(x), *weights, **attributes)
        weight = g.op("DequantizeLinear", conv.weight, conv.scale, np.zeros(len(conv.scale), np.int8), axis=0)
        bias: Value | np.ndarray = conv.bias.astype(np.float32)
        if self.style.integer_convs:
            units = (conv.bias / conv.scale).round().astype(np.int32)
            bias = g.op("DequantizeLinear", units, conv.scale, np.zeros_like(units), axis=0)
        return g.op("Conv", self._quantized(x), weight, bias, **attributes)

    def _result(self, y: Value, int8: bool, shape: tuple[int, int, int]) -> Maps:
        """ONNX Runtime runs a node in int8 only if its output is quantised, and moves bytes fastest raw."""
        if not (int8 and self.style.integer_convs):
            return Maps(y, self.dtype, shape)
        y = self.graph.op("QuantizeLinear", y, _ONE, np.uint8(0))
        if self.taps is None:
            return Maps(y, np.uint8, shape)
        return Maps(self.graph.transpose(y, 0, 2, 3, 1), np.uint8, shape, channels_last=True)

    def _quantized(self, x: Maps) -> Value:
        g, zero = self.graph, np.uint8(0) if self.style.uint8 else np.int8(0)
        if x.dtype == zero.dtype:
            return g.op("DequantizeLinear", self._channels_first(x), _ONE, zero)
        return g.op("DequantizeLinear", g.op("QuantizeLinear", self._float(x), _ONE, zero), _ONE, zero)

    def _float(self, x: Maps) -> Value:
        return self.graph.cast(self._channels_first(x), x.dtype, self.dtype)

    def _channels_first(self, x: Maps) -> Value:
        """ONNX Runtime cancels this transpose against the one that it puts before an int8 convolution."""
        return self.graph.transpose(x.value, 0, 3, 1, 2) if x.channels_last else x.value


def _cells_read(layer: Conv, size: Size) -> list[int]:
    """How far into the input's rows and columns an output of `size` reads, past their end or not."""
    return [out * layer.stride + after for out, (_, after) in zip(size, layer.padding[1:], strict=True)]
