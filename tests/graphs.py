"""Graphs straight from a network, without export's check, and what PyTorch says of the same frames."""

import numpy as np
import torch

from tdt_deploy.convert.ranges import measure_ranges
from tdt_deploy.model.live import LIVE_LOGITS
from tdt_deploy.model.probe import probe_frames
from tdt_deploy.model.weights import Origin
from tdt_deploy.runners.open import open_graph_file
from tdt_deploy.workflows.artifact import Converter
from tdt_deploy.workflows.export_options import ExportOptions


def converter_of(network, calibrated=True):
    weights, frames = network.weights(), probe_frames(24, network.variant.representation)
    ranges = measure_ranges(weights, Origin("0"), [frames], "resting") if calibrated else None
    return Converter("seeded", weights, Origin("0"), ranges)


def make_graph(network, runtime="onnxruntime", **options):
    options = ExportOptions(runtime=runtime, **options)
    return converter_of(network, options.precision == "int8").make(options).graph


def open_graph(folder, network, runtime="onnxruntime", **options):
    path = folder / "graph.onnx"
    path.write_bytes(make_graph(network, runtime, **options).SerializeToString())
    return open_graph_file(path)


def stream(runner, frames):
    return np.array([np.concatenate(runner.logits(frame[None, None]), -1)[0, 0] for frame in frames])


@torch.inference_mode()
def live_logits(form, network, frames, window, lookahead):
    return np.array(
        [torch.cat(pair) for pair in LIVE_LOGITS[form](network, torch.tensor(frames), window, lookahead)]
    )


@torch.inference_mode()
def reference_logits(network, frames):
    return np.concatenate([head.numpy() for head in network(torch.tensor(frames))], -1)
