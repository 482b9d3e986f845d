import sys
import types
from importlib import metadata

import numpy as np
import pytest
import self_test_files

from tdt_deploy import export
from tdt_deploy.runners.gpu import find_gpu
from tdt_deploy.runners.onnxruntime import OnnxRuntimeRunner
from tdt_deploy.runners.open import open_runner
from tdt_deploy.runtimes import RUNTIMES, STYLES, GraphStyle, Package, Runtime
from tdt_deploy.workflows import doctor, self_test


def test_a_missing_extra_names_its_install_command(cli, monkeypatch):
    monkeypatch.setattr(doctor, "is_installed", lambda name: name == "onnxruntime")
    output = cli("doctor").output
    assert 'not installed: pip install ".[openvino]"' in output
    assert "\x1b" not in output and " \n" not in output


def test_cuda_bindings_is_told_from_the_others_in_its_namespace(monkeypatch):
    def row():
        return next(found for found in doctor.examine() if found.name == "cuda.bindings")

    assert row().works and row().status == metadata.version("cuda-bindings")
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert (row().works, row().status) == (False, 'not installed: pip install ".[rtx]"')


@pytest.mark.slow
def test_the_self_test_passes_on_every_installed_runtime(cli):
    rows = [line.split()[:4] for line in cli("doctor", "--self-test").output.splitlines()]
    on_gpu = "not" if isinstance(find_gpu(), str) else "ok"  # "not run"
    for runtime, result in (("onnxruntime", "ok"), ("openvino", "ok"), ("tensorrt", on_gpu)):
        assert all([runtime, precision, "window", result] in rows for precision in ("fp32", "fp16", "int8"))


def test_the_self_tests_stored_answers_are_pytorchs():
    with np.load(self_test.ANSWERS) as stored:
        for name, logits in self_test_files.answers(stored["frames"]).items():
            np.testing.assert_allclose(stored[name], logits, atol=1e-4)


def test_the_self_test_catches_a_runtime_that_ignores_its_input(cli, monkeypatch):
    monkeypatch.setattr(self_test, "_cases", lambda: [self_test.Case(RUNTIMES["onnxruntime"], "int8")])
    cli("doctor", "--self-test")
    execute = OnnxRuntimeRunner._execute
    monkeypatch.setattr(
        OnnxRuntimeRunner, "_execute", lambda self, x, names: execute(self, np.zeros_like(x), names)
    )
    assert "failed for: onnxruntime int8" in cli("doctor", "--self-test", code=1).output


def test_a_new_runtime_is_one_runner_and_one_record(cli, small_checkpoint, tmp_path, monkeypatch):
    module = types.ModuleType("tdt_deploy.runners.other")
    module.Other = type("Other", (OnnxRuntimeRunner,), {"runtime": "other"})
    style = GraphStyle(convs="3d", scan="log", unrolled_steps=9)
    record = Runtime(
        name="other", runs="graph", runner="other:Other", packages={"json": Package("tests")}, style=style
    )
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(RUNTIMES, "other", record)
    monkeypatch.setitem(STYLES, "other", style)
    manifest = export(small_checkpoint, tmp_path / "a.onnx", runtime="other", window=5).manifest
    assert str(manifest.form) == "3d convs, log scan, unrolled GRU"
    with open_runner(tmp_path / "a.onnx") as runner:
        assert runner.runtime == "other"
    assert self_test.Case(record, "int8", live=True) in self_test._cases()


def test_a_gpu_provider_with_no_gpu_is_not_a_failure(monkeypatch):
    monkeypatch.setattr(self_test, "_cases", lambda: [self_test.Case(RUNTIMES["onnxruntime-cuda"], "fp32")])
    monkeypatch.setattr(self_test, "find_gpu", lambda: "no driver")
    assert [outcome.result for outcome in self_test.self_test()] == ["not run"]
