"""CUDA through NVIDIA's cuda-bindings, which needs no compiler and can replay graphs."""

import ctypes
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from tdt_deploy.errors import Unavailable
from tdt_deploy.runners.cuda import Cuda, CudaError, Gpu, Work

_NAME_BYTES = 256


class BindingsCuda(Cuda):
    def __init__(self, driver: Any) -> None:
        """`driver` is the module `cuda.bindings.driver`."""
        self._driver, self._owned, self._context = driver, ExitStack(), None
        self._call("cuInit", 0)
        self._device = self._call("cuDeviceGet", 0)
        attributes = driver.CUdevice_attribute
        major, minor = (
            self._call("cuDeviceGetAttribute", attribute, self._device)
            for attribute in (
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        name = self._call("cuDeviceGetName", _NAME_BYTES, self._device).partition(b"\0")[0].decode()
        version = self._call("cuDriverGetVersion")
        self.gpu = Gpu.of(name, major, minor, version)
        # CUDA is compatible within a major version. Across one, calls go missing in the middle of a run.
        wanted, supported = driver.CUDA_VERSION // 1000, version // 1000
        if wanted > supported:
            raise Unavailable(
                f"The installed cuda-bindings is for CUDA {wanted}, which is too new for {self.gpu}. "
                f'Run pip install "cuda-bindings<{supported + 1}", or update the NVIDIA driver.'
            )

    def _call(self, function: str, *arguments: Any) -> Any:
        try:
            status, *results = getattr(self._driver, function)(*arguments)
        except RuntimeError as error:  # it found no driver library, or no such function in it
            raise CudaError("the NVIDIA driver is not installed, or is too old for cuda-bindings") from error
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise CudaError(f"{function} gave {status.name}")
        return results[0] if results else None

    def _own(self, release: str, handle: Any) -> Any:
        # The status is dropped: after a fault every call fails, and the fault is what the user must see.
        self._owned.callback(getattr(self._driver, release), handle)
        return handle

    @contextmanager
    def current(self) -> Iterator[None]:
        if self._context is None:
            self._context = self._call("cuDevicePrimaryCtxRetain", self._device)
        self._call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent()

    def start(self) -> None:
        flags = int(self._driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._stream = self._own("cuStreamDestroy", self._call("cuStreamCreate", flags))
        self._events = [self._own("cuEventDestroy", self._call("cuEventCreate", 0)) for _ in range(2)]
        self.stream = int(self._stream)

    def allocate(self, size_bytes: int) -> int:
        return int(self._own("cuMemFree", self._call("cuMemAlloc", size_bytes)))

    def pin(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size_bytes = math.prod(shape) * dtype.itemsize
        address = self._own("cuMemFreeHost", self._call("cuMemHostAlloc", size_bytes, 0))
        return np.asarray((ctypes.c_byte * size_bytes).from_address(address)).view(dtype).reshape(shape)

    def zero(self, address: int, size_bytes: int) -> None:
        self._call("cuMemsetD8Async", address, 0, size_bytes, self._stream)

    def upload(self, address: int, pinned: np.ndarray) -> None:
        self._call("cuMemcpyHtoDAsync", address, pinned.ctypes.data, pinned.nbytes, self._stream)

    def download(self, pinned: np.ndarray, address: int) -> None:
        self._call("cuMemcpyDtoHAsync", pinned.ctypes.data, address, pinned.nbytes, self._stream)

    def timed(self, work: Work) -> None:
        self._call("cuEventRecord", self._events[0], self._stream)
        work()
        self._call("cuEventRecord", self._events[1], self._stream)

    def wait(self) -> None:
        self._call("cuStreamSynchronize", self._stream)

    def elapsed_ms(self) -> float:
        return self._call("cuEventElapsedTime", *self._events)

    def capture(self, work: Work) -> Work:
        # Thread-local, so that the application's other threads may go on using CUDA meanwhile.
        mode = self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        self._call("cuStreamBeginCapture", self._stream, mode)
        try:
            work()
        finally:  # the stream is of no use until its capture has ended
            graph = self._own("cuGraphDestroy", self._call("cuStreamEndCapture", self._stream))
        executable = self._own("cuGraphExecDestroy", self._call("cuGraphInstantiate", graph, 0))
        return lambda: self._call("cuGraphLaunch", executable, self._stream)

    def close(self) -> None:
        if self._context is not None:
            with self.current():
                self._owned.close()
            self._driver.cuDevicePrimaryCtxRelease(self._device)
            self._context = None
