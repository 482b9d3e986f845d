"""This machine's GPU, through whichever CUDA library is installed."""

from types import ModuleType

from tdt_deploy.errors import Unavailable
from tdt_deploy.extras import is_installed, require
from tdt_deploy.runners.cuda import Cuda, CudaError, Gpu
from tdt_deploy.runners.cuda_bindings import BindingsCuda
from tdt_deploy.runners.cuda_pycuda import PyCuda


def open_cuda() -> Cuda:
    """cuda-bindings if it is there, or else pycuda. Raises `CudaError` with the reason if there is no GPU."""
    if is_installed("cuda.bindings"):
        return BindingsCuda(_driver("cuda.bindings.driver"))
    if is_installed("pycuda"):
        return PyCuda(_driver("pycuda.driver"))
    raise CudaError("neither cuda-bindings nor pycuda is installed (pip install cuda-bindings)")


def _driver(module: str) -> ModuleType:
    try:
        return require(module, "CUDA")
    except Unavailable as error:  # pycuda does not even load without a driver
        raise CudaError(str(error)) from error


def find_gpu() -> Gpu | str:
    """The GPU that engines would run on, or a clause that says why there is none. It creates no context.

    Raises `Unavailable` if there is a GPU, but cuda-bindings is too new for its driver.
    """
    try:
        return open_cuda().gpu
    except CudaError as error:
        return str(error)
