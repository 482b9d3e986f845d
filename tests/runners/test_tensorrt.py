"""The TensorRT runner against a fake GPU. test_on_gpu.py has the tests that need a real one."""

import sys
from dataclasses import replace

import fake_gpu
import numpy as np
import pytest
from onnx import parser

from tdt_deploy import BadInput, Unavailable, export
from tdt_deploy.files import sha256
from tdt_deploy.manifest import Plan, read_graph, sidecar_path, write_plan
from tdt_deploy.measure.profile import by_layer
from tdt_deploy.model.probe import probe_frames
from tdt_deploy.runners.base import RunOptions
from tdt_deploy.runners.cuda import Gpu
from tdt_deploy.runners.gpu import find_gpu
from tdt_deploy.runners.open import open_runner

FRAMES = probe_frames(6).reshape(2, 3, 2, 60, 80)
FOREIGN = """<ir_version: 9, opset_import: ["": 19]>
    foreign (float[B, T, 2, 60, 80] input) => (float[B, T, 60] down, float[B, T, 80] across)
    <int64[2] not_y = {2, 4}, int64[2] not_x = {2, 3}> {
        down = ReduceSum <keepdims = 0> (input, not_y)
        across = ReduceSum <keepdims = 0> (input, not_x)
    }"""


@pytest.fixture(scope="module")
def graphs(small_checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    quick = {"calib": probe_frames(12), "max_drift": 100}  # these frames are all that export then checks
    export(small_checkpoint, folder / "window.onnx", window=3, batch=2, **quick)
    export(small_checkpoint, folder / "live.onnx", window=20, live=True, lookahead=1, **quick)
    return folder


@pytest.fixture
def plan_of(graphs, tmp_path):
    def write(name, **changes):
        plan = fake_gpu.HEADER + (graphs / f"{name}.onnx").read_bytes()
        built = Plan(sha256(plan), "tensorrt_rtx", fake_gpu.real_trt.__version__, "sm89", {})
        manifest = replace(read_graph(graphs / f"{name}.onnx")[1], plan=replace(built, **changes))
        write_plan(tmp_path / f"{name}.engine", plan, manifest)
        return tmp_path / f"{name}.engine"

    return write


@pytest.fixture
def foreign(tmp_path):
    (tmp_path / "theirs.plan").write_bytes(fake_gpu.HEADER + parser.parse_model(FOREIGN).SerializeToString())
    return tmp_path / "theirs.plan"


@pytest.fixture
def gpu(monkeypatch):
    return fake_gpu.install(monkeypatch)


@pytest.fixture(params=["cuda-bindings", "pycuda"])
def any_gpu(monkeypatch, request):
    return fake_gpu.install(monkeypatch, request.param)


def test_describes_the_gpu_without_making_a_context(any_gpu):
    assert find_gpu() == Gpu("Fake GPU", "sm89", "12.8")
    assert any_gpu.leaks() == []


def test_says_why_there_is_no_gpu(gpu, monkeypatch):
    gpu.failing["cuInit"] = "CUDA_ERROR_NO_DEVICE"
    assert find_gpu() == "cuInit gave CUDA_ERROR_NO_DEVICE"
    monkeypatch.setitem(sys.modules, "cuda", None)
    monkeypatch.setitem(sys.modules, "pycuda", None)
    assert "pip install cuda-bindings" in find_gpu()


def test_gives_the_graphs_answers_and_frees_everything(any_gpu, plan_of, graphs):
    with open_runner(plan_of("window")) as runner, open_runner(graphs / "window.onnx") as reference:
        first, second = runner.run(FRAMES), runner.run(FRAMES[::-1])
        np.testing.assert_array_equal(first.xy, reference.run(FRAMES).xy)
        np.testing.assert_allclose(second.confidence, reference.run(FRAMES[::-1]).confidence, rtol=1e-5)
        np.testing.assert_allclose(runner.logits(FRAMES)[1], reference.logits(FRAMES)[1], atol=1e-5)
        assert runner.device_ms == fake_gpu.ELAPSED_MS
        assert any_gpu.depth == 0
    assert any_gpu.leaks() == []
    runner.close()
    with pytest.raises(BadInput, match="was closed"):
        runner.run(FRAMES)


def test_a_call_times_one_replay_and_brings_back_only_the_positions(gpu, plan_of):
    with open_runner(plan_of("window")) as runner:
        gpu.calls.clear()
        runner.run(FRAMES)
        assert gpu.calls == ["upload", "event", "replay", "event", "download", "download", "wait"]
        assert runner.notes == []
    order = [
        gpu.calls.index(f"free {name}") for name in ("execution context", "engine", "runtime", "CUDA context")
    ]
    assert order == sorted(order)


@pytest.mark.parametrize("cause", ["pycuda", "cannot be captured", "could not run", "cuGraphInstantiate"])
def test_runs_plainly_and_says_so_when_capture_fails(monkeypatch, plan_of, graphs, cause):
    gpu = fake_gpu.install(monkeypatch, "pycuda" if cause == "pycuda" else "cuda-bindings")
    gpu.capturable, gpu.breaks_capture = cause != "cannot be captured", cause == "could not run"
    gpu.failing = {cause: "CUDA_ERROR_INVALID_VALUE"}
    with open_runner(plan_of("window")) as runner, open_runner(graphs / "window.onnx") as reference:
        np.testing.assert_array_equal(runner.run(FRAMES).xy, reference.run(FRAMES).xy)
        [note] = runner.notes
    assert "without CUDA graph replay" in note and cause in note
    assert "replay" not in gpu.calls
    assert gpu.leaks() == []


def test_a_live_step_keeps_its_state_on_the_device(any_gpu, plan_of, graphs):
    def stream(runner):
        return np.array([runner.logits(frame[None, None])[0] for frame in probe_frames(7)])

    with open_runner(plan_of("live")) as runner, open_runner(graphs / "live.onnx") as reference:
        wanted = stream(reference)
        any_gpu.calls.clear()
        np.testing.assert_allclose(stream(runner), wanted, atol=1e-5)
        assert (any_gpu.calls.count("upload"), any_gpu.calls.count("download")) == (7, 14)
        runner.reset()  # after an odd number of calls, so the other set of buffers is next
        np.testing.assert_allclose(stream(runner), wanted, atol=1e-5)
    assert any_gpu.leaks() == []


@pytest.mark.parametrize(
    ("options", "shape"), [(RunOptions(), (1, 4)), (RunOptions(window=3, batch=2), (2, 3))]
)
def test_runs_another_tools_plan_with_dynamic_shapes(gpu, foreign, options, shape):
    frames = np.zeros((*shape, 2, 60, 80), np.uint8)
    frames[..., 17, 41] = 15
    with open_runner(foreign, options) as runner:
        assert runner.precision == "unknown"
        np.testing.assert_array_equal(runner.run(frames).xy, np.broadcast_to([41, 17], (*shape, 2)))


def test_a_shape_outside_the_profile_names_the_range(gpu, foreign):
    with pytest.raises(BadInput, match="windows of 2 to 6, not 1 and 9") as caught:
        open_runner(foreign, RunOptions(window=9))
    assert caught.traceback and gpu.leaks() == []  # even while the traceback is held


def test_refuses_a_plan_of_another_network(gpu, foreign):
    gpu.graph = parser.parse_model(
        '<ir_version: 9, opset_import: ["": 19]> g (float[3] x) => (float[3] y) { y = Relu(x) }'
    ).SerializeToString()
    with pytest.raises(BadInput, match=r"not a TDTracker: it takes x float32 \(3\)"):
        open_runner(foreign)
    assert gpu.leaks() == []


def test_refuses_a_live_plan_without_its_sidecar(gpu, plan_of):
    sidecar_path(path := plan_of("live")).unlink()
    with pytest.raises(BadInput, match="lost its sidecar"):
        open_runner(path)


@pytest.mark.parametrize(
    ("built", "message"),
    [
        ({"gpu_arch": "sm87"}, r"built for sm87, not Fake GPU \(sm89"),
        ({"module": "tensorrt"}, r"built by tensorrt, .*pip install"),
        ({"version": "0.9.0.1"}, r"built by version 0\.9\.0\.1, and this is tensorrt_rtx"),
        ({}, "cannot load .* on Fake GPU .*: no kernel image"),
    ],
)
def test_a_plan_for_another_machine_is_unavailable(gpu, plan_of, built, message):
    gpu.load_error = "no kernel image"
    with pytest.raises(Unavailable, match=message):
        open_runner(plan_of("window", **built))
    assert gpu.leaks() == []


def test_no_gpu_is_unavailable(gpu, plan_of):
    gpu.failing["cuInit"] = "CUDA_ERROR_NO_DEVICE"
    with pytest.raises(Unavailable, match="needs an NVIDIA GPU, and cuInit gave CUDA_ERROR_NO_DEVICE"):
        open_runner(plan_of("window"))


def test_a_full_gpu_is_unavailable_and_nothing_leaks(any_gpu, plan_of):
    any_gpu.failing["cuMemAlloc"] = "CUDA_ERROR_OUT_OF_MEMORY"
    with pytest.raises(Unavailable, match=r"(?i)failed on Fake GPU: cuMemAlloc .*out.of.memory"):
        open_runner(plan_of("window"))
    assert any_gpu.leaks() == []


def test_a_fault_during_a_call_is_reported_and_the_runner_still_closes(gpu, plan_of):
    with pytest.raises(Unavailable, match="ILLEGAL_ADDRESS"), open_runner(plan_of("window")) as runner:
        gpu.failing = dict.fromkeys(["cuStreamSynchronize", "cuMemFree"], "CUDA_ERROR_ILLEGAL_ADDRESS")
        runner.run(FRAMES)
    assert gpu.alive == []


@pytest.mark.parametrize("name", ["window", "live"])
@pytest.mark.parametrize("capturable", [True, False])
def test_a_profile_names_the_nodes_in_each_layer(gpu, plan_of, name, capturable):
    gpu.capturable = capturable
    with open_runner(plan_of(name)) as runner:
        frames = runner.signature.frames.zeros()
        runner.run(frames)
        gpu.calls.clear()
        layers = by_layer(runner.profile(lambda: runner.run(frames) and 1.0, 3), runner.architecture)
    wanted = [("conv1_spatial", 0.125), ("gru", 0.0625), ("other", 0.03125), ("call overhead", 0.75)]
    assert [(layer.name, layer.ms) for layer in layers] == wanted
    assert gpu.calls.count("replay") == (3 if capturable else 0)
    assert not gpu.leaks()
