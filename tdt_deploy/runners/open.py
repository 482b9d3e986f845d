"""From what the user typed as an engine, `PATH` or `RUNTIME:PATH`, to a runner."""

from pathlib import Path

from tdt_deploy.errors import BadInput
from tdt_deploy.extras import is_installed, missing
from tdt_deploy.files import PathLike
from tdt_deploy.manifest import PLAN_SUFFIXES, read_graph, sidecar_path
from tdt_deploy.runners.base import Runner, RunOptions
from tdt_deploy.runners.signature import engine_signature, graph_tensors
from tdt_deploy.storage import suggest

RUNTIMES_OF_KIND = {
    "checkpoint": ("pytorch", "fused"),
    "graph": ("onnxruntime", "onnxruntime-cuda", "onnxruntime-tensorrt", "openvino"),
    "plan": ("tensorrt",),
}
RUNTIMES = [runtime for runtimes in RUNTIMES_OF_KIND.values() for runtime in runtimes]


def split_engine(engine: PathLike) -> tuple[str | None, Path]:
    """The runtime that was asked for, if any, and the path."""
    prefix, colon, rest = str(engine).partition(":")
    if colon and prefix in RUNTIMES:
        return prefix, Path(rest)
    if len(prefix) > 1 and colon and not Path(engine).exists() and Path(rest).is_file():
        raise BadInput(f"{engine} names an unknown runtime. {suggest(prefix, RUNTIMES)}")
    return None, Path(engine)


def kind_of(path: Path) -> str:
    suffix = path.suffix.lower()
    return "graph" if suffix == ".onnx" else "plan" if suffix in PLAN_SUFFIXES else "checkpoint"


def engine_files(engine: PathLike) -> list[Path]:
    """The files that an engine reads, which no output may replace."""
    path = split_engine(engine)[1]
    return [path, sidecar_path(path)] if kind_of(path) == "plan" else [path]


def open_runner(engine: PathLike, options: RunOptions = RunOptions()) -> Runner:
    """Load an engine on the runtime that it or its manifest names. There is never a fallback."""
    runtime, path = split_engine(engine)
    kind = kind_of(path)
    if runtime and runtime not in RUNTIMES_OF_KIND[kind]:
        raise BadInput(f"{runtime} cannot run {path}. A {kind} runs on: {', '.join(RUNTIMES_OF_KIND[kind])}.")
    if kind == "checkpoint":
        return _open_checkpoint(path, runtime, options)
    if kind == "graph":
        return _open_graph(path, runtime, options)
    from tdt_deploy.runners.tensorrt import TensorRTRunner

    _check_device(path, TensorRTRunner, options)
    return TensorRTRunner(path, options)


def _open_checkpoint(path: Path, runtime: str | None, options: RunOptions) -> Runner:
    if not is_installed("torch"):
        raise missing("torch", f"Running {path} as a checkpoint")
    from tdt_deploy.model.checkpoint import load_checkpoint

    if runtime == "fused":
        if not is_installed("triton"):
            raise missing("triton", "The fused runtime")
        from tdt_deploy.runners.fused.runner import FusedRunner

        _check_device(path, FusedRunner, options)
        return FusedRunner(load_checkpoint(path, options), options)
    from tdt_deploy.runners.pytorch import PyTorchRunner

    return PyTorchRunner(load_checkpoint(path, options), options)


def _open_graph(path: Path, runtime: str | None, options: RunOptions) -> Runner:
    graph, manifest = read_graph(path)
    signature = engine_signature(path, *graph_tensors(graph), options.window, options.batch)
    if signature.states and manifest is None:
        raise BadInput(f"{path} is a live step that has lost its manifest. Export it again.")
    runtime = runtime or (manifest.runtime if manifest else "onnxruntime")
    if runtime == "tensorrt":
        raise BadInput(
            f"{path} is shaped for TensorRT. Make an engine of it with tdt-deploy build, "
            f"or check its answers on the CPU as onnxruntime:{path}."
        )
    if runtime == "openvino":
        from tdt_deploy.runners.openvino import OpenVinoRunner

        _check_device(path, OpenVinoRunner, options)
        return OpenVinoRunner(path, signature, options, manifest)
    from tdt_deploy.runners.onnxruntime import CudaProviderRunner, OnnxRuntimeRunner, TensorRTProviderRunner

    kind = next(
        k for k in (OnnxRuntimeRunner, CudaProviderRunner, TensorRTProviderRunner) if k.runtime == runtime
    )
    _check_device(path, kind, options)
    return kind(path, signature, options, manifest)


def _check_device(path: Path, kind: type[Runner], options: RunOptions) -> None:
    if options.device not in (None, kind.device):
        advice = f", or ask for onnxruntime-cuda:{path}" if kind.device == "cpu" else ""
        raise BadInput(
            f"{path} runs on {kind.runtime}, which uses the {kind.device} device, not {options.device}. "
            f"Leave out --device{advice}."
        )
