import json
import os
import shutil
import site
import sysconfig
import venv
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import onnx
import pytest
import torch
from onnx.numpy_helper import from_array, to_array
from recordings import write_recording
from toy_engines import MACHINE, made_up_result, made_up_results, toy_engine

import tdt_deploy
from tdt_deploy import storage
from tdt_deploy.measure.worker import Worker
from tdt_deploy.model.checkpoint import load_checkpoint, save_authors_layout
from tdt_deploy.model.probe import probe_frames
from tdt_deploy.workflows import compare_engines as compare

QUICK = ["--seconds", "0", "--threads", "1"]


@pytest.fixture(autouse=True)
def quick_pairs_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(compare, "PAIR_S", 0.01)
    monkeypatch.setattr(compare, "SIMULATED_EYES", 1)


def finding():
    [only] = json.loads(Path("c.json").read_text(encoding="utf-8"))["findings"]
    return only


def installation(folder, extra_code="", module="runners/onnxruntime.py"):
    """An interpreter with a copy of the package, whose `module` ends with `extra_code`."""
    package = folder / "source" / "tdt_deploy"
    shutil.copytree(Path(tdt_deploy.__file__).parent, package)
    with (package / module).open("a") as file:
        file.write(extra_code)
    venv.create(folder, symlinks=os.name != "nt")
    paths = sysconfig.get_paths("nt" if os.name == "nt" else "posix_prefix", {"base": folder})
    Path(paths["purelib"], "copy.pth").write_text("\n".join([str(package.parent), *site.getsitepackages()]))
    return Path(paths["scripts"], "python")


def test_a_faster_engine_that_is_worse_is_a_regression(cli, tmp_path):
    engines = toy_engine("base.onnx", (46, 27), work=10), toy_engine("new.onnx", (30, 27))
    arguments = ["--data", write_recording("data"), "--json", "c.json", "--markdown", "c.md"]
    assert (
        "Regression: Mean error changed by +" in cli("compare", *engines, *QUICK, *arguments, code=1).output
    )
    assert finding()["ratio"]["estimate"] < 1 and finding()["loss_px"] > 0.5
    assert (tmp_path / "c.md").read_text(encoding="utf-8").startswith("## tdt-deploy compare: regression")


def test_with_no_data_a_reversed_head_is_a_regression(cli, monkeypatch):
    monkeypatch.setattr(compare, "SIMULATED_EYES", 2)
    monkeypatch.setattr(compare, "FEWEST_PROCESSES", 1)
    tdt_deploy.export("demo", "base.onnx", window=10, calib=probe_frames(10), max_drift=100)
    model = onnx.load("base.onnx")
    for tensor in model.graph.initializer:
        if tensor.dims in ([128, 80], [80]):
            tensor.CopyFrom(from_array(to_array(tensor)[..., ::-1], tensor.name))
    onnx.save(model, "new.onnx")
    output = cli("compare", "base.onnx", "new.onnx", *QUICK, "--json", "c.json", code=1).output
    assert "Regression: On simulated eyes" in output and "does not follow the eye in x." in output
    assert finding()["scored_on"] == "simulated eyes" and finding()["base"]["mean_px"] < 3


def test_data_with_no_labels_is_judged_by_drift(cli, monkeypatch):
    monkeypatch.setattr(compare, "FEWEST_PROCESSES", 1)
    engines = toy_engine("base.onnx", (46, 27)), toy_engine("new.onnx", (43, 23))
    data = write_recording("data", labels="zeros")
    output = cli("compare", *engines, *QUICK, "--data", data, "--json", "c.json", code=1).output
    assert "which has no labels, NEW drifts 5.00 px" in output and finding()["drift_px"] == 5


