import hashlib
import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from google.protobuf import text_format
from recordings import write_dataset
from seeded import SMALL, seeded_network
from tritonclient.grpc import model_config_pb2

from tdt_deploy import BadInput, CheckFailed, export, storage
from tdt_deploy.convert.network_graph import network_graph
from tdt_deploy.manifest import read_graph
from tdt_deploy.model.checkpoint import load_checkpoint, save_checkpoint
from tdt_deploy.model.probe import probe_frames
from tdt_deploy.model.weights import Weights
from tdt_deploy.runners.onnxruntime import OnnxRuntimeRunner
from tdt_deploy.spec import Variant
from tdt_deploy.workflows.export_options import ExportOptions, manifest_for, read_options

QUICK = {"window": 10, "calib": probe_frames(20)}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), frames=20)


def test_the_file_runs_on_plain_onnx_runtime_and_describes_itself(tmp_path, cli, small_checkpoint, data):
    output = cli("export", small_checkpoint, "-o", tmp_path / "a.onnx", "--window", 5, "--batch", 2,
                 "--precision", "int8", "--calib", data, "--max-drift", 50).output  # fmt: skip
    assert "px from PyTorch, on " in output
    assert "frames of movement in the calibration data and simulated eyes" in output
    assert [path.name for path in tmp_path.iterdir()] == ["a.onnx"]
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    results = session.run(None, {"frames": np.zeros((2, 5, 2, 60, 80), np.uint8)})
    shapes = {
        tensor.name: result.shape for tensor, result in zip(session.get_outputs(), results, strict=True)
    }
    assert shapes == {"logits_x": (2, 5, 80), "logits_y": (2, 5, 60), "xy": (2, 5, 2), "confidence": (2, 5)}
    manifest = json.loads(session.get_modelmeta().custom_metadata_map["tdt_deploy.manifest"])
    assert manifest["checkpoint_sha256"] == hashlib.sha256(small_checkpoint.read_bytes()).hexdigest()
    assert [source["name"] for source in manifest["calibration"]["recordings"]] == ["1_1", "2_1"]
    assert "frames uint8 (2, 5, 2, 60, 80)" in cli("inspect", tmp_path / "a.onnx").output


@pytest.mark.parametrize("options", [{}, {"live": True, "window": 20}, {"live": True, "lookahead": 2}])
def test_the_check_catches_a_wrong_graph_and_keeps_the_old_file(
    tmp_path, small_checkpoint, monkeypatch, options
):
    assert export(small_checkpoint, tmp_path / "a.onnx", **QUICK | options).manifest.drift.mean_px == 0
    old, fold = (tmp_path / "a.onnx").read_bytes(), Weights.convs
    monkeypatch.setattr(Weights, "convs", lambda net: [replace(c, weight=-c.weight) for c in fold(net)])
    with pytest.raises(CheckFailed, match=r"drifts .* past --max-drift 0\.25"):
        export(small_checkpoint, tmp_path / "a.onnx", **QUICK | options)
    assert (tmp_path / "a.onnx").read_bytes() == old


def test_drift_past_the_limit_exits_1_with_no_file(tmp_path, cli, small_checkpoint, data):
    cli("export", small_checkpoint, "-o", tmp_path / "a.onnx", "--window", 20, "--precision", "int8",
        "--runtime", "tensorrt", "--calib", data, "--max-drift", 0, code=1)  # fmt: skip
    assert not list(tmp_path.iterdir())


