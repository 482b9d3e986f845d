"""What an artifact says of itself: ONNX metadata for a graph, a JSON sidecar for a TensorRT plan."""

from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tdt_deploy import storage
from tdt_deploy.architecture import Architecture
from tdt_deploy.errors import BadInput, first_line
from tdt_deploy.files import MAX_MODEL_BYTES, atomic_path, existing_file, read_text, sha256, write_atomic
from tdt_deploy.outputs import sidecar_path
from tdt_deploy.runtimes import STYLES
from tdt_deploy.spec import ConvForm, GruForm, LiveForm, Precision, ScanForm, Variant, frame_dtype
from tdt_deploy.version import __version__

if TYPE_CHECKING:
    import onnx

FORMAT = 2
METADATA_KEY = "tdt_deploy.manifest"


@dataclass(frozen=True)
class Form:
    """Which operators the graph uses. Every form computes the same function."""

    convs: ConvForm
    scan: ScanForm | None  # None where there is no scan: in a live step, and without Mamba
    gru: GruForm

    def __str__(self) -> str:
        scan = f"{self.scan} scan, " if self.scan else ""
        return f"{self.convs} convs, {scan}{self.gru} GRU"


@dataclass(frozen=True)
class Live:
    """What a live step has, and a window has not."""

    form: LiveForm
    lookahead: int
    memory_frames: int  # how many frames back can still reach its state


@dataclass(frozen=True)
class RecordingId:
    """A recording that was calibrated on."""

    name: str
    fingerprint: str  # tells it from another recording of the same name


@dataclass(frozen=True)
class Calibration:
    method: str
    recordings: tuple[RecordingId, ...]
    frames: int


@dataclass(frozen=True)
class Drift:
    """Mean distance from PyTorch's fp32 positions, as measured at export."""

    mean_px: float
    frames: int
    measured_on: str
    peak_activation: float | None = None  # the largest value that an fp16 graph had to hold
    from_whole: bool = False  # whether PyTorch ran trained blocks that the graph has dropped


@dataclass(frozen=True)
class Plan:
    sha256: str
    module: Literal["tensorrt", "tensorrt_rtx"]  # their plans are not interchangeable
    version: str
    gpu_arch: str
    conv_precisions: dict[str, str]  # as the builder reported them
    probe_drift_px: float | None = None  # engine against graph; None when built without that GPU
    layers: int | None = None  # of the engine, after the builder has fused what it can


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format: int = FORMAT
    checkpoint_sha256: str
    weights: str | None = None  # which of the checkpoint's sets, if not its first
    dropped: tuple[str, ...] = ()  # what the checkpoint holds and the graph does not
    variant: Variant
    network: Architecture | None = None  # None in a file of format 1
    window: int  # for a live step, the frames that its recurrent layers look back over
    batch: int
    precision: Precision
    runtime: str
    form: Form
    live: Live | None = None
    float_input: bool | None = False  # None for a plan of format 1, whose sidecar did not say
    float_layers: tuple[str, ...] = ()  # convolutions of an int8 graph that stay in float
    calibration: Calibration | None = None
    drift: Drift | None = None
    versions: dict[str, str] = field(default_factory=dict)
    plan: Plan | None = None

    def __post_init__(self) -> None:
        if self.runtime not in STYLES:
            raise ValueError(f"its runtime, {self.runtime!r}, is unknown")


def parse_manifest(text: str, source: str) -> Manifest:
    return storage.from_json(text, Manifest, FORMAT, source, {1: _from_format_1})


def _from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """It kept a live step's form as `scan`, and its convolutions saw at most 3 frames each way."""
    fields = fields | {"float_input": None}
    if fields.get("lookahead") is None:
        return fields
    form = fields["form"]["scan"]
    memory_frames = fields["window"] * (2 if form == "carried" else 1) + 6
    live = {"form": form, "lookahead": fields["lookahead"], "memory_frames": memory_frames}
    return fields | {"live": live, "form": fields["form"] | {"scan": None}}


def tool_versions(*packages: str) -> dict[str, str]:
    """The versions of tdt-deploy and of those `packages` that are installed."""
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in packages}
    return {"tdt-deploy": __version__} | {name: dist.version for name, dist in found.items() if dist}


def embed(graph: "onnx.ModelProto", manifest: Manifest) -> None:
    import onnx

    onnx.helper.set_model_props(graph, {METADATA_KEY: storage.to_json(manifest, indent=0)})


def read_graph(path: Path) -> tuple["onnx.ModelProto", Manifest | None]:
    """An ONNX file, without weights that lie in other files, and its manifest if it has one."""
    import onnx
    from google.protobuf.message import DecodeError

    try:
        graph = onnx.load_model_from_string(existing_file(path, "ONNX file", MAX_MODEL_BYTES).read_bytes())
        if not (graph.graph.node and graph.opset_import):
            raise DecodeError("it holds no graph")
    except DecodeError as error:
        raise BadInput(f"{path} is truncated or not ONNX ({first_line(error)}). Export it again.") from error
    text = {entry.key: entry.value for entry in graph.metadata_props}.get(METADATA_KEY)
    if not text:
        return graph, None
    manifest = parse_manifest(text, f"The manifest in {path}")
    if manifest.float_input is None:
        floats = graph.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT
        manifest = replace(
            manifest, float_input=floats and frame_dtype(manifest.variant.representation) == "uint8"
        )
    return graph, manifest


def read_plan(path: Path) -> tuple[bytes, Manifest | None]:
    """A TensorRT plan, and its manifest if it has a sidecar."""
    plan = existing_file(path, "plan", MAX_MODEL_BYTES).read_bytes()
    sidecar = sidecar_path(path)
    if not sidecar.exists():
        return plan, None
    manifest = parse_manifest(read_text(sidecar, "sidecar"), f"The sidecar {sidecar}")
    if manifest.plan is None or manifest.plan.sha256 != sha256(plan):
        raise BadInput(
            f"{sidecar} describes another plan: {path} is truncated or was replaced. "
            "Copy the two files together, or build the engine again."
        )
    return plan, manifest


def write_plan(path: Path, plan: bytes, manifest: Manifest) -> None:
    # The sidecar lands first: a crash between the two renames then leaves a hash that does not match,
    # never a new plan that passes for someone else's.
    with atomic_path(path) as scratch:
        scratch.write_bytes(plan)
        write_atomic(sidecar_path(path), storage.to_json(manifest) + "\n")


def write_artifact(path: Path, content: bytes, manifest: Manifest) -> None:
    """A plan with its sidecar, or an ONNX file that already carries `manifest`."""
    if manifest.plan:
        write_plan(path, content, manifest)
    else:
        write_atomic(path, content)
