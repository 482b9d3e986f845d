"""Optional packages, and the command that installs each."""

import importlib
import importlib.util
from pathlib import Path
from types import ModuleType

from tdt_deploy.errors import Unavailable, first_line
from tdt_deploy.runtimes import PACKAGES, Package

OPTIONAL = PACKAGES | {
    "cuda.bindings": Package("running engines", "rtx"),
    "pycuda": Package("running engines, in place of cuda", "pycuda"),
    "av": Package("track --video as .mp4", "video"),
    "faery": Package("camera files", "cameras"),
    "hdf5plugin": Package("HDF5 with Blosc compression", "cameras"),
}


def install_command(module: str) -> str:
    if module == "tensorrt" and Path("/etc/nv_tegra_release").exists():  # a Jetson has it from JetPack alone
        return "python3 -m venv --system-site-packages .venv"
    top = module.partition(".")[0]
    package = next((found for name, found in OPTIONAL.items() if name.partition(".")[0] == top), None)
    target = f'".[{package.extra}]"' if package and package.extra else "."
    return f"pip install {target}"


def is_installed(module: str) -> bool:
    """Whether a module is there, without the cost of importing it."""
    parent = module.rpartition(".")[0]
    return (not parent or is_installed(parent)) and importlib.util.find_spec(module) is not None


def missing(module: str, purpose: str) -> Unavailable:
    return Unavailable(
        f"{purpose} needs the {module} package. In the tdt-deploy checkout, run: {install_command(module)}"
    )


def require(module: str, purpose: str) -> ModuleType:
    """Import an optional module. `purpose` starts the error's sentence, like "Reading a.aedat4"."""
    if not is_installed(module.partition(".")[0]):
        raise missing(module, purpose)
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise Unavailable(f"{purpose} needs {module}, which does not load: {first_line(error)}") from error