def test_fp16_refuses_activations_near_its_overflow(tmp_path):
    network = seeded_network(widths=SMALL)
    with torch.no_grad():
        network.conv_blocks[-1].norm.weight *= 1e4  # the layer norm hides it from the logits
    save_checkpoint(network, tmp_path / "hot.pth")
    with pytest.raises(CheckFailed, match="overflow"):
        export(tmp_path / "hot.pth", tmp_path / "a.onnx", precision="fp16", **QUICK)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-o a.onnx --precision int8", "int8 needs calibration"),
        ("-o a.onnx --precision int8 --calib nowhere", "nowhere does not exist"),
        ("-o a.onnx --calib nowhere.json", "nowhere.json does not exist"),
        ("-o a.onnx --calib r.json --split list.txt", "finished ranges"),
        ("-o a.txt", "must end in .onnx or .engine"),
        ("", "Name the output"),
        ("-o a.engine --runtime openvino", "which openvino cannot run"),
        ("-o a.onnx --gpu-arch sm89", "--gpu-arch belongs"),
        ("-o a.onnx --window 0", "outside the limits"),
        ("-o a.onnx --window 1000000000", "outside the limits"),
        ("-o a.onnx --window 2000 --batch 64", "frames a call"),
        ("-o a.onnx --max-drift nan", "max_drift"),
        ("-o a.onnx --lookahead 3", "Add --live"),
        ("-o a.onnx --live --batch 2", "one frame of one stream"),
        ("-o a.onnx --live --lookahead 100", "from 0 to 99"),
        ("-o a.onnx --live --window 12 --live-form carried", "carried form needs"),
        ("-o a.onnx --float-layer conv1_spacial", "Did you mean 'conv1_spatial'"),
        ("-o a.onnx --recipe rtx409", "Did you mean 'rtx4090'"),
        ("--triton-repository models --runtime openvino", "serves an .engine"),
    ],
)
def test_bad_options(tmp_path, cli, small_checkpoint, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert message in cli("export", small_checkpoint, *arguments.split(), code=2).output
    assert not list(tmp_path.iterdir())


def test_a_filter_ties_the_window_until_it_is_dropped(tmp_path):
    save_checkpoint(seeded_network(Variant(filter=True), SMALL), tmp_path / "a.pth")
    with pytest.raises(BadInput, match="--window 100"):
        export(tmp_path / "a.pth", tmp_path / "a.onnx", **QUICK)
    dropped = export(tmp_path / "a.pth", tmp_path / "a.onnx", without=["filter"], max_drift=99, **QUICK)
    assert not dropped.manifest.variant.filter


@pytest.mark.parametrize("shape", [{}, {"live": True, "window": 20, "lookahead": 2}])
@pytest.mark.parametrize("block", ["filter", "mamba", "temporal"])
def test_a_trained_block_that_is_dropped_is_named_and_its_loss_measured(tmp_path, cli, block, shape):
    save_checkpoint(seeded_network(Variant(filter=block == "filter"), SMALL), tmp_path / "a.pth")
    options = QUICK | shape | {"without": [block]}
    with pytest.raises(CheckFailed, match=f"lacks the trained {block} block: leave out --without"):
        export(tmp_path / "a.pth", tmp_path / "a.onnx", **options)
    exported = export(tmp_path / "a.pth", tmp_path / "a.onnx", max_drift=99, **options)
    assert exported.manifest.drift.mean_px > 0.25 and f"the trained {block} block" in exported.notes[0]
    shown = cli("inspect", tmp_path / "a.onnx").output
    assert f"the trained {block} block" in shown and "from the whole network" in shown


def test_ignored_tensors_are_named_in_the_output_and_the_manifest(tmp_path, cli, small_checkpoint):
    stored = torch.load(small_checkpoint)
    stored["state_dict"]["attention.weight"] = torch.ones(2, 2)
    torch.save(stored, tmp_path / "a.pth")
    output = cli(
        "export", tmp_path / "a.pth", "-o", tmp_path / "a.onnx", "--ignore-unknown", "--window", 5
    ).output
    assert "attention.weight" in output
    assert read_graph(tmp_path / "a.onnx")[1].dropped == ("attention.weight",)


def test_the_manifest_holds_what_shaped_the_graph(tmp_path, small_checkpoint):
    options = {"float_input": True, "live": True, "lookahead": 2, "gru": "unrolled"}
    export(small_checkpoint, tmp_path / "a.onnx", **QUICK | options)
    graph, manifest = read_graph(tmp_path / "a.onnx")
    again = network_graph(load_checkpoint(small_checkpoint).network.weights(), manifest)
    assert again == graph


def test_a_large_batch_is_checked_a_few_windows_at_a_time(tmp_path, small_checkpoint, monkeypatch):
    batches, execute = [], OnnxRuntimeRunner._execute
    monkeypatch.setattr(
        OnnxRuntimeRunner, "_execute", lambda r, x, y: batches.append(len(x)) or execute(r, x, y)
    )
    assert (
        export(
            small_checkpoint, tmp_path / "a.onnx", window=200, batch=64, calib=probe_frames(20)
        ).manifest.batch
        == 64
    )
    assert batches == [2]


def test_ranges_are_tied_to_their_checkpoint(tmp_path, cli, small_checkpoint, data):
    cli("calibrate", small_checkpoint, "--data", data, "-o", tmp_path / "r.json")
    save_checkpoint(seeded_network(widths=SMALL, seed=1), tmp_path / "other.pth")
    options = {"precision": "int8", "calib": tmp_path / "r.json"}
    with pytest.raises(BadInput, match="another checkpoint"):
        export(tmp_path / "other.pth", tmp_path / "a.onnx", **options)
    with pytest.raises(BadInput, match="--without"):
        export(small_checkpoint, tmp_path / "a.onnx", without=["temporal"], **options)


def test_the_output_cannot_be_the_checkpoint(tmp_path, small_checkpoint):
    (tmp_path / "a.onnx").write_bytes(small_checkpoint.read_bytes())
    with pytest.raises(BadInput, match="also an input"):
        export(tmp_path / "a.onnx", tmp_path / "a.onnx")


def test_recordings_named_like_a_bundled_recipe_lie_beside_the_recipe(tmp_path):
    (tmp_path / "r.toml").write_text('calib = "quick"\ncalib_recipe = "quick"\n')
    options = read_options(tmp_path / "r.toml", {})
    assert (options.calib, options.calib_recipe) == (str(tmp_path / "quick"), "quick")


def test_flags_override_a_recipe_whose_paths_start_from_its_folder(tmp_path, cli, small_checkpoint):
    write_dataset(tmp_path / "eyes", frames=10)
    (tmp_path / "list.txt").write_text("2_1\n")
    recipe = 'precision = "int8"\nwindow = 7\nbatch = 2\ncalib = "eyes"\nsplit = "list.txt"\nmax_drift = 99\n'
    (tmp_path / "r.toml").write_bytes(b"\xef\xbb\xbf" + recipe.replace("\n", "\r\n").encode())
    cli("export", small_checkpoint, "-o", tmp_path / "a.onnx", "--recipe", tmp_path / "r.toml", "--window", 5)
    manifest = read_graph(tmp_path / "a.onnx")[1]
    assert (manifest.precision, manifest.window, manifest.batch) == ("int8", 5, 2)
    assert [source.name for source in manifest.calibration.recordings] == ["2_1"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max-drift = 1", "Did you mean 'max_drift'"),
        ('window = "wide"', r"\$\.window"),
        ("window = = 1", "not valid TOML"),
    ],
)
def test_bad_recipes(tmp_path, text, message):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(BadInput, match=message):
        read_options(tmp_path / "r.toml", {})


