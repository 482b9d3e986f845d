"""How benchmarks/gpu.py judges its rows, and how gpu_offline.py starts it. .ci/gpu-offline runs both."""

from pathlib import Path

import gpu as suite
import gpu_offline as offline
import pytest

from tdt_deploy.measure.timing import Latency


def rows(fused_ms, stock_ms):
    def row(name, ms):
        host = Latency(ms + 0.1, ms + 0.1, ms + 0.2, [])
        return suite.Row(name, 100, 1, latency_ms=host, device_ms=Latency(ms, ms, ms, []))

    return [row(suite.contenders.FUSED, fused_ms), *map(row, suite.contenders.STOCK, stock_ms)]


@pytest.mark.parametrize(
    ("fused_ms", "stock_ms", "gpu", "verdicts"),
    [
        (0.5, (9, 1.1, 2, 2), "NVIDIA H100", [True, True, True, True, None]),
        (0.7, (9, 2, 2, 1.3), "NVIDIA H100", [False, False, True, True, None]),
        (0.3, (9, 2, 2), "RTX 4090", [None, None, True, False, None]),  # another card, and a baseline short
    ],
)
def test_a_target_is_met_missed_or_not_measured(fused_ms, stock_ms, gpu, verdicts):
    assert [target["met"] for target in suite.judge(rows(fused_ms, stock_ms), gpu)] == verdicts


def test_wheels_that_the_machine_has_are_left_out(tmp_path, monkeypatch):
    names = ["ml_dtypes-0.5.4", "markdown_it_py-4.0", "h5py-3.16.0", "msgspec-0.23.0", "onnx-1.24.0"]

    def download(command):
        for name in names:
            Path(command[command.index("-d") + 1], f"{name}-py3-none-any.whl").touch()
        return 0

    have = tmp_path / "freeze.txt"
    have.write_text("ML-dtypes==0.5\nmarkdown-it-py\nh5py @ file:///h5py\nonnx-ir==1.0\n", "utf-8-sig")
    monkeypatch.setattr(offline.subprocess, "call", download)
    assert offline.main(["fill", str(tmp_path / "wheels"), "--have", str(have)]) == 0
    assert sorted(path.name.split("-")[0] for path in (tmp_path / "wheels").iterdir()) == ["msgspec", "onnx"]


def test_the_suite_runs_after_a_failed_test_and_the_run_still_fails(tmp_path, monkeypatch):
    commands = []

    def call(command, env):
        commands.append([Path(word).name for word in command])
        return 1 if "pytest" in command else 0

    monkeypatch.setattr(offline.subprocess, "call", call)
    assert offline.main(["run", str(tmp_path), "--minutes", "5"]) == 1
    assert "test_on_gpu.py" in commands[0] and commands[1][1:] == ["gpu.py", "--minutes", "5"]


def test_wheels_for_another_python_are_refused(tmp_path):
    (tmp_path / "numpy-2.0.2-cp39-cp39-manylinux2014_x86_64.whl").touch()
    with pytest.raises(SystemExit, match=r"is for Python 3\.9\. Fill a new folder with --python-version"):
        offline.main(["run", str(tmp_path)])
