"""The whole network as an ONNX graph: over a window, or as one step of a live stream."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx

from tdt_deploy import spec
from tdt_deploy.convert.convs import ConvStack, Maps, window_taps
from tdt_deploy.convert.graph import Graph, Value
from tdt_deploy.convert.gru import GruNodes
from tdt_deploy.convert.layers import Layers
from tdt_deploy.convert.live import live_step
from tdt_deploy.convert.mamba import MambaNodes
from tdt_deploy.convert.quantize import float_plan, int8_plan
from tdt_deploy.convert.ranges import Ranges
from tdt_deploy.manifest import Manifest, embed
from tdt_deploy.model.weights import Weights
from tdt_deploy.runners.signature import FRAMES
from tdt_deploy.runtimes import STYLES
from tdt_deploy.spec import ConvForm


def network_graph(weights: Weights, manifest: Manifest, ranges: Ranges | None = None) -> onnx.ModelProto:
    """The graph that `manifest` describes, and that carries it. An int8 one needs `ranges`."""
    g, style, form, window = Graph(), STYLES[manifest.runtime], manifest.form, manifest.window
    plan = float_plan(weights.convs())
    if manifest.precision == "int8":
        assert ranges
        resting = ranges.calibration.method == "resting"
        plan = int8_plan(weights.convs(), ranges.limits, resting, not style.uint8, manifest.float_layers)
    layers = Layers(
        g, weights, style, np.float16 if manifest.precision == "fp16" else np.float32, manifest.batch
    )
    frames, gru = _frames(layers, manifest), GruNodes(layers, form.gru == "unrolled")
    step = live_step(layers, gru, manifest.live, window) if manifest.live else None

    def convolved(piece: Maps, batch: int, count: int) -> Value:
        """(batch, count, C, 60, 80) to features (count, batch, width)."""
        taps = step.taps if step else window_taps(g, count, batch) if form.convs == "2d" else None
        codes = _laid_out(g, piece, batch, form.convs)
        maps = ConvStack(g, weights.architecture, plan, style, layers.dtype, taps)(codes)
        if taps is None:
            maps = replace(maps, value=g.transpose(maps.value, 2, 0, 1, 3, 4))
        return replace(layers, batch=batch).features(maps, plan.output_step)

    features = convolved(frames, 1, 1) if step else _in_pieces(layers, frames, window, convolved)
    if step:
        step.write(features)
    else:
        x, late = layers.normalized(features), weights.architecture.lookahead
        if late:  # the last frame repeats, to bring out the answers that are still due
            x = g.op("Gather", x, np.arange(window + late, dtype=np.int32).clip(max=window - 1))
            x = g.slice(gru.window(x, window + late), 0, late, window + late)
        else:
            x = gru.window(x, window)
        if weights.architecture.mamba:
            x = MambaNodes(layers, x, window).every_frame(loop=form.scan == "loop")
        layers.heads(x, window)
    graph = g.model()
    embed(graph, manifest)
    return graph


def _in_pieces(
    layers: Layers, frames: Maps, window: int, convolved: Callable[[Maps, int, int], Value]
) -> Value:
    """Large maps about a hundred frames at a time, so that memory hardly grows with the window or batch."""
    g, network, batch = layers.graph, layers.weights.architecture, layers.batch
    most = max((layers.style.piece_cells or 1 << 62) // network.largest_map(joined=True), spec.DEFAULT_WINDOW)
    if batch * window <= most:
        return convolved(frames, batch, window)
    columns = []
    for rows in np.array_split(range(batch), math.ceil(batch / max(most // window, 1))):
        pieces = []
        for times in np.array_split(range(window), math.ceil(window / most)):
            # With the frames on each side that its convolutions see.
            start, stop = (
                max(times[0] - network.frames_back, 0),
                min(times[-1] + 1 + network.frames_ahead, window),
            )
            g.begin(FRAMES)
            piece = g.op("Slice", frames.value, [rows[0], start], [rows[-1] + 1, stop], [0, 1])
            features = convolved(replace(frames, value=piece), len(rows), int(stop - start))
            pieces.append(g.slice(features, 0, times[0] - start, times[-1] + 1 - start))
        columns.append(g.concat(0, *pieces))
    return g.concat(1, *columns)


def _frames(layers: Layers, manifest: Manifest) -> Maps:
    """The graph's input (B, T, C, 60, 80), as codes of the type that the convolutions take."""
    g, representation = layers.graph, manifest.variant.representation
    g.begin(FRAMES)
    shape = spec.frame_shape(representation)
    dtype: type[np.generic] = np.dtype(
        "float32" if manifest.float_input else spec.frame_dtype(representation)
    ).type
    x = g.input(FRAMES, dtype, (manifest.batch, 1 if manifest.live else manifest.window, *shape))
    if dtype == np.float32:
        x, dtype = layers.narrow(g.op("Mul", x, np.float32(spec.CODE_SCALE))), layers.dtype
    elif not layers.style.uint8:
        x, dtype = g.cast(x, dtype, layers.dtype), layers.dtype
    return Maps(x, dtype, shape)


def _laid_out(g: Graph, frames: Maps, batch: int, convs: ConvForm) -> Maps:
    if convs == "3d":
        return replace(frames, value=g.transpose(frames.value, 0, 2, 1, 3, 4))
    x = g.transpose(frames.value, 1, 0, 2, 3, 4) if batch > 1 else frames.value
    return replace(frames, value=g.reshape(x, -1, *frames.shape))
