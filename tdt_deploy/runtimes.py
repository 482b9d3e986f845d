"""One record for each runtime. Other code asks the record, and never compares a runtime's name."""

from dataclasses import dataclass
from typing import Literal

from tdt_deploy.spec import ConvForm, GruForm, ScanForm

Device = Literal["cpu", "cuda"]
EngineKind = Literal["checkpoint", "graph", "plan"]


@dataclass(frozen=True, kw_only=True)
class GraphStyle:
    """How to write a graph for a runtime. Each trait is for speed, unless it says what the runtime needs."""

    convs: ConvForm  # these three are the default form
    scan: ScanForm
    unrolled_steps: int = 0  # the GRU is unrolled up to this many steps, and past them is the operator
    project_first: bool = False  # the GRU operator gets its input's product ready-made
    one_kernel_steps: bool = False  # a GRU step's small product is a sum, which fuses with its gates
    sum_taps: bool = False  # a float temporal convolution in 2-D is a sum, and not over joined channels
    uint8: bool = True  # whether it computes in uint8. If not, frames are cast at once and int8 is signed
    integer_convs: bool = False  # its int8 convolutions need an int32 bias and a quantised output
    most_cells: int | None = None  # that it takes in one tensor
    piece_cells: int | None = 5 * 10**7  # larger maps are convolved a piece at a time
    first_conv: Literal["plain", "wide pixels", "paired rows"] = "plain"  # int8 kernels starve on 2 channels

    def gru(self, steps: int) -> GruForm:
        return "unrolled" if steps <= self.unrolled_steps else "operator"


@dataclass(frozen=True)
class Package:
    purpose: str
    extra: str | None = None  # of tdt-deploy, that installs it


@dataclass(frozen=True, kw_only=True)
class Runtime:
    name: str
    runs: EngineKind
    runner: str  # "module:Class" in tdt_deploy.runners, imported when it is first needed
    packages: dict[str, Package]  # by module. Any one of them provides it
    device: Device | None = "cpu"  # None if the user chooses
    style: GraphStyle | None = None  # set if export writes graphs for it
    served: bool = False  # whether Triton Inference Server runs its graphs as they are
    provider: str | None = None  # ONNX Runtime's, where it is not the CPU's

    @property
    def suffix(self) -> str:
        """Of what export writes for it."""
        return ".engine" if self.runs == "plan" else ".onnx"

    @property
    def graph_runtime(self) -> "Runtime":
        """What runs this runtime's graphs as they are, with no engine built."""
        return self if self.runs == "graph" else DEFAULT_RUNTIME["graph"]


_ORT = {"onnxruntime": Package("ONNX files")}
RUNTIMES = {
    runtime.name: runtime
    for runtime in (
        Runtime(
            name="pytorch",
            runs="checkpoint",
            runner="pytorch:PyTorchRunner",
            packages={"torch": Package("checkpoints: export, train")},
            device=None,
        ),
        Runtime(
            name="onnxruntime",
            runs="graph",
            runner="onnxruntime:OnnxRuntimeRunner",
            packages=_ORT,
            served=True,
            style=GraphStyle(
                convs="2d", scan="loop", sum_taps=True, integer_convs=True, first_conv="wide pixels"
            ),
        ),
        Runtime(
            name="onnxruntime-cuda",
            runs="graph",
            runner="onnxruntime:CudaProviderRunner",
            packages=_ORT,
            device="cuda",
            provider="CUDAExecutionProvider",
        ),
        Runtime(
            name="onnxruntime-tensorrt",
            runs="graph",
            runner="onnxruntime:TensorRTProviderRunner",
            packages=_ORT,
            device="cuda",
            provider="TensorrtExecutionProvider",
        ),
        Runtime(
            name="openvino",
            runs="graph",
            runner="openvino:OpenVinoRunner",
            packages={"openvino": Package("ONNX files, faster on x86", "openvino")},
            style=GraphStyle(convs="3d", scan="loop", project_first=True, first_conv="paired rows"),
        ),
        Runtime(
            name="tensorrt",
            runs="plan",
            runner="tensorrt:TensorRTRunner",
            packages={
                "tensorrt": Package("engines for this machine's GPU", "tensorrt"),
                "tensorrt_rtx": Package("engines for RTX cards, built anywhere", "rtx"),
            },
            device="cuda",
            style=GraphStyle(
                convs="3d",
                scan="log",
                unrolled_steps=200,  # a loop can block a CUDA graph
                project_first=True,
                one_kernel_steps=True,
                uint8=False,
                most_cells=2**31 - 1,
                piece_cells=None,
            ),
        ),
        Runtime(
            name="fused",
            runs="checkpoint",
            runner="fused.runner:FusedRunner",
            packages={"triton": Package("the fused runtime", "fused")},
            device="cuda",
        ),
    )
}
DEFAULT_RUNTIME = {runtime.runs: runtime for runtime in reversed(RUNTIMES.values())}  # the first of each kind
STYLES = {name: runtime.style for name, runtime in RUNTIMES.items() if runtime.style}
PACKAGES = {name: package for runtime in RUNTIMES.values() for name, package in runtime.packages.items()}
