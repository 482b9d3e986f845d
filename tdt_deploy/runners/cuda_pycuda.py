"""CUDA through pycuda, which Jetson images and existing applications have. It has no graph API."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tdt_deploy.errors import first_line
from tdt_deploy.runners.cuda import Cuda, CudaError, Gpu, Work


@functools.cache  # kept for good: pycuda leaves a primary context pushed when it releases one
def _primary_context(driver: Any) -> Any:
    return driver.Device(0).retain_primary_context()


class PyCuda(Cuda):
    def __init__(self, driver: Any) -> None:
        """`driver` is the module `pycuda.driver`."""
        self._driver = driver
        self._stream: Any = None
        self._events: list[Any] = []
        self._memory: list[Any] = []  # pycuda frees each object when the last reference goes
        with self._errors():
            driver.init()
            device = driver.Device(0)
            major, minor = device.compute_capability()
            self.gpu = Gpu.of(device.name(), major, minor, driver.get_driver_version())

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except self._driver.Error as error:
            raise CudaError(first_line(error)) from error

    @contextmanager
    def current(self) -> Iterator[None]:
        # Never left pushed: pycuda aborts a thread that ends with a context on its stack.
        with self._errors():
            context = _primary_context(self._driver)
            context.push()
            try:
                yield
            finally:
                context.pop()

    def start(self) -> None:
        self._stream, self._events = self._driver.Stream(), [self._driver.Event(), self._driver.Event()]
        self.stream = self._stream.handle

    def allocate(self, size_bytes: int) -> int:
        self._memory.append(self._driver.mem_alloc(size_bytes))
        return int(self._memory[-1])

    def pin(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return self._driver.pagelocked_empty(shape, dtype)

    def zero(self, address: int, size_bytes: int) -> None:
        self._driver.memset_d8_async(address, 0, size_bytes, self._stream)

    def upload(self, address: int, pinned: np.ndarray) -> None:
        self._driver.memcpy_htod_async(address, pinned, self._stream)

    def download(self, pinned: np.ndarray, address: int) -> None:
        self._driver.memcpy_dtoh_async(pinned, address, self._stream)

    def timed(self, work: Work) -> None:
        self._events[0].record(self._stream)
        work()
        self._events[1].record(self._stream)

    def wait(self) -> None:
        self._stream.synchronize()

    def elapsed_ms(self) -> float:
        return self._events[0].time_till(self._events[1])

    def capture(self, work: Work) -> Work:
        raise CudaError("pycuda has no graph API, and cuda-bindings is not installed")

    def close(self) -> None:
        if self._stream is not None:
            with self.current():
                self._memory, self._events, self._stream = [], [], None
