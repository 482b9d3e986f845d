"""ONNX graph to TensorRT plan: choose the builder, and run it in a fresh process."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tdt_deploy import storage
from tdt_deploy.convert import engine_worker
from tdt_deploy.convert.engine_worker import PLAN_FILE, REPORT_FILE, BuildLog
from tdt_deploy.errors import BadInput, Unavailable
from tdt_deploy.extras import install_command, is_installed, require
from tdt_deploy.runners.cuda import Gpu
from tdt_deploy.runners.gpu import find_gpu


@dataclass(frozen=True)
class Builder:
    module: Literal["tensorrt", "tensorrt_rtx"]
    gpu_arch: str
    local: bool  # whether this machine's GPU is of that architecture, and so can run the plan


def check_builder(gpu_arch: str | None) -> Builder:
    """The builder for `gpu_arch`, or for this machine's GPU. Quick: call it before any slow work.

    Standard TensorRT times its kernels on the GPU itself, so it is preferred where it can be used.
    """
    asked = None if gpu_arch is None else _parse_arch(gpu_arch)
    gpu = find_gpu()
    if not (is_installed("tensorrt") or is_installed("tensorrt_rtx")):
        raise Unavailable(
            "Building an engine needs TensorRT. In the tdt-deploy checkout, run "
            f"{install_command('tensorrt')} on the target machine, or {install_command('tensorrt_rtx')} "
            "to build for an RTX card anywhere."
        )
    if isinstance(gpu, Gpu):
        arch, local = asked or gpu.arch, asked in (None, gpu.arch)
    elif asked:
        arch, local = asked, False
    else:
        raise Unavailable(
            f"There is no GPU to build for: {gpu}. "
            "Name the target with --gpu-arch, such as sm89 for an RTX 4090."
        )
    if local and is_installed("tensorrt"):
        return Builder("tensorrt", arch, local)
    rtx = require("tensorrt_rtx", f"Building for {arch} on a machine without that GPU")
    known = [name.lower() for name in rtx.ComputeCapability.__members__ if name.startswith("SM")]
    if arch not in known:
        raise Unavailable(
            f"TensorRT-RTX builds for {', '.join(known)}, not {arch}. Export an .onnx file with --runtime "
            "tensorrt, and run tdt-deploy build on that GPU's machine with standard TensorRT "
            f"(from JetPack on a Jetson, or else {install_command('tensorrt')})."
        )
    return Builder("tensorrt_rtx", arch, local)


def _parse_arch(text: str) -> str:
    match = re.fullmatch(r"(?:sm_?)?([1-9][0-9]?)\.?([0-9])", text.strip().lower())
    if not match:
        raise BadInput(f"--gpu-arch {text} is not a GPU architecture. Give one like sm89 (RTX 4090).")
    return f"sm{match[1]}{match[2]}"


def run_builder(builder: Builder, folder: Path, source: str) -> tuple[bytes, BuildLog]:
    """Build `engine_worker.GRAPH_FILE` in `folder`. `source` names the graph in errors."""
    # The child finds what this process finds, also from a checkout that is not installed.
    path = os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)
    child = subprocess.run(
        [sys.executable, "-m", engine_worker.__name__, builder.module, builder.gpu_arch],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": path},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if not (folder / REPORT_FILE).exists():
        last_line = child.stderr.strip().rpartition("\n")[2] or f"exit status {child.returncode}"
        raise Unavailable(
            f"{builder.module} stopped while building {source}: {last_line.rstrip('.')}. "
            "Check free memory and disk space, and run tdt-deploy doctor."
        )
    report = storage.read_json(folder / REPORT_FILE, BuildLog, BuildLog.format, "builder's report")
    if report.parser_error:
        raise BadInput(f"{builder.module} cannot parse {source}: {report.parser_error}. Export it again.")
    if report.builder_error:
        raise Unavailable(
            f"{builder.module} cannot build {source} for {builder.gpu_arch}: {report.builder_error}. "
            "Try another precision or graph form."
        )
    return (folder / PLAN_FILE).read_bytes(), report
