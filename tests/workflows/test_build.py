"""Real builds with TensorRT-RTX, which needs no GPU."""

import functools
import itertools
import os
import re
import shlex
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import fake_gpu
import onnx
import pytest
from graphs import converter_of
from seeded import SMALL, seeded, seeded_network

from tdt_deploy import BadInput, CheckFailed, Unavailable, export, load_recipe
from tdt_deploy.convert.engine import Builder, check_builder
from tdt_deploy.manifest import Form, read_plan, sidecar_path
from tdt_deploy.model.checkpoint import load_checkpoint, save_checkpoint
from tdt_deploy.model.probe import probe_frames
from tdt_deploy.runners.open import open_runner
from tdt_deploy.spec import Variant
from tdt_deploy.workflows import build as building
from tdt_deploy.workflows.artifact import Converter
from tdt_deploy.workflows.build import build
from tdt_deploy.workflows.export_options import ExportOptions

pytestmark = pytest.mark.usefixtures("brief")

CONVS = [f"conv{stage}_{kind}" for stage in (1, 2, 3) for kind in ("spatial", "temporal")]
STUDENT = Path(__file__).parents[2] / "students" / "small.toml"
PRECISIONS = ("fp32", "fp16", "int8")
FORMS = list(itertools.product(("3d", "2d"), ("log", "loop"), ("operator", "unrolled")))


def export_graph(checkpoint, path, **options):
    """Seeded weights track nothing, so their drift means nothing."""
    defaults = {"runtime": "tensorrt", "window": 8, "calib": probe_frames(8), "max_drift": 100}
    export(checkpoint, path, **defaults | options)
    return path


def built_precisions(checkpoint, folder, **options):
    graph = export_graph(checkpoint, folder / "a.onnx", **options)
    return build(graph, folder / "a.engine", "sm89").plan.conv_precisions


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    """The same builds and messages on any machine."""
    gpu = fake_gpu.install(monkeypatch, fake_tensorrt=False)
    gpu.failing["cuInit"] = "CUDA_ERROR_NO_DEVICE"
    return gpu


@pytest.fixture(scope="module")
def graph(small_checkpoint, tmp_path_factory):
    return export_graph(small_checkpoint, tmp_path_factory.mktemp("graph") / "a.onnx")


@functools.cache
def papers_network(filter):
    return converter_of(seeded_network(Variant(filter=filter)))


@pytest.fixture(params=["pinned", "oldest"])
def builder_version(request, monkeypatch):
    """The oldest is the `rtx` extra's lower bound. Builds run in a child process, so in any Python."""
    if request.param == "pinned":
        return metadata.version("tensorrt-rtx")
    python, checkout = Path(sys.prefix, "tools", "bin", "python"), Path(__file__).parents[2]
    if not python.exists():
        (pytest.fail if os.environ.get("TDT_REQUIRE_SHARED") else pytest.skip)(
            ".ci/run installs the oldest builder"
        )
    monkeypatch.setattr("tdt_deploy.convert.engine.sys", SimpleNamespace(executable=python, path=[checkout]))
    return re.search(r"tensorrt-rtx>=([\d.]+)", (checkout / "pyproject.toml").read_text())[1]


@pytest.mark.slow
@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_student_builds(tmp_path, builder_version, precision, live):
    if precision == "int8" and builder_version.startswith("1.4"):
        pytest.skip("int8 needs TensorRT-RTX 1.7")
    network = load_checkpoint("demo-live").network if live else seeded(load_recipe(STUDENT).architecture)
    save_checkpoint(network, tmp_path / "a.pth")
    built = built_precisions(tmp_path / "a.pth", tmp_path, precision=precision, live=live)
    assert built == dict.fromkeys(network.architecture.conv_names, precision)


