"""The runners, CUDA calls and training on a real GPU. Each test skips where it cannot run."""

import copy
import sys

import numpy as np
import pytest
import torch
from seeded import seeded_network

from tdt_deploy import Data, Unavailable, load_recipe
from tdt_deploy.architecture import paper_network
from tdt_deploy.convert.engine import check_builder
from tdt_deploy.metrics import accuracy, drift_px, logit_error
from tdt_deploy.model.checkpoint import save_checkpoint
from tdt_deploy.model.network import TDTracker
from tdt_deploy.model.probe import probe_frames
from tdt_deploy.runners.base import RunOptions
from tdt_deploy.runners.gpu import open_cuda
from tdt_deploy.runners.open import open_runner
from tdt_deploy.spec import Variant
from tdt_deploy.tracking.tracker import fill_windows
from tdt_deploy.training.fast import DTYPES, FastForm
from tdt_deploy.training.loss import heatmap_loss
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
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("PyTorch finds no GPU")


@pytest.fixture
def fused(gpu):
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


def test_a_captured_graph_replays_with_new_values_beside_pytorch(gpu):
    pytest.importorskip("cuda.bindings")
    ones, cuda = torch.ones(4, device="cuda"), open_cuda()
    with cuda.current():
        cuda.start()
        given, taken = (cuda.pin((1000,), np.dtype(np.float32)) for _ in range(2))
        address, taken[:] = cuda.allocate(given.nbytes), -1

        def work():
            cuda.upload(address, given)
            cuda.zero(address, given.nbytes // 2)
            cuda.download(taken, address)

        replay = cuda.capture(work)
        assert (taken == -1).all()
        for value in (1, 2):
            given[:] = value
            cuda.timed(replay)
            cuda.wait()
            assert taken.tolist() == [0] * 500 + [value] * 500 and cuda.elapsed_ms() > 0
    cuda.close()
    assert ones.sum().item() == 4 and cuda.gpu.name == torch.cuda.get_device_name()


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_gpus_gradient_points_where_the_cpus_does(gpu, precision):
    reference = TDTracker(paper_network(Variant(filter=True)), feature_dropout=0, head_dropout=0)
    reference.load_state_dict(seeded_network(Variant(filter=True)).state_dict())
    form = FastForm(copy.deepcopy(reference), DTYPES[precision]).cuda()
    frames, xy = torch.from_numpy(probe_frames(100))[None], torch.linspace(10, 50, 200).reshape(1, 100, 2)
    gradients = []
    for model, device in ((reference, "cpu"), (form, "cuda")):
        heatmap_loss(*model(frames.to(device)), xy.to(device), 1).backward()
        gradients.append(torch.cat([parameter.grad.flatten().cpu() for parameter in model.parameters()]))
    assert torch.cosine_similarity(*gradients, dim=0) > 0.95


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_what_the_gpu_trains_scores_the_same_on_the_cpu(gpu, tmp_path, precision):
    pytest.importorskip("scipy")
    from tdt_deploy import Tracker, simulate, train

    eyes = simulate(tmp_path / "eyes", 3, 1)
    recipe = load_recipe(steps=20, batch=4, window=20, precision=precision, validations=1)
    run = train(tmp_path / "eyes", tmp_path / "run", recipe, validation=eyes[0], init="demo", device="cuda")
    start, end = (report.accuracy.mean_px for report in run.history.reports)
    [held_out] = Data(eyes[0]).recordings()
    with Tracker.open(run.last) as tracker:
        on_cpu = accuracy(tracker.track(held_out).network_xy, held_out.truth().xy)
    assert end != start and end == pytest.approx(on_cpu.mean_px, abs=0.1)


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
