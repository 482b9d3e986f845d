"""What a released version stored opens whole. That version's own code, from git, writes the files."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from tdt_deploy import Tracker, export, load_recipe, storage, train
from tdt_deploy.convert.ranges import read_ranges
from tdt_deploy.manifest import read_graph, read_plan
from tdt_deploy.measure.results import read_results
from tdt_deploy.model.checkpoint import load_checkpoint, stored_tensors
from tdt_deploy.workflows.build import build

pytestmark = pytest.mark.slow

RELEASE = "b398d88"  # format 1 of every file
RECIPE = """without = ["filter"]
optimizer = "muon"
precision = "fp32"
representation = "event_frame"
validations = 4
widths = {spatial = [16, 16, 32], temporal = [16, 16, 32], gru = 12, head = 20, mamba_inner = 24}
phase = [{steps = 4, batch = 2, window = 6}]
"""
WRITE = """
import contextlib, numpy, tdt_deploy
from tdt_deploy.cli import main
from tdt_deploy.training.loop import train
from tdt_deploy.training.recipe import load_recipe
from tdt_deploy.training.simulate import simulate

def stop_half_way(label, done, total):
    if label.startswith("Step 3"):
        raise KeyboardInterrupt

simulate("eyes", 2, 0.5)
train("eyes", "whole", load_recipe("recipe.toml"))
with contextlib.suppress(KeyboardInterrupt):
    train("eyes", "half", load_recipe("recipe.toml"), progress=stop_half_way)
main("calibrate whole/last.pth --data eyes -o ranges.json".split(), standalone_mode=False)
for name, options in {
    "window.onnx": dict(precision="int8", float_input=True),
    "live.onnx": dict(live=True, lookahead=2),
    "tensorrt.onnx": dict(precision="fp16", runtime="tensorrt"),
    "plan.engine": dict(precision="int8", gpu_arch="sm89", live=True, live_form="sliding"),
}.items():
    tdt_deploy.export("whole/last.pth", name, window=20, calib="ranges.json", max_drift=100, **options)
for engine in ("window.onnx", "live.onnx", "whole/last.pth"):
    with tdt_deploy.Tracker.open(engine) as tracker:
        numpy.save(engine + ".npy", tracker.track("eyes/event_data/train/0_1").confidence)
tdt_deploy.bench(["window.onnx", "live.onnx"], data="eyes", seconds=0.1, processes=1, json="results.json")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("stored"), tmp_path_factory.mktemp("release")
    archive = ["git", "archive", "--output", source / "a.zip", RELEASE]
    if subprocess.run(archive, cwd=Path(__file__).parents[1], capture_output=True).returncode:
        (pytest.fail if os.environ.get("TDT_REQUIRE_SHARED") else pytest.skip)("needs the git history")
    zipfile.ZipFile(source / "a.zip").extractall(source)
    (folder / "recipe.toml").write_text(RECIPE)
    subprocess.run(
        [sys.executable, "-c", WRITE], cwd=folder, env=os.environ | {"PYTHONPATH": str(source)}, check=True
    )
    return folder


def assert_holds(record, stored):
    """Every field of the file is in the record."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(record[key], value)
    elif isinstance(stored, list):
        for pair in zip(record, stored, strict=True):
            assert_holds(*pair)
    else:
        assert record == stored


def fields(record):
    return json.loads(storage.to_json(record))


@pytest.mark.parametrize("name", ["window.onnx", "live.onnx", "tensorrt.onnx", "plan.engine"])
def test_manifests(folder, name):
    if name == "plan.engine":
        manifest, text = read_plan(folder / name)[1], (folder / "plan.engine.json").read_text()
    else:
        graph, manifest = read_graph(folder / name)
        text = graph.metadata_props[0].value
        assert manifest.float_input == (name == "window.onnx")
    stored = json.loads(text)
    assert stored.pop("format") == 1
    if (lookahead := stored.pop("lookahead")) is not None:
        stored["live"] = {"lookahead": lookahead, "form": stored["form"].pop("scan")}
    assert_holds(fields(manifest), stored)
    assert ("live" in stored) == (manifest.live is not None)


@pytest.mark.parametrize("engine", ["window.onnx", "live.onnx", "whole/last.pth"])
def test_engines_and_checkpoints_give_the_same_answers(folder, engine):
    with Tracker.open(folder / engine) as tracker:
        confidence = tracker.track(folder / "eyes/event_data/train/0_1").confidence
    np.testing.assert_allclose(confidence, np.load(folder / f"{engine}.npy"), rtol=1e-5)


def test_ranges_and_results(folder, cli):
    for name, read in (("ranges.json", read_ranges), ("results.json", read_results)):
        assert_holds(fields(read(folder / name)), json.loads((folder / name).read_text()))
    options = {"precision": "int8", "calib": folder / "ranges.json", "window": 20, "max_drift": 100}
    assert (
        export(folder / "whole/last.pth", folder / "again.onnx", **options).manifest.calibration.frames == 100
    )
    cli("compare", folder / "results.json", folder / "results.json")


def test_a_graph_still_builds(folder):
    assert set(
        build(folder / "tensorrt.onnx", folder / "a.engine", "sm89").plan.conv_precisions.values()
    ) == {"fp16"}


def test_a_run_resumes_to_the_weights_that_it_would_have_had(folder, monkeypatch):
    # That release's Muon multiplied in bf16 on every CPU.
    monkeypatch.setattr("tdt_deploy.training.step.native_precision", lambda device: "bf16")
    assert json.loads((folder / "half/history.json").read_text())["step"] == 2
    trained = train(folder / "eyes", folder / "half", load_recipe(folder / "recipe.toml"), resume=True)
    assert [report.step for report in trained.history.reports] == [1, 2, 3, 4]
    got, wanted = (
        stored_tensors(load_checkpoint(path).network) for path in (trained.last, folder / "whole/last.pth")
    )
    torch.testing.assert_close(got, wanted)