def test_bundled_recipes_are_valid_and_options_survive_a_recipe(tmp_path, small_checkpoint):
    names, loaded = storage.bundled_recipes("export"), load_checkpoint(small_checkpoint)
    assert {"cpu", "rtx4090", "jetson-orin", "live"} <= set(names)
    for options in [
        *(read_options(name, {}) for name in names),
        ExportOptions(without=("mamba",), runtime="openvino", max_drift=float("inf")),
    ]:
        assert (
            manifest_for(loaded.network.architecture, loaded.origin, options).precision == options.precision
        )
        (tmp_path / "r.toml").write_text(options.to_toml())
        assert read_options(tmp_path / "r.toml", {}) == options


@pytest.mark.parametrize("live", [False, True])
def test_triton_repository_fits_the_servers_schema(tmp_path, small_checkpoint, live):
    for _ in range(2):  # the second export replaces the model
        export(small_checkpoint, triton_repository=tmp_path, live=live, **QUICK)
    config = text_format.Parse(
        (tmp_path / "tdtracker/config.pbtxt").read_text(), model_config_pb2.ModelConfig()
    )
    session = onnxruntime.InferenceSession(tmp_path / "tdtracker/1/model.onnx")
    states = config.sequence_batching.state
    declared = {t.name: t.dims for t in [*config.input, *config.output]}
    declared |= {name: state.dims for state in states for name in (state.input_name, state.output_name)}
    assert declared == {tensor.name: tensor.shape for tensor in session.get_inputs() + session.get_outputs()}
    assert (config.platform, bool(states)) == ("onnxruntime_onnx", live)
    assert config.input[0].data_type == model_config_pb2.TYPE_UINT8
    with pytest.raises(BadInput, match=r"another config\.pbtxt"):
        export(small_checkpoint, triton_repository=tmp_path, live=not live, **QUICK)


def test_running_an_export_and_showing_help_import_no_torch(tmp_path, small_checkpoint, data):
    export(small_checkpoint, tmp_path / "a.onnx", **QUICK)
    script = """
import sys
from tdt_deploy.cli import main
main(["--help"], standalone_mode=False)
assert not {"numpy", "torch", "rich"} & set(sys.modules)
main(["inspect", "a.onnx"], standalone_mode=False)
main(["track", sys.argv[1], "--engine", "a.onnx", "-o", "a.csv"], standalone_mode=False)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, data], cwd=tmp_path, check=True)
    assert len((tmp_path / "a.csv").read_text().splitlines()) == 41


@pytest.mark.parametrize("frames", [probe_frames(4)[None], probe_frames(4) / 15, probe_frames(0)])
def test_frames_to_calibrate_on_are_checked(tmp_path, small_checkpoint, frames):
    with pytest.raises(BadInput, match=r"each uint8 \(2, 60, 80\)"):
        export(small_checkpoint, tmp_path / "a.onnx", calib=frames)


def test_a_state_as_wide_as_a_head_is_not_taken_for_one(tmp_path):
    save_checkpoint(seeded_network(widths=replace(SMALL, gru=80)), tmp_path / "a.pth")
    exported = export(tmp_path / "a.pth", tmp_path / "a.onnx", live=True, window=20, calib=probe_frames(5))
    assert exported.manifest.drift.mean_px == 0


def test_latin_1_names_work_throughout(tmp_path, cli, small_checkpoint):
    name = os.fsdecode(b"caf\xe9")
    data = write_dataset(tmp_path / "data", names=[name], frames=10)
    cli("calibrate", small_checkpoint, "--data", data, "-o", tmp_path / "r.json")
    cli("export", small_checkpoint, "-o", tmp_path / f"{name}.onnx", "--window", 5, "--calib", data)
    cli("track", data, "--engine", tmp_path / f"{name}.onnx", "-o", tmp_path / "a.csv")
    assert "caf\\udce9" in cli("inspect", tmp_path / "r.json").output


def test_inspect_describes_a_recording_and_a_folder(cli, data):
    assert "20 of 10 ms" in cli("inspect", data / "1_1" / "1_1.h5").output
    assert "2 recordings, 40 frames" in cli("inspect", data).output
