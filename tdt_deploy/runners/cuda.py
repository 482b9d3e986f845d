"""The few CUDA calls that the TensorRT runner needs. cuda-bindings or pycuda provides them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from tdt_deploy.errors import Unavailable

Work = Callable[[], object]
"""Puts work on the stream, and does not wait for it."""


class CudaError(Unavailable):
    """The driver refused a call. The message is a clause, for the caller to put in its own sentence."""


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: str  # like "sm89"
    driver: str  # the newest CUDA that the driver supports, like "13.0"

    @classmethod
    def of(cls, name: str, major: int, minor: int, driver: int) -> "Gpu":
        return cls(name, f"sm{major}{minor}", f"{driver // 1000}.{driver % 1000 // 10}")

    def __str__(self) -> str:
        return f"{self.name} ({self.arch}, driver for CUDA {self.driver})"


class Cuda(ABC):
    """One stream on the first visible GPU, in the primary context that TensorRT and PyTorch also use.

    Making one only describes the GPU. Every method but `close` must be called inside `current()`.
    """

    gpu: Gpu
    stream: int  # set by `start`

    @abstractmethod
    def current(self) -> AbstractContextManager[None]:
        """Make the context current on this thread, then put back the caller's."""

    @abstractmethod
    def start(self) -> None:
        """Create the stream, and the events that `timed` records."""

    @abstractmethod
    def allocate(self, size_bytes: int) -> int:
        """The address of device memory that lasts until `close`."""

    @abstractmethod
    def pin(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Page-locked host memory that lasts until `close`."""

    @abstractmethod
    def zero(self, address: int, size_bytes: int) -> None: ...

    @abstractmethod
    def upload(self, address: int, pinned: np.ndarray) -> None: ...

    @abstractmethod
    def download(self, pinned: np.ndarray, address: int) -> None: ...

    @abstractmethod
    def timed(self, work: Work) -> None:
        """Enqueue `work` between two events."""

    @abstractmethod
    def wait(self) -> None:
        """Return once the stream is empty."""

    @abstractmethod
    def elapsed_ms(self) -> float:
        """The GPU time of the last `timed` work, after `wait`."""

    @abstractmethod
    def capture(self, work: Work) -> Work:
        """Record `work` as a CUDA graph without running it, and return its replay. Raises `CudaError`."""

    @abstractmethod
    def close(self) -> None:
        """Free what it holds. Safe to call twice, and after a failed call."""
