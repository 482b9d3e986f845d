"""Build a TensorRT engine, and check it: its precisions always, and its answers where it can run."""

import shlex
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from tdt_deploy.convert.engine import Builder, check_builder, run_builder, run_worker
from tdt_deploy.convert.engine_precision import check_precisions, conv_precisions, count_layers
from tdt_deploy.convert.engine_worker import GRAPH_FILE, LOGITS_FILE, PLAN_FILE, probe_logits
from tdt_deploy.decoding import decode
from tdt_deploy.errors import BadInput, CheckFailed, Unavailable
from tdt_deploy.files import PathLike, sha256, write_atomic
from tdt_deploy.manifest import Manifest, Plan, read_graph, write_plan
from tdt_deploy.metrics import drift_px, logit_error
from tdt_deploy.outputs import PLAN, check_artifact, check_file_name
from tdt_deploy.runners.open import open_runner
from tdt_deploy.runtimes import RUNTIMES

# Limits on `logit_error`. Positions would be a poor judge of a probe: on synthetic frames
# two far-apart bins can tie, and rounding then moves the answer by many pixels.
MAX_LOGIT_ERROR = {"fp32": 0.002, "fp16": 0.03, "int8": 0.15}


def build(graph_path: PathLike, output: PathLike, gpu_arch: str | None = None) -> Manifest:
    """Build the ONNX file that `export --runtime tensorrt` wrote into a plan and its sidecar."""
    graph_path, output = Path(graph_path), check_file_name(output)
    if output.suffix.lower() not in PLAN.suffixes:
        raise BadInput(f"The output {output} must end in one of {', '.join(PLAN.suffixes)}.")
    check_artifact(output, [graph_path])
    graph, manifest = read_graph(graph_path)
    if manifest is None:
        raise BadInput(
            f"{graph_path} was not written by tdt-deploy export, so its precision is not known. Export its "
            "checkpoint with --runtime tensorrt, or build it with trtexec: bench and track take such plans."
        )
    if RUNTIMES[manifest.runtime].runs != "plan":
        raise BadInput(
            f"{graph_path} is shaped for {manifest.runtime}, not TensorRT. "
            f"Run: {_export_command(manifest, output, gpu_arch)}"
        )
    plan, manifest = build_plan(graph, manifest, check_builder(gpu_arch), str(graph_path))
    write_plan(output, plan, manifest)
    return manifest


def build_plan(
    graph: onnx.ModelProto, manifest: Manifest, builder: Builder, source: str
) -> tuple[bytes, Manifest]:
    """The plan for a graph that carries `manifest`, and the manifest for its sidecar."""
    with tempfile.TemporaryDirectory(prefix="tdt-deploy-") as name:
        folder = Path(name)
        write_atomic(folder / GRAPH_FILE, graph.SerializeToString())
        if builder.local and (cause := run_worker(folder, "probe")):  # before a build that may take minutes
            raise Unavailable(
                f"ONNX Runtime stopped while running {source}, to check the engine against: {cause}. On a "
                "Jetson, turn on all cores (sudo nvpmodel -m 0). Elsewhere, run tdt-deploy doctor."
            )
        plan, log = run_builder(builder, folder, source, manifest.precision == "int8")
        precisions = conv_precisions(
            log.layers, (node.name for node in graph.graph.node if node.op_type == "Conv")
        )
        check_precisions(precisions, manifest, source, builder.gpu_arch)
        built = Plan(
            sha256(plan),
            builder.module,
            log.version,
            builder.gpu_arch,
            precisions,
            layers=count_layers(log.layers),
        )
        manifest = replace(manifest, plan=built, versions=manifest.versions | {builder.module: log.version})
        if builder.local:
            write_plan(folder / PLAN_FILE, plan, manifest)
            manifest = replace(manifest, plan=replace(built, probe_drift_px=_probe(folder, source)))
    return plan, manifest


def _probe(folder: Path, source: str) -> float:
    """Run the plan on the frames that its graph ran on. Returns the drift between them, in pixels."""
    with open_runner(folder / PLAN_FILE) as engine, np.load(folder / LOGITS_FILE) as stored:
        got, wanted, limit = probe_logits(engine), list(stored.values()), MAX_LOGIT_ERROR[engine.precision]
    error = logit_error(got, wanted)
    if not error <= limit:  # so that NaN fails
        raise CheckFailed(
            f"The engine built from {source} does not match its graph: its logits are off by {error:.1%}, "
            f"past the limit of {limit:.1%}. Try another precision or version."
        )
    return drift_px(*(decode(*logits).xy for logits in (got, wanted)))


def _export_command(manifest: Manifest, output: Path, gpu_arch: str | None) -> str:
    words = ["tdt-deploy", "export", "CHECKPOINT", "-o", str(output), "--precision", manifest.precision]
    if manifest.precision == "int8":
        words += ["--calib", "DATA"]
    words += ["--window", str(manifest.window)]
    if manifest.live:
        words += ["--live", "--lookahead", str(manifest.live.lookahead), "--live-form", manifest.live.form]
    else:
        words += ["--batch", str(manifest.batch)]
    for block in manifest.variant.absent:
        words += ["--without", block]
    if manifest.weights:
        words += ["--weights", manifest.weights]
    if manifest.float_input:
        words.append("--float-input")
    return shlex.join(words + (["--gpu-arch", gpu_arch] if gpu_arch else []))
