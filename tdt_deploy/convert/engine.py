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
from tdt_deploy.convert.engine_worker import LOG_FILE, PLAN_FILE, BuildLog
from tdt_deploy.errors import BadInput, Unavailable
from tdt_deploy.extras import install_command, is_installed, require
from tdt_deploy.runners.cuda import Gpu
from tdt_deploy.runners.gpu import find_gpu
from tdt_deploy.version import __version__

_RTX_INT8 = (1, 7)  # 1.4 to 1.6 parse a quantised convolution, and then find no kernel for it


class FormRejected(Unavailable):
    """This TensorRT does not take this graph. It may take another form."""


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


def run_builder(builder: Builder, folder: Path, source: str, int8: bool) -> tuple[bytes, BuildLog]:
    """Build `engine_worker.GRAPH_FILE` in `folder`. `source` names the graph in errors."""
    if cause := run_worker(folder, "build", builder.module, builder.gpu_arch):
        raise FormRejected(
            f"{builder.module} stopped while building {source}: {cause}. "
            "Check free memory and disk space, and run tdt-deploy doctor."
        )
    log = storage.read_json(folder / LOG_FILE, BuildLog, BuildLog.format, "builder's log")
    old_rtx = builder.module == "tensorrt_rtx" and tuple(map(int, log.version.split(".")[:2])) < _RTX_INT8
    if log.builder_error and int8 and old_rtx:
        raise Unavailable(
            f"TensorRT-RTX {log.version} cannot build the int8 convolutions of {source}. Export it "
            f'in fp16, or run: pip install "tensorrt-rtx>={_RTX_INT8[0]}.{_RTX_INT8[1]}"'
        )
    if log.parser_error or log.builder_error:
        raise FormRejected(
            f"{builder.module} {log.version} cannot {'parse' if log.parser_error else 'build'} {source} for "
            f"{builder.gpu_arch}: {log.parser_error or log.builder_error}. Report this to tdt-deploy "
            f"({__version__}), with your command and the output of tdt-deploy doctor."
        )
    return (folder / PLAN_FILE).read_bytes(), log


def run_worker(folder: Path, *arguments: str) -> str | None:
    """One job of `engine_worker` in `folder`. Returns None, or why its process stopped."""
    # The child finds what this process finds, also from a checkout that is not installed.
    path = os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)
    child = subprocess.run(
        [sys.executable, "-m", engine_worker.__name__, *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": path},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if (folder / engine_worker.RESULT_OF[arguments[0]]).exists():  # a runtime may still crash as it exits
        return None
    return child.stderr.strip().rpartition("\n")[2].rstrip(".") or f"exit status {child.returncode}"
