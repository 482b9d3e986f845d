import numpy as np
import onnx
import pytest
from graphs import make_graph, reference_logits
from seeded import SMALL, seeded_network

from tdt_deploy import BadInput, Unavailable
from tdt_deploy.convert.graph import Graph
from tdt_deploy.model.probe import probe_frames
from tdt_deploy.runners.base import RunOptions
from tdt_deploy.runners.open import open_runner


@pytest.fixture(scope="module")
def network():
    return seeded_network(widths=SMALL)


@pytest.fixture
def graph(tmp_path, network):
    onnx.save(make_graph(network, window=4), tmp_path / "a.onnx")
    return tmp_path / "a.onnx"


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_someone_elses_graph_with_two_logit_outputs(tmp_path, network, runtime):
    model = make_graph(network, window=4, float_input=True)
    del model.metadata_props[:], model.graph.output[2:]
    names = {"frames": "input", "logits_x": "out1", "logits_y": "out0"}
    for node in model.graph.node:
        node.input[:], node.output[:] = (
            [names.get(name, name) for name in side] for side in (node.input, node.output)
        )
    for value in [*model.graph.input, *model.graph.output]:
        value.name = names[value.name]
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.save(model, tmp_path / "theirs.onnx")
    frames = probe_frames(4)[None]
    with open_runner(f"{runtime}:{tmp_path / 'theirs.onnx'}") as runner:
        xy = runner.run(frames).xy
    wanted = reference_logits(network, frames)
    np.testing.assert_array_equal(
        xy, np.stack([wanted[..., :80].argmax(-1), wanted[..., 80:].argmax(-1)], -1)
    )


def test_another_model_is_told_what_was_found_and_what_is_needed(tmp_path):
    graph = Graph()
    graph.output("scores", graph.input("image", np.float32, (1, 3)), np.float32, (1, 3))
    onnx.save(graph.model(), tmp_path / "a.onnx")
    with pytest.raises(
        BadInput, match=r"takes image float32 \(1, 3\).*needs one input \(batch, window, 2, 60, 80\)"
    ):
        open_runner(tmp_path / "a.onnx")


@pytest.mark.parametrize("keep", [0.0001, 0.5, 0.9999])
def test_a_truncated_graph(graph, keep):
    graph.write_bytes(graph.read_bytes()[: int(keep * graph.stat().st_size)])
    with pytest.raises(BadInput, match="truncated or not ONNX"):
        open_runner(graph)


def test_there_is_no_silent_fallback(graph, tmp_path, network, monkeypatch):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    for runtime in ("onnxruntime-cuda", "onnxruntime-tensorrt"):
        with pytest.raises(Unavailable, match="onnxruntime-gpu"):
            open_runner(f"{runtime}:{graph}")
    with pytest.raises(BadInput, match="not cuda"):
        open_runner(graph, RunOptions(device="cuda"))
    with pytest.raises(BadInput, match="Did you mean 'openvino'"):
        open_runner(f"openvin:{graph}")
    with pytest.raises(BadInput, match="pytorch cannot run"):
        open_runner(f"pytorch:{graph}")
    onnx.save(make_graph(network, "tensorrt", window=4), graph)
    with pytest.raises(BadInput, match="tdt-deploy build"):
        open_runner(graph)


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_results_outlive_the_next_call_and_shapes_are_checked(graph, runtime):
    with open_runner(f"{runtime}:{graph}") as runner:
        first = runner.run(probe_frames(4)[None])
        kept = first.confidence.copy()
        assert (runner.run(probe_frames(4, seed=1)[None]).confidence != kept).any()
        np.testing.assert_array_equal(first.confidence, kept)
        with pytest.raises(BadInput, match=r"not uint8 \(1, 5,"):
            runner.run(probe_frames(5)[None])


@pytest.mark.parametrize("options", [{"window": 0}, {"threads": -1}, {"threads": 10**6}, {"device": "gpu"}])
def test_bad_run_options_are_refused_where_they_are_made(options):
    with pytest.raises(BadInput, match=next(iter(options))):
        RunOptions(**options)
