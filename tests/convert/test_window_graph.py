import itertools
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import make_graph, open_graph, reference_logits
from seeded import SMALL, seeded_network

from tdt_deploy.decoding import decode
from tdt_deploy.model.probe import probe_frames
from tdt_deploy.spec import Variant
from tdt_deploy.workflows.self_test import response_error

RUNTIMES = ["onnxruntime", "openvino", "tensorrt"]


@pytest.fixture(scope="module")
def network():
    return seeded_network(widths=SMALL)


def both_logits(tmp_path, network, runtime="onnxruntime", window=9, batch=2, **options):
    frames = probe_frames(batch * window, network.variant.representation)
    frames = frames.reshape(batch, window, *frames.shape[1:])
    with open_graph(tmp_path, network, runtime, window=window, batch=batch, **options) as runner:
        x, y = runner.logits(frames)
        positions, wanted = runner.run(frames), decode(x, y)
    np.testing.assert_array_equal(positions.xy, wanted.xy)
    np.testing.assert_allclose(positions.confidence, wanted.confidence, atol=1e-5)
    return np.concatenate([x, y], -1), reference_logits(network, frames)


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize(
    ("convs", "scan", "gru"), list(itertools.product(["2d", "3d"], ["loop", "log"], ["operator", "unrolled"]))
)
def test_every_form_is_the_network(tmp_path, network, runtime, convs, scan, gru):
    np.testing.assert_allclose(
        *both_logits(tmp_path, network, runtime, convs=convs, scan=scan, gru=gru), atol=1e-4
    )


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("window", [1, 2, 16])
def test_short_windows(tmp_path, network, runtime, window):
    np.testing.assert_allclose(*both_logits(tmp_path, network, runtime, window, batch=1), atol=1e-4)


@pytest.mark.parametrize("convs", ["2d", "3d"])
@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize(("precision", "limit"), [("fp16", 0.02), ("int8", 0.5)])
def test_lower_precisions_stay_close(tmp_path, network, runtime, convs, precision, limit):
    assert (
        1e-4
        < response_error(*both_logits(tmp_path, network, runtime, precision=precision, convs=convs))
        < limit
    )


@pytest.mark.parametrize(
    ("variant", "widths", "options"),
    [
        (Variant(mamba=False), SMALL, {}),
        (Variant(temporal=False), SMALL, {"float_input": True}),
        (Variant(representation="voxel_grid"), SMALL, {}),
        (
            Variant(representation="event_frame"),
            replace(SMALL, spatial=(7, 10, 9), temporal=(5, 12, 150)),
            {},
        ),
        (Variant(filter=True), replace(SMALL, spatial=(4, 8, 8), temporal=(4, 8, 8)), {"window": 100}),
    ],
)
def test_variants(tmp_path, variant, widths, options):
    network = seeded_network(variant, widths)
    np.testing.assert_allclose(*both_logits(tmp_path, network, **options), atol=1e-4)
    for runtime in RUNTIMES[:2]:
        assert response_error(*both_logits(tmp_path, network, runtime, precision="int8", **options)) < 0.35


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_float_layers_bring_int8_closer(tmp_path, network, runtime):
    names = [block.layer.name for block in network.conv_blocks]
    none, some, every = (
        response_error(*both_logits(tmp_path, network, runtime, precision="int8", float_layers=tuple(kept)))
        for kept in ([], names[1:5], names)
    )
    assert none > some > 1e-4 > every


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_graphs_are_valid_and_do_not_grow_with_the_window(network, runtime, precision):
    short, long = (
        make_graph(network, runtime, precision=precision, window=n, scan="loop", gru="operator")
        for n in (10, 200)
    )
    onnx.checker.check_model(short, full_check=True)
    assert len(long.graph.node) == len(short.graph.node)
    assert long.ByteSize() < short.ByteSize() + 1000
    # Past that it comes in pieces, which share the weights.
    longest = make_graph(network, runtime, precision=precision, window=2000, scan="loop", gru="operator")
    onnx.checker.check_model(longest)
    assert longest.ByteSize() < short.ByteSize() + 200_000


def test_onnx_runtime_runs_all_of_the_int8_convolutions_in_int8(tmp_path, network):
    settings = onnxruntime.SessionOptions()
    settings.optimized_model_filepath, settings.log_severity_level = str(tmp_path / "run.onnx"), 3
    onnxruntime.InferenceSession(
        make_graph(network, precision="int8", window=9).SerializeToString(), settings
    )
    kinds = [node.op_type for node in onnx.load(tmp_path / "run.onnx").graph.node]
    assert [kind for kind in kinds if "Conv" in kind] == ["QLinearConv"] * 8  # with the two pools


def test_openvino_runs_all_of_the_int8_convolutions_in_int8(tmp_path, network):
    with open_graph(tmp_path, network, "openvino", precision="int8", window=9) as runner:
        layers = [op.get_rt_info() for op in runner._compiled.get_runtime_model().get_ordered_ops()]
    convs = [
        info["runtimePrecision"].astype(str)
        for info in layers
        if info["layerType"].astype(str) == "Convolution"
    ]
    assert convs == ["u8"] * 8  # with the two pools