def test_base_python_runs_the_other_installations_runner(cli, tmp_path, monkeypatch):
    slower = (
        "import time\nOnnxRuntimeRunner.logits = lambda *a: print('noise') or time.sleep(0.01) or "
        "Runner.logits(*a)\n"
    )
    python, engine = installation(tmp_path / "base", slower), toy_engine(tmp_path / "live.onnx", lookahead=0)
    checkout = Path(tdt_deploy.__file__).parents[1]
    monkeypatch.setenv("PYTHONPATH", str(checkout))
    monkeypatch.chdir(checkout)  # neither this nor PYTHONPATH may hide the base's own code
    cli("compare", engine, engine, "--base-python", python, "--threads", 1, "--json", tmp_path / "c.json")
    monkeypatch.chdir(tmp_path)
    assert finding()["base"]["p50_ms"] > 10 > finding()["new"]["p50_ms"]
    assert Path(finding()["base"]["package"]).is_relative_to(tmp_path)


@pytest.mark.parametrize(
    ("log_ratios", "seconds", "code", "pairs"),
    [
        (np.log([1.15, 1.16, 1.14, 9]), 99, 1, 3),
        (np.log([0.98, 1.02, 1.0, 1.0, 9]), 99, 0, 4),
        (np.log([0.9, 1.2, 1.0, 9]), 0, 4, 3),
    ],
)
def test_pairs_are_added_until_the_interval_decides(cli, monkeypatch, log_ratios, seconds, code, pairs):
    class Process(compare.EngineProcess):
        def __init__(self, engine, python):
            self.engine, self._worker = engine, Worker(lambda *step: None)

        def _ask(self, request, kind, progress=None, **arguments):
            return getattr(self._worker, request)(**msgspec.to_builtins(arguments))

        def __exit__(self, *exception):
            pass

    remaining = iter(log_ratios)
    monkeypatch.setattr(compare, "WARM_UP_S", 0)
    monkeypatch.setattr(compare, "EngineProcess", Process)
    monkeypatch.setattr("tdt_deploy.measure.pairs.log_ratio", lambda turns, threads: next(remaining))
    engine = toy_engine("a.onnx")
    cli("compare", engine, engine, "--threads", 1, "--seconds", seconds, "--json", "c.json", code=code)
    assert finding()["ratio"]["processes"] == pairs


def test_an_older_base_gets_only_the_options_that_it_has(tmp_path):
    older = """
_says = Worker.installation
Worker.installation = lambda self: {k: v for k, v in vars(_says(self)).items() if k != "options"}
Worker.load = lambda self, engine, options: sys.exit(f"got {options}")
"""
    python = installation(tmp_path / "base", older, "measure/worker.py")
    with compare.EngineProcess("a.pth", python) as process:
        with pytest.raises(tdt_deploy.BadInput, match="has no --weights"):
            process.load(tdt_deploy.RunOptions(weights="ema"))
        with pytest.raises(tdt_deploy.Unavailable, match=r"got {'threads': 1}"):
            process.load(tdt_deploy.RunOptions(threads=1))


def test_checkpoints_are_read_as_the_flags_say(cli, tmp_path):
    save_authors_layout(load_checkpoint("demo").network, "a.pth")
    torch.save(torch.load("a.pth") | {"extra.weight": torch.ones(1)}, "a.pth")
    sides = "a.pth", toy_engine("live.onnx", lookahead=0)
    assert "--ignore-unknown" in cli("compare", *sides, code=2).output
    assert "BASE has the shape 1×100" in cli("compare", *sides, "--ignore-unknown", code=3).output


def test_engines_of_other_shapes_are_not_comparable(cli):
    output = cli("compare", toy_engine("a.onnx", window=1), toy_engine("b.onnx", lookahead=3), code=3).output
    assert "BASE has the shape 1×1 and NEW live +3" in output


def test_a_base_python_without_the_package_is_named(cli, tmp_path):
    python, engine = installation(tmp_path / "base"), toy_engine("a.onnx")
    shutil.rmtree(tmp_path / "base" / "source")
    assert (
        "No module named 'tdt_deploy"
        in cli("compare", engine, engine, "--base-python", python, code=3).output
    )