def rejecting(monkeypatch, is_rejected):
    """A TensorRT that cannot parse some graphs. Returns the forms that it is given."""
    tried, make = [], Converter.graph

    def graph(converter, manifest):
        model = make(converter, manifest)
        tried.append(manifest.form)
        if is_rejected(manifest.form):
            next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Unheard"
        return model

    monkeypatch.setattr(Converter, "graph", graph)
    return tried


def test_the_command_writes_a_raw_plan_and_its_sidecar(cli, graph, tmp_path):
    output = cli("build", graph, "-o", tmp_path / "a.engine", "--gpu-arch", "SM_89").output
    plan, manifest = read_plan(tmp_path / "a.engine")
    assert plan.startswith(fake_gpu.HEADER)
    assert (manifest.plan.module, manifest.plan.gpu_arch) == ("tensorrt_rtx", "sm89")
    assert manifest.plan.conv_precisions == dict.fromkeys(CONVS, "fp32")
    assert manifest.plan.probe_drift_px is None and "has not been run" in output
    assert "needs an NVIDIA GPU" in cli("bench", "--engine", tmp_path / "a.engine", code=3).output


def test_float_layers_stay_float_in_an_int8_engine(small_checkpoint, tmp_path):
    found = built_precisions(small_checkpoint, tmp_path, precision="int8", float_layers=("conv2_spatial",))
    assert found == dict.fromkeys(CONVS, "int8") | {"conv2_spatial": "fp32"}


@pytest.mark.slow
@pytest.mark.parametrize("filter", [False, True], ids=["no filter", "filter"])
@pytest.mark.parametrize("live", [False, True], ids=["window", "live"])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_papers_network_builds_on_both_builders(builder_version, precision, live, filter):
    # 100 unrolled steps take most of a build's time, so only fp16 has them here. The README's engine is int8.
    unrolled = not filter and (live or precision == "fp16")
    options = ExportOptions(precision, "tensorrt", live=live, gru=None if unrolled else "operator")
    if precision == "int8" and builder_version.startswith("1.4."):  # it parses them, and has no kernel
        with pytest.raises(Unavailable, match=r"cannot build the int8 convolutions.*tensorrt-rtx>=1\.7"):
            papers_network(filter).make(options, check_builder("sm89"))
        return
    made = papers_network(filter).make(options, check_builder("sm89"))
    plan, steps = made.manifest.plan, 16 if live else 100
    assert (plan.version, made.notes) == (builder_version, ())
    assert plan.conv_precisions == dict.fromkeys(CONVS, precision)
    if unrolled:
        assert plan.layers < steps + 80  # one for each step of the GRU, in both directions


def test_a_form_that_is_rejected_gives_way_to_another(small_checkpoint, monkeypatch):
    tried = rejecting(monkeypatch, lambda form: form.convs == "3d")
    converter = converter_of(load_checkpoint(small_checkpoint).network, calibrated=False)
    made = converter.make(ExportOptions("fp16", "tensorrt", window=4), check_builder("sm89"))
    assert tried == [Form("3d", "log", "unrolled"), made.manifest.form] and made.manifest.form.convs == "2d"
    assert made.manifest.plan.conv_precisions == dict.fromkeys(CONVS, "fp16")
    assert re.match("Built with 2d convs.*because with 3d convs.*Unheard", made.notes[0])


def test_a_form_that_the_user_named_is_never_replaced(small_checkpoint, monkeypatch):
    tried = rejecting(monkeypatch, lambda form: form.convs == "3d")
    converter = converter_of(load_checkpoint(small_checkpoint).network, calibrated=False)
    with pytest.raises(Unavailable, match=r"cannot parse.*Other forms failed too \(1\)"):
        converter.make(
            ExportOptions("fp32", "tensorrt", window=4, convs="3d", scan="log"), check_builder("sm89")
        )
    assert tried == [Form("3d", "log", "unrolled"), Form("3d", "log", "operator")]


