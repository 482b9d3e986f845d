"""The whole network as an ONNX graph: over a window, or as one step of a live stream."""

from dataclasses import replace

import numpy as np
import onnx

from tdt_deploy import spec
from tdt_deploy.convert.convs import ConvStack, Maps, window_taps
from tdt_deploy.convert.graph import Graph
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
    codes, gru = _codes(layers, manifest), GruNodes(layers, form.gru == "unrolled")
    step = live_step(layers, gru, manifest.live, window) if manifest.live else None
    taps = step.taps if step else window_taps(g, window, manifest.batch) if form.convs == "2d" else None
    maps = ConvStack(g, weights.architecture, plan, style, layers.dtype, taps)(codes)
    if taps is None:
        maps = replace(maps, value=g.transpose(maps.value, 2, 0, 1, 3, 4))
    features = layers.features(maps, plan.output_step)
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


def _codes(layers: Layers, manifest: Manifest) -> Maps:
    """The graph's input, in the layout that the convolutions take."""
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
    if manifest.form.convs == "3d":
        return Maps(g.transpose(x, 0, 2, 1, 3, 4), dtype, shape)
    if manifest.batch > 1:
        x = g.transpose(x, 1, 0, 2, 3, 4)
    return Maps(g.reshape(x, -1, *shape), dtype, shape)
