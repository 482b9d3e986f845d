"""TensorRT and TensorRT-RTX plans: pinned memory, one stream, and CUDA graph replay."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from tdt_deploy.errors import BadInput, TdtError, Unavailable
from tdt_deploy.extras import is_installed, require
from tdt_deploy.manifest import Plan, read_plan
from tdt_deploy.runners.base import Runner, RunOptions
from tdt_deploy.runners.cuda import CudaError, Gpu, Work
from tdt_deploy.runners.gpu import open_cuda
from tdt_deploy.runners.profilers.calls import TimedCall
from tdt_deploy.runners.profilers.tensorrt import new_profiler, node_ms, onnx_names
from tdt_deploy.runners.signature import DYNAMIC, NEXT_PREFIX, Signature, TensorSpec, engine_signature
from tdt_deploy.runners.tensorrt_log import logger_of

_RTX_MAGIC = b"vtrt"
_DAMAGED = re.compile(r"blobSize|magicTag|header\.size", re.IGNORECASE)  # TensorRT's checks of a header
_REBUILD = "Build it again on this machine with tdt-deploy build."


class TensorRTRunner(Runner):
    runtime = "tensorrt"
    device = "cuda"

    def __init__(self, path: Path, options: RunOptions = RunOptions()) -> None:
        plan, manifest = read_plan(path)
        built = manifest.plan if manifest else None
        self.path = path
        try:
            self._cuda = open_cuda()
        except CudaError as error:
            raise Unavailable(
                f"{path} is a TensorRT plan, which needs an NVIDIA GPU, and {error}. "
                "To run on the CPU, export an .onnx file instead."
            ) from error
        if built and built.gpu_arch != self._cuda.gpu.arch:
            raise Unavailable(f"{path} was built for {built.gpu_arch}, not {self._cuda.gpu}. {_REBUILD}")
        self._trt = _module_for(path, plan, built)
        self._log = logger_of(self._trt)
        self._runtime: Any = None
        self._engine: Any = None
        self._contexts: list[Any] = []
        self._turns: list[Work] = []
        self._pinned: dict[str, np.ndarray] = {}
        try:
            with self._on_gpu():
                self._cuda.start()
                self._log.errors.clear()
                self._runtime = self._trt.Runtime(self._log)
                self._engine = self._runtime.deserialize_cuda_engine(plan)
                if self._engine is None:
                    raise _load_error(path, self._log.cause(), built, self._trt, self._cuda.gpu)
                super().__init__(path, self._read_signature(options), options, manifest)
                if self.signature.states and manifest is None:
                    raise BadInput(f"{path} is a live step that has lost its sidecar. Copy the two together.")
                self._bind()
                self._prepare_turns()
            self.reset()
        except BaseException:
            self.close()
            raise

    @contextmanager
    def _on_gpu(self) -> Iterator[None]:
        try:
            with self._cuda.current():
                yield
        except CudaError as error:
            raise Unavailable(
                f"{self.path} failed on {self._cuda.gpu.name}: {error}. Check the GPU's free memory, "
                "and run tdt-deploy doctor --self-test."
            ) from error

    def _read_signature(self, options: RunOptions) -> Signature:
        trt, inputs, outputs = self._trt, [], []
        window, batch = options.window, options.batch
        self._names = [self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)]
        for name in self._names:
            if self._engine.get_tensor_format(name) != trt.TensorFormat.LINEAR:
                raise BadInput(
                    f"{self.path} keeps {name} in a packed layout. Build it with linear (chw) I/O."
                )
            tensor = TensorSpec(name, tuple(self._engine.get_tensor_shape(name)), self._dtype(name))
            if self._engine.get_tensor_mode(name) != trt.TensorIOMode.INPUT:
                outputs.append(tensor)
                continue
            inputs.append(tensor)
            if DYNAMIC in tensor.shape and len(tensor.shape) > 2:  # by default, the shape it was tuned for
                tuned = self._engine.get_tensor_profile_shape(name, 0)[1]
                batch, window = batch or tuned[0], window or tuned[1]
        return engine_signature(self.path, inputs, outputs, window, batch)

    def _dtype(self, name: str) -> np.dtype:
        dtype = self._engine.get_tensor_dtype(name)
        try:
            return np.dtype(self._trt.nptype(dtype))
        except TypeError as error:
            raise BadInput(f"{self.path} has {name} as {dtype.name}. Build it with float32 I/O.") from error

    def _add_context(self) -> None:
        # Nothing local refers to a context or the engine: a traceback would keep it alive past `close`.
        self._contexts.append(self._engine.create_execution_context())
        if self._contexts[-1] is None:
            raise CudaError(f"TensorRT made no execution context ({self._log.cause()})")
        frames = self.signature.frames
        if DYNAMIC in tuple(self._engine.get_tensor_shape(frames.name)):
            least, _, most = self._engine.get_tensor_profile_shape(frames.name, 0)
            if not self._contexts[-1].set_input_shape(frames.name, frames.shape):
                raise BadInput(
                    f"{self.path} takes batches of {least[0]} to {most[0]} and windows of {least[1]} to "
                    f"{most[1]}, not {self.batch} and {self.window}. Change --batch or --window."
                )

    def _bind(self) -> None:
        """A live step gets two contexts that take turns, each reading the state that the other wrote."""
        states = self.signature.states
        for _ in range(2 if states else 1):
            self._add_context()
        self._addresses: dict[str, int] = {}
        for name in self._names:
            shape, dtype = tuple(self._contexts[0].get_tensor_shape(name)), self._dtype(name)
            if DYNAMIC in shape:
                raise BadInput(f"The size of {name} in {self.path} depends on the data. Build it without.")
            self._addresses[name] = self._cuda.allocate(max(1, math.prod(shape) * dtype.itemsize))
            if name in (self.signature.frames.name, *self.signature.names.values()):
                self._pinned[name] = self._cuda.pin(shape, dtype)
        swapped = dict(self._addresses)
        for now, then in ((state.name, NEXT_PREFIX + state.name) for state in states):
            swapped[now], swapped[then] = swapped[then], swapped[now]
        for turn, addresses in enumerate((self._addresses, swapped)[: len(self._contexts)]):
            for name, address in addresses.items():
                if not self._contexts[turn].set_tensor_address(name, address):
                    raise CudaError(f"TensorRT refused the buffer for {name} ({self._log.cause()})")

    def _enqueue(self, turn: int) -> None:
        if not self._contexts[turn].execute_async_v3(self._cuda.stream):
            raise CudaError(f"TensorRT could not run it ({self._log.cause()})")

    def _prepare_turns(self) -> None:
        self._turns = [partial(self._enqueue, turn) for turn in range(len(self._contexts))]
        self._zero(self.signature.frames, *self.signature.states)
        for enqueue in self._turns:  # the first run sets up resources, which a capture must not see
            enqueue()
        self._cuda.wait()
        try:
            can_tell = hasattr(self._contexts[0], "is_stream_capturable")  # only TensorRT-RTX has it
            if can_tell and not self._contexts[0].is_stream_capturable(self._cuda.stream):
                raise CudaError("TensorRT reports that it cannot be captured")
            self._turns = [self._cuda.capture(enqueue) for enqueue in self._turns]
        except CudaError as error:
            self._log.errors.clear()
            self.notes.append(f"{self.path.name} runs without CUDA graph replay, so more slowly: {error}.")

    def _zero(self, *tensors: TensorSpec, prefix: str = "") -> None:
        for tensor in tensors:
            size_bytes = math.prod(tensor.shape) * tensor.dtype.itemsize
            self._cuda.zero(self._addresses[prefix + tensor.name], size_bytes)

    def _reset(self) -> None:
        with self._on_gpu():
            self._zero(*self.signature.states)
            self._zero(*self.signature.states, prefix=NEXT_PREFIX)
            self._cuda.wait()

    def _execute(self, frames: np.ndarray, outputs: Sequence[str]) -> list[np.ndarray]:
        cuda, name = self._cuda, self.signature.frames.name
        self._pinned[name][...] = frames
        with self._on_gpu():
            cuda.upload(self._addresses[name], self._pinned[name])
            cuda.timed(self._turns[0])
            for output in outputs:
                cuda.download(self._pinned[output], self._addresses[output])
            cuda.wait()
            self.device_ms = cuda.elapsed_ms()
        self._turns.reverse()
        return [self._pinned[output] for output in outputs]

    def profile(self, call: TimedCall, count: int) -> dict[str, float]:
        self._profiler = new_profiler(self._trt)
        with self._on_gpu():
            for context in self._contexts:  # reporting within the enqueue would wait, and spoil the capture
                context.profiler, context.enqueue_emits_profile = self._profiler, False
            self._prepare_turns()
            names = onnx_names(self._trt, self._engine)
        turns = itertools.cycle(range(len(self._contexts)))

        def report() -> float:
            with self._on_gpu():
                if not self._contexts[next(turns)].report_to_profiler():
                    raise CudaError(f"TensorRT gave no profile ({self._log.cause()})")
            return self.device_ms or 0

        return node_ms(self._profiler, call, report, count, names)

    def _close(self) -> None:
        if self._runtime is not None:
            with self._cuda.current():
                self._turns, self._pinned = [], {}
                # In this order, and before the CUDA context: each needs the next in its destructor.
                self._contexts = []
                self._engine = None
                self._runtime = None
        self._cuda.close()


def _module_for(path: Path, plan: bytes, built: Plan | None) -> ModuleType:
    if built:
        return require(built.module, f"{path} was built by {built.module}, so running it")
    likely = ("tensorrt_rtx", "tensorrt") if plan.startswith(_RTX_MAGIC) else ("tensorrt", "tensorrt_rtx")
    return require(next(filter(is_installed, likely), likely[0]), f"Running {path}")


def _load_error(path: Path, cause: str, built: Plan | None, trt: ModuleType, gpu: Gpu) -> TdtError:
    here = f"{trt.__name__} {trt.__version__}"
    if built and built.version != trt.__version__:
        return Unavailable(f"{path} was built by version {built.version}, and this is {here}. {_REBUILD}")
    if not built and _DAMAGED.search(cause):
        return BadInput(f"{path} is truncated, or not a plan for {here} ({cause}). Copy or build it again.")
    return Unavailable(f"{here} cannot load {path} on {gpu}: {cause}. {_REBUILD}")