def test_a_wrong_precision_gives_way_too_and_export_says_so(cli, small_checkpoint, tmp_path, monkeypatch):
    read_back = iter([lambda layers, names: dict.fromkeys(names, "fp32"), building.conv_precisions])
    monkeypatch.setattr(building, "conv_precisions", lambda *given: next(read_back)(*given))
    output = cli("export", small_checkpoint, "-o", tmp_path / "a.engine", "--precision", "fp16",
                 "--window", 4, "--gpu-arch", "sm89", "--max-drift", 50).output  # fmt: skip
    assert "Built with 2d convs" in output and "is not fp16" in output
    assert read_plan(tmp_path / "a.engine")[1].form == Form("2d", "log", "unrolled")


def test_an_abort_of_onnx_runtime_is_a_message(graph, tmp_path, monkeypatch):
    fake_gpu.install(monkeypatch)
    (tmp_path / "onnxruntime.py").write_text("import os; os.write(2, b'Assertion __n < size()'); os.abort()")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(Unavailable, match=r"ONNX Runtime stopped .*Assertion __n < size.*nvpmodel"):
        build(graph, tmp_path / "a.engine")


@pytest.mark.slow
@pytest.mark.parametrize(("form", "precision"), list(zip(FORMS, itertools.cycle(PRECISIONS[::-1]))))
def test_builds_every_form(small_checkpoint, tmp_path, form, precision):
    options = dict(zip(("convs", "scan", "gru"), form, strict=True))
    found = built_precisions(small_checkpoint, tmp_path, precision=precision, batch=2, **options)
    assert found == dict.fromkeys(CONVS, precision)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "lookahead", "form"),
    [("fp32", 5, "carried"), ("fp16", 0, "carried"), ("int8", 2, "carried"), ("fp16", 1, "sliding")],
)
def test_builds_a_live_step(small_checkpoint, tmp_path, precision, lookahead, form):
    options = {"live": True, "window": 24, "lookahead": lookahead, "live_form": form}
    found = built_precisions(small_checkpoint, tmp_path, precision=precision, **options)
    assert found == dict.fromkeys(CONVS, precision)


@pytest.mark.slow
def test_builds_without_the_optional_blocks(small_checkpoint, tmp_path):
    found = built_precisions(small_checkpoint, tmp_path, precision="int8", without=("mamba", "temporal"))
    assert found == dict.fromkeys(CONVS[::2], "int8")


def test_int8_that_the_builder_ran_as_float_fails_and_keeps_the_old_engine(small_checkpoint, tmp_path):
    """The negative control: with Q/DQ on its weights alone, a convolution is not int8."""
    path = export_graph(small_checkpoint, tmp_path / "a.onnx", precision="int8")
    model = onnx.load(path)
    made_by = {output: node for node in model.graph.node for output in node.output}
    conv = next(node for node in model.graph.node if node.name == "conv2_temporal")
    conv.input[0] = made_by[made_by[conv.input[0]].input[0]].input[0]
    onnx.save(model, path)
    (tmp_path / "a.engine").touch()
    with pytest.raises(CheckFailed, match=r"is not int8: .*conv2_temporal is fp32"):
        build(path, tmp_path / "a.engine", "sm89")
    assert (tmp_path / "a.engine").read_bytes() == b""
    assert not sidecar_path(tmp_path / "a.engine").exists()


def test_the_parsers_error_reaches_the_user(graph, tmp_path):
    model = onnx.load(graph)
    next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Unheard"
    onnx.save(model, tmp_path / "odd.onnx")
    with pytest.raises(
        Unavailable, match=r"tensorrt_rtx 1\.[\d.]+ cannot parse .*odd\.onnx .*Unheard.*Report this"
    ):
        build(tmp_path / "odd.onnx", tmp_path / "a.engine", "sm89")


def test_the_builders_error_reaches_the_user(graph, tmp_path):
    with pytest.raises(Unavailable, match=r"for sm75: .*3D convolution is not supported"):
        build(graph, tmp_path / "a.engine", "sm75")
    assert list(tmp_path.iterdir()) == []


