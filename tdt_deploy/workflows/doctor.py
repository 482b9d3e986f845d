"""What can run on this machine, and how to get the rest."""

import importlib
from dataclasses import dataclass

from tdt_deploy.errors import Unavailable, first_line
from tdt_deploy.extras import OPTIONAL, install_command, is_installed
from tdt_deploy.runners.gpu import find_gpu
from tdt_deploy.runtimes import RUNTIMES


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
    modules = [_module(name, has_gpu) for name in OPTIONAL]
    return [Component("GPU", "running engines", works, status), *modules]


def _module(name: str, has_gpu: bool) -> Component:
    purpose = OPTIONAL[name].purpose
    if not is_installed(name):
        return Component(name, purpose, False, f"not installed: {install_command(name)}")
    try:
        module = importlib.import_module(name)
    except Exception as error:  # a broken install can raise anything, and this command is here to say what
        return Component(name, purpose, False, f"does not load: {first_line(error)}")
    version = str(getattr(module, "__version__", "installed")).partition("-")[0]
    runtimes = [runtime for runtime in RUNTIMES.values() if name in runtime.packages]
    if runtimes and not has_gpu and all(runtime.device == "cuda" for runtime in runtimes):
        return Component(name, purpose, False, f"{version}, but running needs a GPU")
    if providers := [runtime for runtime in runtimes if runtime.provider]:
        version += "".join(
            f", {one.name}" for one in providers if one.provider in module.get_available_providers()
        )
    return Component(name, purpose, True, version)
