"""The machine that a figure was measured on."""

import importlib
import os
import platform
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from tdt_deploy.cpus import available_cpus
from tdt_deploy.manifest import tool_versions
from tdt_deploy.runtimes import PACKAGES

# Those that choose a runtime's kernels. Linux's names, without their underscores.
VECTOR_EXTENSIONS = (
    *(
        "avx",
        "avx2",
        "fma",
        "avxvnni",
        "avx512f",
        "avx512vnni",
        "avx512bf16",
        "avx512fp16",
        "amxint8",
        "amxbf16",
    ),
    *("asimd", "asimdhp", "asimddp", "i8mm", "bf16", "sve", "sve2"),
)
_GPU_FIELDS = "name,driver_version,clocks.sm,clocks.max.sm,clocks.mem,power.limit,pstate"
_JETSON_MODEL = Path("/proc/device-tree/model")
_TOOL_TIMEOUT_S = 10


@dataclass(frozen=True)
class GpuState:
    name: str
    driver: str = ""
    clocks: str = ""
    power_mode: str = ""


@dataclass(frozen=True)
class Environment:
    cpu: str = ""
    cores: int = 0  # those that this process may use
    vector_extensions: tuple[str, ...] = ()
    gpu: GpuState | None = None
    system: str = ""
    versions: dict[str, str] = field(default_factory=dict)

    def identity(self, with_gpu: bool) -> dict[str, object]:
        """What two machines must share for their timings to be set side by side."""
        found = {
            "CPU": self.cpu,
            "cores": self.cores,
            "vector extensions": " ".join(self.vector_extensions),
            "system": self.system,
        }
        if with_gpu:
            found |= {"GPU": self.gpu and self.gpu.name, "power mode": self.gpu and self.gpu.power_mode}
        return found


def describe_environment() -> Environment:
    cpu, features = _cpu()
    return Environment(
        cpu=cpu,
        cores=available_cpus(),
        vector_extensions=tuple(name for name in VECTOR_EXTENSIONS if name in features),
        gpu=_gpu(),
        system=f"{platform.system()} {platform.machine()}",
        versions=installed_versions(),
    )


def installed_versions() -> dict[str, str]:
    return tool_versions("numpy", *PACKAGES, "onnxruntime-gpu") | {"python": platform.python_version()}


def peak_memory_mib() -> float | None:
    """This process's highest resident size, on Linux. (`getrusage` would include that of its parent.)"""
    peak = _proc_fields("self/status").get("VmHWM")
    return round(int(peak.split()[0]) / 1024, 1) if peak else None


def _proc_fields(name: str) -> dict[str, str]:
    path = Path("/proc", name)
    lines = path.read_text(errors="replace").splitlines() if path.exists() else []
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


def _cpu() -> tuple[str, set[str]]:
    if info := _proc_fields("cpuinfo"):
        features = (info.get("flags") or info.get("Features", "")).split()
        # Virtual machines give several generations one name.
        kind = ", ".join(f"{key} {info[key]}" for key in ("cpu family", "model", "CPU part") if key in info)
        name = f"{info.get('model name', platform.machine())} ({kind})"
    else:
        found = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
        features = [feature.lower() for feature, present in found.items() if present]
        name = _ask("sysctl", "-n", "machdep.cpu.brand_string") or platform.processor()
    return name, {feature.replace("_", "") for feature in features}


def _gpu() -> GpuState | None:
    if shutil.which("nvpmodel") and _JETSON_MODEL.exists():  # there, nvidia-smi answers N/A to most queries
        mode = _ask("nvpmodel", "-q").partition("Power Mode:")[2].split()
        clocks = [path.read_text().strip() for path in Path("/sys/class/devfreq").glob("*.gpu/cur_freq")]
        return GpuState(
            _JETSON_MODEL.read_text().strip("\0\n"),
            clocks=", ".join(f"SM {int(hertz) // 1_000_000} MHz" for hertz in clocks),
            power_mode=mode[0] if mode else "",
        )
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    fields = _ask("nvidia-smi", f"--id={first}", f"--query-gpu={_GPU_FIELDS}", "--format=csv,noheader").split(
        ", "
    )
    if len(fields) != len(_GPU_FIELDS.split(",")):
        return None
    name, driver, sm, max_sm, memory, limit, state = fields
    return GpuState(name, driver, f"SM {sm} of {max_sm}, memory {memory}, {state}", f"limit {limit}")


def _ask(*command: str) -> str:
    """A tool's answer, or nothing where the tool is absent or fails."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_TOOL_TIMEOUT_S, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.strip()
