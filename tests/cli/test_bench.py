import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from recordings import pupil_path, write_dataset, write_recording
from toy_engines import toy_engine

import tdt_deploy
from tdt_deploy.manifest import read_graph
from tdt_deploy.measure.results import read_results
from tdt_deploy.model.probe import probe_frames

QUICK = ["--seconds", "0.01", "--processes", "1", "--threads", "1"]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def errors_px(xy, *seeds, skip=0):
    return np.hypot(*(np.concatenate([pupil_path(30, seed)[skip:] for seed in seeds]) / 8 - xy).T)


def test_latency_accuracy_and_drift(cli, tmp_path):
    write_dataset("data", ["1_1", "2_1"])
    write_recording("data", "3_1", seed=2, labels="zeros")
    toy_engine("slow.onnx", (40, 20), work=20)
    toy_engine(
        "fast.onnx", (43, 24), window=4, batch=2, calibrated_on=tdt_deploy.Data("data/2_1").recordings()
    )
    engines = ["--engine", "slow.onnx", "--engine", "fast.onnx", "--data", "data", "--sensor", "640x480"]
    output = cli(
        "bench", *engines, *QUICK, "--processes", 2, "--json", "r.json", "--benchmark-json", "b.json"
    ).output

    saved = json.loads((tmp_path / "r.json").read_text())
    slow, fast = saved["results"]
    assert [fast[key] for key in ("engine", "runtime", "device", "window", "batch", "threads")] == [
        "fast.onnx",
        "onnxruntime",
        "cpu",
        4,
        2,
        1,
    ]
    assert fast["accuracy"]["frames"] == 60
    assert fast["accuracy"]["mean_px"] == pytest.approx(errors_px((43, 24), 0, 1).mean())
    assert slow["accuracy"]["p10"] == (errors_px((40, 20), 0, 1) < 10).mean()
    assert slow["accuracy_by_recording"]["2_1"]["mean_px"] == pytest.approx(errors_px((40, 20), 1).mean())
    assert (slow["drift_px"], fast["drift_px"]) == (0, 5)
    assert fast["latency_ms"]["p50"] == pytest.approx(np.median(fast["latency_ms"]["samples"]), abs=1e-5)
    assert fast["frame_ms"] == fast["latency_ms"]["p50"] / 8
    assert fast["speedup"] == pytest.approx(slow["frame_ms"] / fast["frame_ms"]) and fast["speedup"] > 1
    assert len(read_results("r.json").results[1].process_medians_ms()) == 2
    assert json.loads((tmp_path / "b.json").read_text())[0]["value"] == slow["latency_ms"]["p50"]
    for words in (
        "fast.onnx: It was calibrated on 2_1",
        "or only zeros): 3_1",
        "1.79 ms is a reference",
        "the speed-up is per frame",
        "- fast.onnx was calibrated on recordings that it was scored on",
    ):
        assert words in output
    assert shlex.split(saved["command"])[2:10] == engines


def test_zero_labels_are_no_truth_and_onnx_needs_no_torch(tmp_path):
    write_dataset("data", labels="zeros")
    (tmp_path / "blocked").mkdir()
    (tmp_path / "blocked" / "torch.py").write_text("raise SystemExit('torch was imported')")
    engines = ["--engine", toy_engine("a.onnx"), "--engine", toy_engine("b.onnx", (41, 20))]
    script = "import sys; sys.path.insert(0, 'blocked'); import tdt_deploy.__main__"
    command = [sys.executable, "-c", script, "bench", *engines, "--data", "data", *QUICK, "--json", "r.json"]
    assert "has no truth" in subprocess.check_output(command, encoding="utf-8")
    assert [(r.accuracy, r.drift_px) for r in read_results("r.json").results] == [(None, 0), (None, 1)]


