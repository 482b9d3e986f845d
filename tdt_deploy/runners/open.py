"""From what the user typed as an engine, `PATH` or `RUNTIME:PATH`, to a runner."""

import importlib
from pathlib import Path
from typing import Any

from tdt_deploy.errors import BadInput
from tdt_deploy.extras import is_installed, missing
from tdt_deploy.files import PathLike
from tdt_deploy.manifest import read_graph, sidecar_path
from tdt_deploy.outputs import GRAPH, PLAN
from tdt_deploy.runners.base import Runner, RunOptions
from tdt_deploy.runners.signature import engine_signature, graph_tensors
from tdt_deploy.runtimes import DEFAULT_RUNTIME, RUNTIMES, EngineKind, Runtime
from tdt_deploy.storage import suggest


def split_engine(engine: PathLike) -> tuple[Runtime | None, Path]:
    """The runtime that was asked for, if any, and the path."""
    prefix, colon, rest = str(engine).partition(":")
    if colon and prefix in RUNTIMES:
        return RUNTIMES[prefix], Path(rest)
    if len(prefix) > 1 and colon and not Path(engine).exists() and Path(rest).is_file():
        raise BadInput(f"{engine} names an unknown runtime. {suggest(prefix, RUNTIMES)}")
    return None, Path(engine)


def kind_of(path: Path) -> EngineKind:
    suffix = path.suffix.lower()
    return "graph" if suffix in GRAPH.suffixes else "plan" if suffix in PLAN.suffixes else "checkpoint"


def engine_files(engine: PathLike) -> list[Path]:
    """The files that an engine reads, which no output may replace."""
    path = split_engine(engine)[1]
    return [path, sidecar_path(path)] if kind_of(path) == "plan" else [path]


def open_runner(engine: PathLike, options: RunOptions = RunOptions()) -> Runner:
    """Load an engine on the runtime that it or its manifest names. There is never a fallback."""
    runtime, path = split_engine(engine)
    kind = kind_of(path)
    if runtime and runtime.runs != kind:
        able = ", ".join(other.name for other in RUNTIMES.values() if other.runs == kind)
        raise BadInput(f"{runtime.name} cannot run {path}. A {kind} runs on: {able}.")
    if kind == "graph":
        return _open_graph(path, runtime, options, as_it_is=False)
    runtime = runtime or DEFAULT_RUNTIME[kind]
    if kind == "plan":
        return _runner_class(runtime, path, options)(path, options)
    require_runtime(DEFAULT_RUNTIME[kind], f"Running {path} as a checkpoint")
    from tdt_deploy.model.checkpoint import load_checkpoint

    return _runner_class(runtime, path, options)(load_checkpoint(path, options), options)


def open_graph_file(path: Path) -> Runner:
    """An ONNX file on its own runtime or, if that would first have to build a plan, on the default one."""
    return _open_graph(path, None, RunOptions(), as_it_is=True)


def has_runtime(runtime: Runtime) -> bool:
    return any(map(is_installed, runtime.packages))


def cpu_runtimes() -> list[str]:
    """Those that are installed and that export writes graphs for, the default first."""
    able = (runtime for runtime in RUNTIMES.values() if runtime.style and runtime.device == "cpu")
    return [runtime.name for runtime in able if has_runtime(runtime)]


def require_runtime(runtime: Runtime, purpose: str) -> None:
    if not has_runtime(runtime):
        raise missing(next(iter(runtime.packages)), purpose)


def _open_graph(path: Path, runtime: Runtime | None, options: RunOptions, as_it_is: bool) -> Runner:
    graph, manifest = read_graph(path)
    signature = engine_signature(path, *graph_tensors(graph), options.window, options.batch)
    if signature.states and manifest is None:
        raise BadInput(f"{path} is a live step that has lost its manifest. Export it again.")
    runtime = runtime or (RUNTIMES[manifest.runtime] if manifest else DEFAULT_RUNTIME["graph"])
    if runtime.runs != "graph" and not as_it_is:
        raise BadInput(
            f"{path} is shaped for {runtime.name}. Make an engine of it with tdt-deploy build, "
            f"or check its answers on the CPU as {runtime.graph_runtime.name}:{path}."
        )
    return _runner_class(runtime.graph_runtime, path, options)(path, signature, options, manifest)


def _runner_class(runtime: Runtime, path: Path, options: RunOptions) -> Any:
    if runtime.device and options.device not in (None, runtime.device):
        able = [r.name for r in RUNTIMES.values() if (r.runs, r.device) == (runtime.runs, options.device)]
        advice = f", or ask for {able[0]}:{path}" if able else ""
        raise BadInput(
            f"{path} runs on {runtime.name}, which uses the {runtime.device} device, not {options.device}. "
            f"Leave out --device{advice}."
        )
    if runtime.runs != "plan":  # a plan says which package built it
        require_runtime(runtime, f"Running {path} on {runtime.name}")
    module, name = runtime.runner.split(":")
    return getattr(importlib.import_module(f"tdt_deploy.runners.{module}"), name)