@pytest.mark.parametrize(
    ("new", "code", "words"),
    [
        (made_up_results(made_up_result(ms=10.2)), 0, "Accuracy was not compared"),
        (made_up_results(made_up_result("renamed.onnx", 11.5)), 1, "+15.0%"),
        (made_up_results(made_up_result(ms=5, error_px=2.5)), 1, "+0.500 px"),
        (made_up_results(made_up_result(spread=0.2)), 4, "too uncertain"),
        (made_up_results(made_up_result(process_calls=[])), 4, "one process"),
        (made_up_results(made_up_result(threads=4)), 3, "threads"),
        (made_up_results(made_up_result(window=200)), 3, "1×200"),
        (made_up_results(made_up_result(batch=2)), 3, "2×100"),
        (made_up_results(made_up_result(), environment=replace(MACHINE, cpu="Other")), 3, "differ in CPU"),
        (made_up_results(made_up_result(error_px=2), recordings={"7_3": "f00"}), 3, "different recordings"),
        (made_up_results(made_up_result("x"), made_up_result("y")), 3, "no engine name in common"),
        (made_up_results(made_up_result("x", 99), made_up_result()), 0, "x is in only one"),
    ],
)
def test_saved_results(cli, new, code, words):
    storage.write_json("base.json", made_up_results(made_up_result(error_px=2)))
    storage.write_json("new.json", new)
    assert words in cli("compare", "base.json", "new.json", code=code).output


def test_a_saved_run_passes_against_itself(cli):
    storage.write_json("a.json", made_up_results(made_up_result(spread=0.2)))
    assert "Pass" in cli("compare", "a.json", "a.json").output
    assert "needs an accuracy" in cli("compare", "a.json", "a.json", "--max-loss", 0, code=2).output


def test_saved_engines_pair_by_name_and_the_worst_decides(cli):
    storage.write_json("base.json", made_up_results(made_up_result("a", 100), made_up_result("b", 10)))
    storage.write_json("new.json", made_up_results(made_up_result("b", 12), made_up_result("a", 100)))
    output = cli("compare", "base.json", "new.json", code=1).output
    assert "Pass (a)" in output and "Regression (b)" in output


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[:200], "damaged"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "Upgrade"),
        (lambda text: text.replace('"samples": [', '"samples": [1, '), "samples"),
        (lambda text: text.replace("10.0,", "-10.0,"), "not positive"),
        (lambda text: '{"format": 1, "environment": {}, "results": []}', "no engine"),
        (lambda text: '{"format": 1}', "of another kind"),
    ],
)
def test_a_damaged_results_file(cli, tmp_path, damage, words):
    storage.write_json("base.json", made_up_results(made_up_result()))
    (tmp_path / "new.json").write_text(damage((tmp_path / "base.json").read_text()))
    output = cli("compare", "base.json", "new.json", code=2).output
    assert "new.json" in output and words in output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("a.onnx a.json", "Only one of"),
        ("a.json b.json --data data", "nothing is run"),
        ("a.onnx a.onnx --threshold 0.05", "like 5%"),
        ("a.onnx a.onnx --max-loss -1", "not negative"),
        ("a.onnx a.onnx --max-loss 0.1", "Give them with --data"),
        ("a.json b.json --ignore-unknown", "nothing is run"),
        ("a.onnx a.onnx --data data --max-loss 0.1", "needs labelled recordings"),
        ("a.onnx a.onnx --json a.onnx", "also an input"),
        ("a.onnx a.onnx --base-python absent", "Cannot start absent"),
    ],
)
def test_bad_input(cli, arguments, words):
    toy_engine("a.onnx")
    write_recording("data", labels="zeros")
    assert words in cli("compare", *arguments.split(), code=2).output


def test_a_checkpoint_and_its_export_are_of_one_source(small_checkpoint):
    tdt_deploy.export(small_checkpoint, "a.onnx", window=2, calib=probe_frames(2), max_drift=100)
    engines = str(small_checkpoint), "a.onnx", "demo-live"
    checkpoint, exported, other = (Worker(print).load(engine, {}).source for engine in engines)
    assert checkpoint == exported != other


@pytest.mark.parametrize("command", ["compare a.onnx a.onnx", "track data --engine a.onnx -o a.csv"])
def test_a_checkpoints_flags_are_not_ignored_on_an_export(cli, command):
    toy_engine("a.onnx"), write_recording("data")
    assert "Give them to export" in cli(*command.split(), "--without", "mamba", code=2).output