def test_a_checkpoint_takes_the_others_shape_and_keeps_its_memory_to_itself(small_checkpoint):
    results = tdt_deploy.bench(
        [small_checkpoint, toy_engine("a.onnx", window=3, batch=2)],
        seconds=0.01,
        without=["mamba"],
        processes=1,
        threads=1,
    )
    eager, toy = results.results
    assert (eager.runtime, eager.window, eager.batch, eager.drift_px) == ("pytorch", 3, 2, None)
    assert "--without mamba" in results.command
    assert eager.load_s > 0 and toy.load_s > 0
    if sys.platform == "linux":
        assert toy.peak_memory_mib < eager.peak_memory_mib - 50


def test_a_live_engine_is_scored_twice_and_replayed(cli):
    write_recording("data")
    engines = [
        "--engine",
        toy_engine("window.onnx", work=5),
        "--engine",
        toy_engine("live.onnx", lookahead=4),
    ]
    output = cli(
        "bench", *engines, "--data", "data", "--paced", "--profile", *QUICK, "--json", "r.json"
    ).output
    window, live = read_results("r.json").results
    assert live.accuracy.mean_px == pytest.approx(errors_px((40, 20), 0).mean())
    assert live.accuracy_on_arrival.mean_px == pytest.approx(errors_px((40, 20), 0, skip=4).mean())
    assert list(live.tick_ms) == ["framing", "network", "decoding"]
    parts_ms = np.sum([part.samples for part in live.tick_ms.values()], axis=0)
    assert (parts_ms <= live.latency_ms.samples).all() and live.tick_ms["network"].p50 > 0
    assert live.speedup == window.latency_ms.p50 / live.latency_ms.p50
    assert (live.paced.ticks, window.paced, window.accuracy_on_arrival) == (30, None, None)
    assert "on arrival" in output and "missed" in output and "1.79" not in output
    assert 0 < live.paced.core_share < 1.1
    assert live.speedup_interval[0] <= live.speedup <= live.speedup_interval[1]
    assert (live.postprocessed.jitter_px, live.postprocessed.lag_frames) == (None, None)  # it never moves
    names = [layer.name for layer in live.profile.layers]
    assert (names[0], names[-2:]) == (
        "framing",
        ["call overhead", "decoding"],
    ) and "Layers of live.onnx" in output


def test_what_users_get_is_measured_beside_the_networks_own(cli, tmp_path):
    tdt_deploy.simulate("data", recordings=1, seconds=1, seed=3)
    tdt_deploy.export("demo", "a.onnx", window=50, calib=probe_frames(50), max_drift=100)
    (tmp_path / "budget.toml").write_text("[[limit]]\nmax_jitter_px = 0.01\nmin_valid = 0.5")
    data = tdt_deploy.Data("data/event_data/train/3_1")
    arguments = ["--data", data.path, "--budget", "budget.toml", "--json", "r.json"]
    assert (
        "needs jitter_px at most 0.01"
        in cli("bench", "--engine", "a.onnx", *QUICK, *arguments, code=1).output
    )
    [result], [recording] = read_results("r.json").results, data.recordings()
    with tdt_deploy.Tracker.open("a.onnx", tdt_deploy.RunOptions(threads=1)) as tracker:
        own, given = (tracker.track(recording, postprocess).xy for postprocess in (False, True))
    assert result.accuracy.mean_px == pytest.approx(np.hypot(*(own - recording.truth().xy).T).mean())
    assert result.postprocessed.mean_px == pytest.approx(np.hypot(*(given - recording.truth().xy).T).mean())
    assert result.postprocessed.jitter_px < result.postprocessed.network_jitter_px


