"""One window on two CPU threads: our exports beside eager PyTorch and the stock tools, in one run.

Neither of PyTorch's exporters takes the network as it is, so the stock rows start from a copy whose adaptive
pool is patched. The rows of NNCF, Olive and Polygraphy appear if those are installed.
"""

import logging
import os
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import other_tools
import torch
from common import Row, Setup, run
from onnxruntime import quantization

from tdt_deploy import Tracker, export
from tdt_deploy.extras import is_installed
from tdt_deploy.measure.timing import time_calls
from tdt_deploy.metrics import accuracy, drift_px
from tdt_deploy.model.checkpoint import load_checkpoint
from tdt_deploy.model.weights import adaptive_pool_matrix
from tdt_deploy.runners.base import Runner, RunOptions
from tdt_deploy.runners.open import open_runner
from tdt_deploy.runners.signature import checkpoint_signature
from tdt_deploy.spec import CODE_SCALE, Variant
from tdt_deploy.tracking.tracker import fill_windows

THREADS = 2


class Patched(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network
        if network.mamba:  # written out as the authors have it, since the exporter lacks the operator
            norm = network.mamba.norm
            norm.forward = lambda u: u * torch.rsqrt((u * u).mean(-1, keepdim=True) + norm.eps) * norm.weight

    def forward(self, frames):
        maps = self.network.convolve(frames)
        shape = self.network.architecture.feature_shape
        sizes = zip(maps.shape[2:], shape, strict=True)
        channel, row, column = (torch.tensor(adaptive_pool_matrix(int(a), b)) for a, b in sizes)
        pooled = (row.T @ maps @ column).flatten(3)
        return self.network.logits((pooled if len(channel) == shape[0] else channel.T @ pooled).flatten(2))


class StockOpenVino(Runner):
    """With OpenVINO's defaults, which pick bf16 on a CPU that has it."""

    runtime = "openvino"

    def __init__(self, model, window):
        import openvino

        signature = checkpoint_signature(Variant(), window, 1)
        del signature.names["xy"]  # it ends at the logits
        super().__init__(Path("stock"), signature, RunOptions())
        settings = {"INFERENCE_NUM_THREADS": THREADS, "ENABLE_CPU_PINNING": False}
        self._compiled = openvino.Core().compile_model(model, "CPU", settings)

    def _execute(self, frames, outputs):
        return list(self._compiled(frames / np.float32(CODE_SCALE)).values())


class Windows(quantization.CalibrationDataReader):
    def __init__(self, windows):
        self._left = iter(windows)

    def get_next(self):
        return next(({"frames": window} for window in self._left), None)


def stock_runners(setup: Setup, options: RunOptions) -> dict[str, Runner]:
    windows = [
        fill_windows(slices.frames, 1, setup.window) / np.float32(CODE_SCALE)
        for recording in setup.calib.recordings()
        for slices in recording.windows(setup.window)
    ][::3]
    fp32, int8 = setup.folder / "stock.onnx", setup.folder / "stock-int8.onnx"
    patched = Patched(load_checkpoint(setup.checkpoint).network).eval()
    torch.onnx.export(patched, (torch.tensor(windows[0]),), fp32, input_names=["frames"], dynamo=False)
    quantization.quantize_static(
        fp32, int8, Windows(windows), per_channel=True, op_types_to_quantize=["Conv"]
    )
    runners = {
        "stock: ONNX Runtime fp32": open_runner(fp32, options),
        "stock: ONNX Runtime quantize_static": open_runner(int8, options),
    }
    if is_installed("openvino"):
        runners["stock: OpenVINO defaults"] = StockOpenVino(fp32, setup.window)
    if is_installed("openvino") and is_installed("nncf") and not setup.quick:
        os.environ["NNCF_CI"] = "1"  # which turns its telemetry off
        import nncf
        import openvino

        model = nncf.quantize(openvino.Core().read_model(fp32), nncf.Dataset(windows))
        runners["stock: OpenVINO with NNCF int8"] = StockOpenVino(model, setup.window)
        if is_installed("olive"):
            model = other_tools.olive_int8(patched, windows, "onnxruntime", setup.folder)
            runners["stock: Olive int8, ONNX Runtime"] = open_runner(model, options)
            unpatched = load_checkpoint(setup.checkpoint).network  # OpenVINO's converter takes it
            model = other_tools.olive_int8(unpatched, windows, "openvino", setup.folder)
            runners["stock: Olive int8, OpenVINO"] = StockOpenVino(model, setup.window)
    if is_installed("polygraphy"):
        runners["stock: Polygraphy, constants folded"] = open_runner(
            other_tools.polygraphy_folded(fp32), options
        )
    return runners


def measure(setup: Setup) -> list[Row]:
    options = RunOptions(setup.window, threads=THREADS)
    runners = {"PyTorch eager fp32": open_runner(setup.checkpoint, options), **stock_runners(setup, options)}
    names = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
    for runtime in filter(is_installed, names):
        for precision in ("fp32", "int8"):
            path = setup.folder / f"{runtime}-{precision}.onnx"
            shape = {"runtime": runtime, "precision": precision, "window": setup.window}
            export(setup.checkpoint, path, calib=setup.calib, max_drift=100, **shape)
            runners[f"tdt-deploy: {names[runtime]} {precision}"] = open_runner(path, options)

        for student in setup.students:
            path = setup.folder / f"{runtime}-{Path(student).stem}.onnx"
            export(student, path, calib=setup.calib, max_drift=100, **shape | {"precision": "int8"})
            runners[f"student {Path(student).stem}: {names[runtime]} int8"] = open_runner(path, options)

    recordings = setup.data.recordings()
    truth_xy = np.concatenate([recording.truth().xy for recording in recordings])
    xy = {
        name: np.concatenate([Tracker(r).track(one).network_xy for one in recordings])
        for name, r in runners.items()
    }
    frames = fill_windows(next(recordings[0].windows(setup.window)).frames, 1, setup.window)
    latency = time_calls(
        {name: partial(r.run, frames) for name, r in runners.items()}, 0.01 if setup.quick else 5
    )
    eager = next(iter(runners))
    return [
        {
            "engine": name,
            "p50 ms": round(latency[name].p50, 1),
            "speed-up": round(latency[eager].p50 / latency[name].p50, 1),
            "drift px": round(drift_px(xy[name], xy[eager]), 2),
            "error px": round(accuracy(xy[name], truth_xy).mean_px, 2),
        }
        for name in runners
    ]


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # the stock tools have many
    logging.disable(logging.WARNING)
    run(__doc__, measure, students=True)