def test_a_builder_that_dies_is_reported(graph, tmp_path, monkeypatch):
    (tmp_path / "tensorrt_rtx.py").write_text("raise SystemExit('libnvinfer is gone')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(Unavailable, match=r"stopped while building .*: libnvinfer is gone"):
        build(graph, tmp_path / "a.engine", "sm89")


def test_probes_the_engine_where_there_is_a_gpu(monkeypatch, graph, tmp_path):
    gpu = fake_gpu.install(monkeypatch)
    gpu.graph = graph.read_bytes()
    assert build(graph, tmp_path / "good.engine").plan.probe_drift_px == 0
    save_checkpoint(seeded_network(widths=SMALL, seed=1), tmp_path / "other.pth")
    gpu.graph = export_graph(tmp_path / "other.pth", tmp_path / "other.onnx").read_bytes()
    with pytest.raises(CheckFailed, match="does not match its graph"):
        build(graph, tmp_path / "bad.engine")
    assert not (tmp_path / "bad.engine").exists()
    assert gpu.leaks() == []


def test_tensorrt_itself_tells_a_truncated_plan_with_no_sidecar(no_gpu, graph, tmp_path):
    build(graph, path := tmp_path / "a.engine", "sm89")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(BadInput, match="truncated or was replaced"):
        open_runner(path)
    sidecar_path(path).unlink()
    no_gpu.failing.clear()
    with pytest.raises(BadInput, match="truncated, or not a plan"):
        open_runner(path)


def test_a_graph_for_another_runtime_gets_an_export_command_that_works(cli, small_checkpoint, tmp_path):
    options = {"runtime": "onnxruntime", "window": 3, "batch": 2, "without": ("mamba",)}
    graph = export_graph(small_checkpoint, tmp_path / "cpu.onnx", **options)
    engine = tmp_path / "it's mine; $HOME.engine"
    message = cli("build", graph, "-o", engine, "--gpu-arch", "sm86", code=2).output
    assert "shaped for onnxruntime" in message
    words = shlex.split(message.partition("Run: tdt-deploy ")[2])
    cli(*(small_checkpoint if word == "CHECKPOINT" else word for word in words), "--max-drift", 99)
    built = read_plan(engine)[1]
    assert (built.window, built.batch, built.variant.mamba, built.plan.gpu_arch) == (3, 2, False, "sm86")


def test_refuses_wrong_files_before_building(graph, tmp_path):
    with pytest.raises(BadInput, match="must end in"):
        build(graph, tmp_path / "a.onnx", "sm89")
    model = onnx.load(graph)
    del model.metadata_props[:]
    onnx.save(model, tmp_path / "theirs.onnx")
    with pytest.raises(BadInput, match="not written by tdt-deploy export"):
        build(tmp_path / "theirs.onnx", tmp_path / "a.engine", "sm89")


@pytest.mark.parametrize(
    ("arch", "kind", "message"),
    [
        (None, Unavailable, "no GPU to build for: cuInit gave .*--gpu-arch"),
        ("sm87", Unavailable, "not sm87.*JetPack"),
        ("ada", BadInput, "not a GPU architecture"),
    ],
)
def test_a_target_that_cannot_be_built_is_refused_at_once(arch, kind, message):
    with pytest.raises(kind, match=message):
        check_builder(arch)


def test_standard_tensorrt_builds_for_its_own_gpu_only(no_gpu, monkeypatch):
    no_gpu.failing.clear()
    assert check_builder(None) == Builder("tensorrt_rtx", "sm89", local=True)
    monkeypatch.setitem(sys.modules, "tensorrt", fake_gpu.real_trt)
    assert check_builder("8.9") == Builder("tensorrt", "sm89", local=True)
    assert check_builder("sm120") == Builder("tensorrt_rtx", "sm120", local=False)
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    with pytest.raises(Unavailable, match=r"for sm120 on a machine without that GPU needs .*\[rtx\]"):
        check_builder("sm120")