@pytest.mark.parametrize(
    ("limit", "code", "words"),
    [
        ("max_mean_px = 50", 0, "met"),
        ("max_mean_px = 0.5", 1, "a.onnx needs mean_px at most 0.5"),
        ('hardware = "Abacus"\nmax_p50_ms = 1.79', 3, "nothing was checked"),
    ],
)
def test_a_budget_sets_the_exit_code_and_results_are_kept(cli, tmp_path, limit, code, words):
    (tmp_path / "budget.toml").write_text(f"[[limit]]\n{limit}")
    arguments = [
        "--engine",
        toy_engine("a.onnx"),
        "--data",
        write_recording("data"),
        "--budget",
        "budget.toml",
    ]
    assert words in cli("bench", *arguments, *QUICK, "--json", "r.json", code=code).output
    assert len(read_results("r.json").budget) == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--engine absent.onnx --json r.json", "absent.onnx does not exist"),
        ("--json a.onnx", "also an input"),
        ("--data data --html data/1_1/label.txt", "also an input"),
        ("--json r.json --html ./r.json", "Two outputs"),
        ("--seconds nan", "outside the limits"),
        ("--device cuda", "uses the cpu device"),
        ("--window 0", "--window is 0"),
        ("--window 50", "none has that window"),
        ("--paced", "Give one with --data"),
        ("--paced --data data", "none is given"),
        ("--worst-frames 3 --html r.html", "needs --html and --data"),
        ("--lookahead 0,3", "not a checkpoint"),
        ("--lookahead three", "like 0,3,10"),
    ],
)
def test_bad_input(cli, tmp_path, arguments, words):
    write_recording("data")
    assert words in cli("bench", "--engine", toy_engine("a.onnx"), *arguments.split(), code=2).output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.onnx", "data"]


@pytest.mark.parametrize("asked", [True, False], ids=["by the flag", "by another engine"])
def test_live_forms_look_back_over_the_checkpoints_window(small_checkpoint, monkeypatch, asked, brief):
    def measure(paths, *_):
        raise SystemExit(read_graph(Path(paths[-1]))[1].window)

    monkeypatch.setattr("tdt_deploy.workflows.bench.measure_engines", measure)
    others, window = ([], 12) if asked else ([toy_engine("a.onnx", window=12)], None)
    with pytest.raises(SystemExit, match=r"^12$"):
        tdt_deploy.bench([small_checkpoint, *others], window=window, lookahead=[0], threads=1)


def test_names_that_fit_no_encoding(tmp_path):
    latin, wide = os.fsdecode(b"caf\xe9"), "眼"
    write_dataset(latin, ["1_1", wide + latin])
    engine = toy_engine(f"{wide}.onnx")
    outputs = {
        "--json": "r.json",
        "--html": "r.html",
        "--markdown": f"{latin}.md",
        "--benchmark-json": "b.json",
    }
    command = [sys.executable, "-m", "tdt_deploy", "bench", "--engine", engine, "--data", latin, *QUICK]
    done = subprocess.run(
        [*command, *sum(outputs.items(), ())],
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
    )
    assert done.returncode == 0, done.stderr
    assert rb"\u773ccaf\udce9" in done.stdout
    assert r"眼caf\udce9" in read_results("r.json").recordings
    assert all("眼.onnx" in Path(path).read_text(encoding="utf-8") for path in outputs.values())


@pytest.mark.slow
def test_one_command_plots_error_against_lookahead(cli, tmp_path, small_checkpoint, brief):
    arguments = ["--lookahead", "2,0", "--data", write_recording("data"), "--window", 10, *QUICK]
    cli("bench", "--engine", small_checkpoint, *arguments, "--json", "r.json", "--html", "r.html")
    assert [result.lookahead for result in read_results("r.json").results] == [None, 0, 2]
    assert "error against lookahead" in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_data_that_cannot_be_replayed_is_refused_before_any_engine_loads(cli):
    with h5py.File("seet.h5", "w") as file:
        file["events"] = [[200, 230, 170, 1], [5000, 10, 10, 0]]
        file["frame_ts"] = [100, 4500, 8900]
    Path("broken.onnx").write_text("not a graph")
    assert (
        "cannot be replayed"
        in cli("bench", "--engine", "broken.onnx", "--data", "seet.h5", "--paced", code=2).output
    )
