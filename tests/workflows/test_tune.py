from dataclasses import replace

import pytest
from recordings import write_dataset

from tdt_deploy import export, simulate
from tdt_deploy.workflows import tune as tuning


@pytest.fixture(autouse=True)
def one_runtime(monkeypatch):
    monkeypatch.setattr(tuning, "has_runtime", lambda runtime: runtime.name != "openvino")


def test_the_winner_is_written_with_a_recipe_that_makes_it_again(tmp_path, cli, small_checkpoint, brief):
    data = write_dataset(tmp_path / "data", frames=12)
    output = cli("tune", small_checkpoint, "--data", data, "-o", tmp_path / "best.onnx", "--window", 6,
                 "--seconds", 0.05, "--max-loss", 50, "--max-drift", 50).output  # fmt: skip
    assert output.count("\nonnxruntime ") == 10  # three precisions, and the seven other forms of the fastest
    assert "mean error against the labels" in output
    export(small_checkpoint, tmp_path / "again.onnx", recipe=tmp_path / "best.toml", calib=data)
    assert (tmp_path / "again.onnx").read_bytes() == (tmp_path / "best.onnx").read_bytes()


@pytest.mark.slow
def test_the_worst_layer_stays_in_float(tmp_path, small_checkpoint, monkeypatch):
    calibrate_on = tuning.calibrate_on

    def with_one_ruined_range(*arguments):
        calibrated = calibrate_on(*arguments)
        limits = calibrated.ranges.limits | {"conv3_temporal": [1e5] * 32}
        return replace(calibrated, ranges=replace(calibrated.ranges, limits=limits))

    monkeypatch.setattr(tuning, "calibrate_on", with_one_ruined_range)
    data = write_dataset(tmp_path / "data", frames=40, labels=None)
    tuned = tuning.tune(
        small_checkpoint, data, tmp_path / "best.onnx", window=10, seconds=0.05, max_loss=3, max_drift=50
    )
    int8 = {
        t.options.float_layers: t.dropped for t in tuned.trials if t.options.precision == "int8" and t.loss
    }
    assert int8 == {(): "loses more than 3 px", ("conv3_temporal",): ""}
    assert not tuned.reference.labelled and tuned.trials[0].loss.px <= 3


def test_fp16_that_export_would_refuse_cannot_win(tmp_path, small_checkpoint, monkeypatch, brief):
    monkeypatch.setattr("tdt_deploy.workflows.export_check._FP16_LIMIT", 0.1)
    data = write_dataset(tmp_path / "data", frames=12)
    loose = {"max_loss": 50, "max_drift": 50, "convs": "2d", "scan": "log", "gru": "operator"}
    trials = tuning.tune(small_checkpoint, data, tmp_path / "a.onnx", window=6, seconds=0.05, **loose).trials
    assert {t.options.precision for t in trials if "overflow" in t.dropped} == {"fp16"}


def test_a_live_step_is_tuned_as_one(tmp_path, cli, brief):
    [eye] = simulate(tmp_path / "eye", 1, 1, seed=3)
    cli("tune", "demo-live", "--data", eye, "-o", tmp_path / "a.onnx", "--live", "--seconds", 0.05)
    again = export("demo-live", tmp_path / "b.onnx", recipe=tmp_path / "a.toml", calib=eye)
    assert again.manifest.live.form == "causal"
    assert (tmp_path / "b.onnx").read_bytes() == (tmp_path / "a.onnx").read_bytes()


def test_an_engine_needs_a_gpu_to_be_tuned(tmp_path, cli, small_checkpoint, monkeypatch):
    monkeypatch.setattr("tdt_deploy.convert.engine.find_gpu", lambda: "there is none")
    assert (
        "needs a GPU"
        in cli("tune", small_checkpoint, "--data", ".", "-o", tmp_path / "a.engine", code=3).output
    )


def test_the_users_own_recipe_is_not_replaced(tmp_path, cli, small_checkpoint):
    (tmp_path / "cpu.toml").write_text("window = 50\n")
    data = write_dataset(tmp_path / "data", frames=12)
    assert (
        "would replace"
        in cli("tune", small_checkpoint, "--data", data, "-o", tmp_path / "cpu.onnx", code=2).output
    )
    assert (tmp_path / "cpu.toml").read_text() == "window = 50\n"
