"""What can run on this machine, and how to get the rest."""

import importlib
from dataclasses import dataclass

from tdt_deploy.errors import Unavailable, first_line
from tdt_deploy.extras import install_command, is_installed
from tdt_deploy.runners.gpu import find_gpu

_MODULES = {
    "torch": "checkpoints: export, train",
    "onnxruntime": "ONNX files",
    "openvino": "ONNX files, faster on x86",
    "tensorrt": "engines for this machine's GPU",
    "tensorrt_rtx": "engines for RTX cards, built anywhere",
    "triton": "the fused runtime",
    "faery": "camera files",
}
_NEED_A_GPU = ("tensorrt", "triton")


@dataclass(frozen=True)
class Component:
    name: str
    purpose: str
    works: bool
    status: str  # the version, or what is wrong and the command that mends it


def examine() -> list[Component]:
    try:
        gpu = find_gpu()
        has_gpu = works = not isinstance(gpu, str)
        status = str(gpu) if has_gpu else f"none: {gpu}"
    except Unavailable as error:
        has_gpu, works, status = True, False, str(error)
    modules = [_module(name, has_gpu) for name in _MODULES]
    return [Component("GPU", "running engines", works, status), *modules]


def _module(name: str, has_gpu: bool) -> Component:
    purpose = _MODULES[name]
    if not is_installed(name):
        return Component(name, purpose, False, f"not installed: {install_command(name)}")
    try:
        module = importlib.import_module(name)
    except Exception as error:  # a broken install can raise anything, and this command is here to say what
        return Component(name, purpose, False, f"does not load: {first_line(error)}")
    version = str(getattr(module, "__version__", "installed")).partition("-")[0]
    if name in _NEED_A_GPU and not has_gpu:
        return Component(name, purpose, False, f"{version}, but it needs a GPU")
    if name == "tensorrt_rtx" and not has_gpu:
        version += ": builds, but cannot run without a GPU"
    if name == "onnxruntime":
        version += ": " + ", ".join(
            p.removesuffix("ExecutionProvider")
            for p in module.get_available_providers()
            if p.startswith(("CPU", "CUDA", "Tensorrt"))
        )
    return Component(name, purpose, True, version)
