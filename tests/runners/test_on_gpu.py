"""The GPU runners on a real GPU. Each test skips where it cannot run."""

import sys

import pytest
import torch
from seeded import seeded_network

from tdt_deploy import Unavailable
from tdt_deploy.convert.engine import check_builder
from tdt_deploy.metrics import drift_px, logit_error
from tdt_deploy.model.checkpoint import save_checkpoint
from tdt_deploy.model.probe import probe_frames
from tdt_deploy.runners.base import RunOptions
from tdt_deploy.runners.open import open_runner
from tdt_deploy.spec import Variant
from tdt_deploy.tracking.tracker import fill_windows
from tdt_deploy.workflows.build import MAX_LOGIT_ERROR, build

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["cuda.bindings", "pycuda"])
def tensorrt(request, monkeypatch):
    pytest.importorskip(request.param)
    if request.param == "pycuda":
        monkeypatch.setitem(sys.modules, "cuda", None)
    try:
        check_builder(None)
    except Unavailable as error:
        pytest.skip(str(error))


@pytest.fixture
def export():
    """Imported late: a machine that tests only the fused runtime need not have these."""
    pytest.importorskip("onnxruntime")
    pytest.importorskip("scipy")
    from tdt_deploy import export

    return export


@pytest.fixture
def fused():
    if not torch.cuda.is_available():
        pytest.skip("PyTorch finds no GPU")
    pytest.importorskip("triton")


def assert_same_logits(runner, reference, frames):
    assert logit_error(runner.logits(frames), reference.logits(frames)) < MAX_LOGIT_ERROR[runner.precision]


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_an_engine_matches_its_graph_call_after_call(
    tensorrt, export, small_checkpoint, tmp_path, precision, live
):
    graph, plan = tmp_path / "a.onnx", tmp_path / "a.engine"
    options = {"precision": precision, "live": live, "calib": probe_frames(20), "max_drift": 100}
    export(small_checkpoint, graph, runtime="tensorrt", window=20, **options)
    assert build(graph, plan).plan.probe_drift_px is not None
    with open_runner(plan) as runner, open_runner(f"onnxruntime:{graph}") as reference:
        for seed in range(6):
            assert_same_logits(runner, reference, probe_frames(runner.window, seed=seed)[None])
            if seed == 2:
                runner.reset()
                reference.reset()
        assert runner.device_ms > 0


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("provider", ["CUDA", "Tensorrt"])
def test_a_gpu_provider_matches_the_cpus(export, small_checkpoint, tmp_path, provider, live):
    if f"{provider}ExecutionProvider" not in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip(f"ONNX Runtime has no {provider} provider")
    options = {"runtime": "tensorrt", "live": live, "calib": probe_frames(20), "max_drift": 100}
    export(small_checkpoint, graph := tmp_path / "a.onnx", window=20, **options)
    engine = f"onnxruntime-{provider.lower()}:{graph}"
    with open_runner(engine) as runner, open_runner(f"onnxruntime:{graph}") as reference:
        for seed in range(3):
            assert_same_logits(runner, reference, probe_frames(runner.window, seed=seed)[None])
        assert not any(" Conv," in note and "CPU" in note for note in runner.notes)


@pytest.mark.parametrize(
    ("variant", "window", "batch"),
    [
        (Variant(filter=True), 100, 2),
        (Variant(), 200, 1),
        (Variant(mamba=False, temporal=False, representation="voxel_grid"), 7, 3),
    ],
)
def test_the_fused_runtime_matches_pytorch(fused, tmp_path, variant, window, batch):
    save_checkpoint(seeded_network(variant), path := tmp_path / "a.pth")
    options = RunOptions(window, batch)
    with open_runner(f"fused:{path}", options) as runner, open_runner(path, options) as reference:
        for seed in range(2):
            frames = probe_frames(window * batch, variant.representation, seed)
            assert_same_logits(runner, reference, fill_windows(frames, batch, window))
        assert runner.device_ms > 0


def test_the_fused_runtime_keeps_the_reference_positions(fused, golden, golden_frames, golden_outputs):
    with open_runner(f"fused:{golden / 'checkpoint.pth'}", RunOptions(batch=7)) as runner:
        xy = runner.run(fill_windows(golden_frames, 7, 100)).xy.reshape(-1, 2)
    assert drift_px(xy[: len(golden_frames)], golden_outputs["t100_xy"].reshape(-1, 2)) <= 0.02
