"""What a checkpoint, an artifact, a ranges file or a recording is, as rows of text."""

from pathlib import Path

from tdt_deploy.architecture import Architecture
from tdt_deploy.dataset import Data
from tdt_deploy.errors import listed
from tdt_deploy.events.formats import READERS
from tdt_deploy.files import PathLike, sha256
from tdt_deploy.manifest import Calibration, Manifest, read_graph, read_plan
from tdt_deploy.runners.open import kind_of
from tdt_deploy.runners.signature import graph_tensors
from tdt_deploy.spec import BUNDLED_NAMES, FILTER_WINDOW, CheckpointOptions
from tdt_deploy.workflows.describe_data import recording_rows

Rows = list[tuple[str, str]]


def describe_file(file: Data, options: CheckpointOptions) -> Rows:
    """Needs no GPU, and torch only for a checkpoint."""
    name, path = file.path, Path(file.path)
    if (path.is_dir() and name not in BUNDLED_NAMES) or path.suffix.lower() in READERS:
        return recording_rows(file)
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
    if live := manifest.live:
        reach = "" if live.form == "causal" else f" over the last {manifest.window} frames"
        shape = f"live step, {live.form}{reach}, lookahead {live.lookahead}"
    if manifest.float_input:
        shape += ", float input"
    kept = f", with {', '.join(manifest.float_layers)} in float" if manifest.float_layers else ""
    rows = [
        ("network", str(manifest.variant)),
        ("shape", shape),
        ("precision", manifest.precision + kept),
        ("runtime", f"{manifest.runtime} ({manifest.form})"),
    ]
    if manifest.weights:
        rows.append(("weights", manifest.weights))
    if manifest.dropped:
        rows.append(("dropped", listed(manifest.dropped, 8)))
    if manifest.calibration:
        rows.append(_calibration_row(manifest.calibration))
    if drift := manifest.drift:
        against = "the whole network in PyTorch" if drift.from_whole else "PyTorch"
        rows.append(
            (
                "drift",
                f"{drift.mean_px:.3f} px from {against}, on {drift.frames} frames of {drift.measured_on}",
            )
        )
        if drift.peak_activation is not None:
            rows.append(("largest value", f"{drift.peak_activation:.0f}, where fp16 overflows at 65504"))
    if plan := manifest.plan:
        probed = "not run: it was built without that GPU"
        if plan.probe_drift_px is not None:
            probed = f"{plan.probe_drift_px:.3f} px from its graph"
        layers = f", as {plan.layers} layers" if plan.layers else ""
        rows += [
            ("built for", f"{plan.gpu_arch}, by {plan.module} {plan.version}{layers}"),
            ("convolutions", ", ".join(f"{name} {got}" for name, got in plan.conv_precisions.items())),
            ("engine check", probed),
        ]
    return rows


def _network_rows(network: Architecture) -> Rows:
    rows = []
    for conv in network.convs:
        parts = [f"{conv.width} channels", "×".join(map(str, conv.kernel))]
        parts += [
            f"{name} {size}" for name, size in (("stride", conv.stride), ("pool", conv.pool)) if size > 1
        ]
        rows.append((conv.name, ", ".join([*parts, "causal"] if conv.causal and conv.temporal else parts)))
    ways = "both ways" if network.bidirectional else "forward"
    rows.append(("GRU", f"{network.features} features to {network.gru} units, {ways}"))
    if network.mamba:
        rows.append(("Mamba", ", ".join(f"{part} {size}" for part, size in vars(network.mamba).items())))
    return [*rows, ("heads", f"{network.head} units")]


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
        *_network_rows(network.architecture),
        ("window", f"{FILTER_WINDOW} only, because of the filter" if network.variant.filter else "any"),
        ("SHA-256", checkpoint.origin.sha256),
        *(("note", note) for note in checkpoint.notes),
    ]
