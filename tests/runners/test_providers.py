"""Where ONNX Runtime ran the nodes. Its Azure provider takes none of ours, so they really fall to the CPU."""

import tempfile
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

from tdt_deploy import export
from tdt_deploy.model.probe import probe_frames
from tdt_deploy.runners.onnxruntime import CudaProviderRunner, TensorRTProviderRunner
from tdt_deploy.runners.open import open_runner
from tdt_deploy.runtimes import RUNTIMES

TAKES_NO_NODE = "AzureExecutionProvider"


@pytest.fixture(scope="module")
def live_graph(small_checkpoint, tmp_path_factory):
    path = tmp_path_factory.mktemp("providers") / "live.onnx"
    export(small_checkpoint, path, live=True, window=8, calib=probe_frames(4), max_drift=100)
    graph = onnx.load(path)
    for node in graph.graph.node:
        node.name += ' "quoted\\'
    onnx.save(graph, path)
    return path


@pytest.fixture(params=[CudaProviderRunner, TensorRTProviderRunner])
def on_provider(request, monkeypatch, live_graph):
    """The engine, with another provider in place of the GPU's."""

    def engine(provider):
        if provider not in onnxruntime.get_available_providers():
            pytest.skip(f"this build of ONNX Runtime has no {provider}")
        monkeypatch.setattr(request.param, "device", "cpu")
        name = request.param.runtime
        monkeypatch.setitem(RUNTIMES, name, replace(RUNTIMES[name], provider=provider))
        monkeypatch.setattr(request.param, "_providers", lambda self: [provider])
        return f"{request.param.runtime}:{live_graph}"

    return engine


def test_nodes_that_ran_on_another_provider_are_named(on_provider):
    with open_runner(on_provider(TAKES_NO_NODE)) as runner:
        (note,) = runner.notes
    assert f"on its CPUExecutionProvider, not its {TAKES_NO_NODE}: Add, " in note and " GRU, " in note


def test_looking_leaves_no_note_state_or_file(on_provider, live_graph, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with open_runner(on_provider("CPUExecutionProvider")) as runner, open_runner(live_graph) as plain:
        for frame in probe_frames(3)[:, None, None]:
            np.testing.assert_array_equal(runner.logits(frame)[0], plain.logits(frame)[0])
        assert runner.notes == []
    assert list(tmp_path.iterdir()) == []
