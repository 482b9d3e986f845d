"""Containers' limits, signals, and names that do not fit an encoding."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper
from recordings import write_recording

from tdt_deploy import BadInput, cpus, export
from tdt_deploy.errors import explain
from tdt_deploy.runners.open import open_runner
from tdt_deploy.simulator import recordings as simulated

V1, V2 = "4:memory:/a/b\n3:cpu,cpuacct:/a/b\n", "0::/a/b\n"
CLI = [sys.executable, "-m", "tdt_deploy"]


@pytest.fixture(scope="module")
def engine(tmp_path_factory, small_checkpoint):
    folder = tmp_path_factory.mktemp("engine")
    return export(small_checkpoint, folder / "a.onnx", window=10, calib=write_recording(folder)).paths[0]


@pytest.mark.parametrize(
    ("groups", "files", "quota"),
    [
        (V2, {"a/b/cpu.max": "max 100000\n"}, None),
        (V2, {"a/b/cpu.max": "250000 100000\n"}, 2),
        (V2, {"a/b/cpu.max": "800000 100000\n", "a/cpu.max": "150000 50000\n"}, 3),
        ("0::/\n", {"cpu.max": "50000 100000\n"}, 1),
        (V1, {"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        (V1, {"cpu/a/b/cpu.cfs_quota_us": "-1\n", "cpu/a/b/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_a_cgroups_cpu_quota_is_read(tmp_path, groups, files, quota):
    assert cpus.cpu_quota(tmp_path) is None
    for name, text in {"../../../proc/self/cgroup": groups, **files}.items():
        path = (tmp_path / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert cpus.cpu_quota(tmp_path) == quota


def test_the_quota_sets_the_threads_of_engines_and_of_pytorch(engine, monkeypatch):
    monkeypatch.setattr(cpus, "cpu_quota", lambda: 1)
    assert open_runner(engine).threads == 1
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    script = """
from tdt_deploy import cpus
cpus.cpu_quota = lambda: 1
from tdt_deploy.cli import main
main(["train", "--help"], standalone_mode=False)
import torch
print(torch.get_num_threads())
"""
    assert subprocess.check_output([sys.executable, "-c", script]).split()[-1] == b"1"


def exhaust(library):
    """Ask for more memory than an address can reach."""
    if library in ("numpy", "torch"):
        return {"numpy": np, "torch": torch}[library].empty(1 << 55)
    graph = helper.make_graph(
        [helper.make_node("Range", ["start", "end", "step"], ["all"])],
        "huge",
        [helper.make_tensor_value_info(name, TensorProto.INT64, []) for name in ("start", "end", "step")],
        [helper.make_tensor_value_info("all", TensorProto.INT64, [None])],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    if library == "openvino":
        openvino = pytest.importorskip("openvino")
        return openvino.Tensor(openvino.Type.f32, [1 << 55]).data
    given = {"start": np.array(0), "end": np.array(1 << 50), "step": np.array(1)}
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, given)


@pytest.mark.parametrize("library", ["numpy", "torch", "onnxruntime", "openvino"])
def test_out_of_memory_is_exit_3_whichever_library_meets_it(library, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(simulated, "simulate_recording", lambda *_: exhaust(library))
    output = cli("simulate", "-o", tmp_path, code=3).output
    assert "This machine ran out of memory" in output and "--" not in output
    with pytest.raises(Exception) as failure:
        exhaust(library)
    quoting = BadInput("It cannot run.")
    assert explain(quoting) is quoting
    quoting.__cause__ = failure.value
    assert explain(quoting).exit_code == 3
    assert explain(RuntimeError("a defect")) is None


@pytest.mark.parametrize("runtime", ["torch", "onnxruntime", "openvino"])
def test_a_closed_runner_refuses_to_be_used(runtime, engine, small_checkpoint):
    pytest.importorskip(runtime)
    with open_runner(small_checkpoint if runtime == "torch" else f"{runtime}:{engine}") as runner:
        frames = runner.signature.frames.zeros()
    for use in (lambda: runner.run(frames), lambda: runner.logits(frames), runner.reset):
        with pytest.raises(BadInput, match="was closed"):
            use()
    runner.close()


def terminated(arguments, is_busy, folder):
    """Send SIGTERM once `is_busy(pid)` gives something, and return that."""
    environment = os.environ | {"TMPDIR": str(folder)}
    with subprocess.Popen([*CLI, *map(str, arguments)], stderr=subprocess.PIPE, env=environment) as process:
        while not (found := is_busy(process.pid)):
            assert process.poll() is None
            time.sleep(0.01)
        process.terminate()
        assert (process.stderr.read(), process.wait()) == (b"Interrupted.\n", 128 + signal.SIGTERM)
    return found


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_sigterm_leaves_no_partial_output_and_no_child(tmp_path, engine):
    def workers(pid):
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        found = [Path("/proc", child) for child in children]
        # Until it has its own command line, a child shows its parent's libraries.
        own = [child for child in found if "worker" in (child / "cmdline").read_text()]
        return [child for child in own if "numpy" in (child / "maps").read_text()]  # once it has started

    terminated(["simulate", "-o", tmp_path, "--seconds", 600], lambda _: [*tmp_path.rglob("*.h5")], tmp_path)
    assert not [*tmp_path.iterdir()]
    children = terminated(["bench", "--engine", engine, "--seconds", 600], workers, tmp_path)
    assert not any(child.exists() for child in children) and not [*tmp_path.iterdir()]


def test_simulate_fills_a_mount_point_from_inside(tmp_path, cli, monkeypatch):
    def replace(source, target):
        assert Path(source).is_relative_to(volume), "a rename cannot cross file systems"
        os.rename(source, target)  # noqa: PTH104

    (volume := tmp_path / "volume").joinpath("lost+found").mkdir(parents=True)
    monkeypatch.setattr(Path, "replace", replace)
    cli("simulate", "-o", volume, "--recordings", 1, "--seconds", 0.1)
    assert sorted(path.name for path in volume.iterdir()) == ["event_data", "lost+found"]
