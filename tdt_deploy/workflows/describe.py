"""What a checkpoint, an artifact or a ranges file is, as rows of text."""

from dataclasses import asdict
from pathlib import Path

from tdt_deploy.files import PathLike, sha256
from tdt_deploy.manifest import Calibration, Manifest, read_graph, read_plan
from tdt_deploy.runners.open import kind_of
from tdt_deploy.runners.signature import graph_tensors
from tdt_deploy.spec import FILTER_WINDOW, CheckpointOptions

Rows = list[tuple[str, str]]


def describe_file(name: PathLike, options: CheckpointOptions) -> Rows:
    """Needs no GPU, and torch only for a checkpoint or ranges."""
    path = Path(name)
    if path.suffix.lower() == ".json":
        return _ranges_rows(path)
    if kind_of(path) == "checkpoint":
        return _checkpoint_rows(name, options)
    if kind_of(path) == "plan":
        plan, manifest = read_plan(path)
        kind = "TensorRT plan" if manifest else "named as a plan; only loading it on a GPU can tell more"
        rows = [("kind", kind), ("SHA-256", sha256(plan))]
    else:
        graph, manifest = read_graph(path)
        inputs, outputs = graph_tensors(graph)
        rows = [("kind", f"ONNX graph of {len(graph.graph.node)} nodes")]
        rows += [("input", str(tensor)) for tensor in inputs] + [
            ("output", str(tensor)) for tensor in outputs
        ]
    rows.append(("size", f"{path.stat().st_size / 1e6:.1f} MB"))
    if manifest is None:
        return [*rows, ("manifest", "none")]
    versions = ", ".join(f"{tool} {version}" for tool, version in manifest.versions.items())
    return [
        *rows,
        *manifest_rows(manifest),
        ("checkpoint", manifest.checkpoint_sha256),
        ("made with", versions),
    ]


def manifest_rows(manifest: Manifest) -> Rows:
    shape = f"windows of {manifest.window} frames, batch {manifest.batch}"
    if manifest.lookahead is not None:
        shape = f"live step over the last {manifest.window} frames, lookahead {manifest.lookahead}"
    kept = f", with {', '.join(manifest.float_layers)} in float" if manifest.float_layers else ""
    rows = [
        ("network", str(manifest.variant)),
        ("shape", shape),
        ("precision", manifest.precision + kept),
        ("runtime", f"{manifest.runtime} ({manifest.form})"),
    ]
    if manifest.calibration:
        rows.append(_calibration_row(manifest.calibration))
    if drift := manifest.drift:
        rows.append(
            ("drift", f"{drift.mean_px:.3f} px from PyTorch, on {drift.frames} frames of {drift.measured_on}")
        )
        if drift.peak_activation is not None:
            rows.append(("largest value", f"{drift.peak_activation:.0f}, where fp16 overflows at 65504"))
    if plan := manifest.plan:
        probed = "not run: it was built without that GPU"
        if plan.probe_drift_px is not None:
            probed = f"{plan.probe_drift_px:.3f} px from its graph"
        rows += [
            ("built for", f"{plan.gpu_arch}, by {plan.module} {plan.version}"),
            ("convolutions", ", ".join(f"{name} {got}" for name, got in plan.conv_precisions.items())),
            ("engine check", probed),
        ]
    return rows


def _calibration_row(used: Calibration) -> tuple[str, str]:
    names = ", ".join(source.name for source in used.recordings)
    return "calibration", f"{used.method} method, {used.frames} frames" + (f" of {names}" if names else "")


def _ranges_rows(path: Path) -> Rows:
    from tdt_deploy.convert.ranges import read_ranges

    ranges = read_ranges(path)
    return [
        ("kind", "calibration ranges"),
        ("network", str(ranges.variant)),
        ("checkpoint", ranges.checkpoint_sha256),
        _calibration_row(ranges.calibration),
        *((name, f"up to {max(limits, default=0):g}") for name, limits in ranges.limits.items()),
    ]


def _checkpoint_rows(name: PathLike, options: CheckpointOptions) -> Rows:
    from tdt_deploy.model.checkpoint import load_checkpoint

    checkpoint = load_checkpoint(name, options)
    network = checkpoint.network
    return [
        ("kind", "PyTorch checkpoint"),
        ("network", str(network.variant)),
        ("parameters", f"{sum(parameter.numel() for parameter in network.parameters()):,}"),
        ("widths", ", ".join(f"{part} {size}" for part, size in asdict(network.widths).items())),
        ("window", f"{FILTER_WINDOW} only, because of the filter" if network.variant.filter else "any"),
        ("SHA-256", checkpoint.sha256),
        *(("note", note) for note in checkpoint.notes),
    ]
