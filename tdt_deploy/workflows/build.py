"""Build a TensorRT engine, and check it: its precisions always, and its answers where it can run."""

import shlex
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np

from tdt_deploy.convert.engine import check_builder, run_builder
from tdt_deploy.convert.engine_precision import check_precisions, conv_precisions
from tdt_deploy.convert.engine_worker import GRAPH_FILE, PLAN_FILE
from tdt_deploy.errors import BadInput, CheckFailed
from tdt_deploy.extras import require
from tdt_deploy.files import PathLike, sha256, write_atomic
from tdt_deploy.manifest import PLAN_SUFFIXES, Manifest, Plan, read_graph, write_plan
from tdt_deploy.metrics import drift_px, logit_error
from tdt_deploy.model.probe import probe_frames
from tdt_deploy.outputs import check_artifact, check_file_name
from tdt_deploy.runners.base import Runner, decode
from tdt_deploy.runners.open import open_runner
from tdt_deploy.spec import Block

# Limits on `logit_error`. Positions would be a poor judge of a probe: on synthetic frames
# two far-apart bins can tie, and rounding then moves the answer by many pixels.
MAX_LOGIT_ERROR = {"fp32": 0.002, "fp16": 0.03, "int8": 0.15}
_LIVE_PROBE_STEPS = 24


def build(graph_path: PathLike, output: PathLike, gpu_arch: str | None = None) -> Manifest:
    """Build the ONNX file that `export --runtime tensorrt` wrote into a plan and its sidecar."""
    graph_path, output = Path(graph_path), check_file_name(output)
    if output.suffix.lower() not in PLAN_SUFFIXES:
        raise BadInput(f"The output {output} must end in one of {', '.join(PLAN_SUFFIXES)}.")
    check_artifact(output, [graph_path])
    graph, manifest = read_graph(graph_path)
    if manifest is None:
        raise BadInput(
            f"{graph_path} was not written by tdt-deploy export, so its precision is not known. Export its "
            "checkpoint with --runtime tensorrt, or build it with trtexec: bench and track take such plans."
        )
    if manifest.runtime != "tensorrt":
        raise BadInput(
            f"{graph_path} is shaped for {manifest.runtime}, not TensorRT. "
            f"Run: {_export_command(manifest, output, gpu_arch)}"
        )
    plan, manifest = build_plan(graph.SerializeToString(), manifest, gpu_arch, str(graph_path))
    write_plan(output, plan, manifest)
    return manifest


def build_plan(
    graph: bytes, manifest: Manifest, gpu_arch: str | None, source: str = "the graph"
) -> tuple[bytes, Manifest]:
    """The plan for a graph that carries `manifest`, and the manifest for its sidecar."""
    builder = check_builder(gpu_arch)
    if builder.local:  # before a build that may take minutes
        require("onnxruntime", "Checking a new engine against its graph")
    with tempfile.TemporaryDirectory(prefix="tdt-deploy-") as name:
        folder = Path(name)
        write_atomic(folder / GRAPH_FILE, graph)
        plan, report = run_builder(builder, folder, source)
        precisions = conv_precisions(report.layers, manifest)
        check_precisions(precisions, manifest, source, builder.gpu_arch)
        built = Plan(sha256(plan), builder.module, report.version, builder.gpu_arch, precisions)
        manifest = replace(
            manifest, plan=built, versions=manifest.versions | {builder.module: report.version}
        )
        if builder.local:
            write_plan(folder / PLAN_FILE, plan, manifest)
            manifest = replace(manifest, plan=replace(built, probe_drift_px=_probe(folder, source)))
    return plan, manifest


def _probe(folder: Path, source: str) -> float:
    """Run the plan and its graph on the same frames. Returns the drift between them, in pixels."""
    with (
        open_runner(folder / PLAN_FILE) as engine,
        open_runner(f"onnxruntime:{folder / GRAPH_FILE}") as graph,
    ):
        got, wanted = _probe_logits(engine), _probe_logits(graph)
        limit = MAX_LOGIT_ERROR[engine.precision]
    error = logit_error(got, wanted)
    if not error <= limit:  # so that NaN fails
        raise CheckFailed(
            f"The engine built from {source} does not match its graph: its logits are off by {error:.1%}, "
            f"past the limit of {limit:.1%}. No engine was written. Try another precision or version."
        )
    return drift_px(*(decode(*logits).xy.reshape(-1, 2) for logits in (got, wanted)))


def _probe_logits(runner: Runner) -> list[np.ndarray]:
    calls = 1 if runner.lookahead is None else runner.lookahead + _LIVE_PROBE_STEPS
    frames = probe_frames(calls * runner.batch * runner.window, runner.representation)
    steps = [runner.logits(call) for call in frames.reshape(calls, *runner.signature.frames.shape)]
    return [np.concatenate(head, axis=1) for head in zip(*steps[runner.lookahead or 0 :], strict=True)]


def _export_command(manifest: Manifest, output: Path, gpu_arch: str | None) -> str:
    words = ["tdt-deploy", "export", "CHECKPOINT", "-o", str(output), "--precision", manifest.precision]
    if manifest.precision == "int8":
        words += ["--calib", "DATA"]
    words += ["--window", str(manifest.window)]
    if manifest.lookahead is None:
        words += ["--batch", str(manifest.batch)]
    else:
        words += ["--live", "--lookahead", str(manifest.lookahead), "--live-form", manifest.form.scan]
    for block in get_args(Block):
        if not getattr(manifest.variant, block):
            words += ["--without", block]
    return shlex.join(words + (["--gpu-arch", gpu_arch] if gpu_arch else []))
