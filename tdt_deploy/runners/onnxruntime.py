"""ONNX Runtime: its CPU provider, or its CUDA or TensorRT provider when asked for by name."""

import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from tdt_deploy.errors import BadInput, Unavailable, first_line, out_of_memory
from tdt_deploy.manifest import Manifest
from tdt_deploy.runners.base import Device, Runner, RunOptions
from tdt_deploy.runners.profilers.calls import TimedCall
from tdt_deploy.runners.profilers.onnxruntime import node_ms
from tdt_deploy.runners.signature import NEXT_PREFIX, OUTPUT_SIZES, Signature
from tdt_deploy.runtimes import RUNTIMES, STYLES

_CUDA = ("CUDAExecutionProvider", {"use_tf32": "0"})
_DTYPES = {"tensor(float16)": np.float16, "tensor(float)": np.float32, "tensor(double)": np.float64}


@dataclass(frozen=True)
class _RawName:
    """ONNX Runtime takes a file name that is not UTF-8 only as bytes, and takes bare bytes for the model."""

    path: Path

    def __fspath__(self) -> bytes:
        return os.fsencode(self.path)


class OnnxRuntimeRunner(Runner):
    runtime = "onnxruntime"

    def __init__(
        self, path: Path, signature: Signature, options: RunOptions, manifest: Manifest | None
    ) -> None:
        super().__init__(path, signature, options, manifest)
        self.provider = RUNTIMES[self.runtime].provider or "CPUExecutionProvider"
        absent = Unavailable(
            f"Cannot run {path}: ONNX Runtime's {self.provider} does not load here. It needs an NVIDIA GPU, "
            "and onnxruntime-gpu installed in place of onnxruntime."
        )
        if self.provider not in ort.get_available_providers():
            raise absent
        self._session = self._load(self._settings())
        if self._session.get_providers()[0] != self.provider:  # it falls back to the CPU without a word
            raise absent
        self._results = self._result_arrays()
        self.reset()

    def _load(self, settings: ort.SessionOptions) -> Any:
        # On ARM it rewrites fp16 pools as channels-last ones, for which 1.23 then has no kernel.
        skipped = ["NhwcTransformer"] if self.precision == "fp16" else []
        try:
            return ort.InferenceSession(
                _RawName(self.path),
                settings,
                self._providers(),
                enable_fallback=False,
                disabled_optimizers=skipped,
            )
        except Exception as error:  # its errors share no base class
            raise out_of_memory(error) or BadInput(
                f"ONNX Runtime cannot load {self.path}: {first_line(error)}"
            ) from error

    def _result_arrays(self) -> dict[str, np.ndarray]:
        """Every call writes into these. Fetching outputs afresh would take a tenth of a student's tick."""
        types = {tensor.name: tensor.type for tensor in self._session.get_outputs()}
        return {
            own: np.zeros((self.batch, self.window, *OUTPUT_SIZES[name]), _DTYPES[types[own]])
            for name, own in self.signature.names.items()
        }

    def _providers(self) -> list[Any]:
        return [self.provider]

    def _settings(self) -> ort.SessionOptions:
        settings = ort.SessionOptions()
        settings.intra_op_num_threads = self.threads
        # A planned block comes on top of the first call's memory: for a window, much more for no gain.
        settings.enable_mem_pattern = bool(self.signature.states)
        settings.log_severity_level = 4  # errors come as exceptions
        # Workers spin between operators, but must not take cores from the caller once a call has returned.
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        if self.lookahead is not None:  # most of a tick's operators are too small to give them work
            settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if self.device == "cpu" and self.manifest and not STYLES[self.manifest.runtime].uint8:
            # Its int8 weights would saturate the kernels of x86 without VNNI, so Q/DQ is simulated in float.
            settings.add_session_config_entry("session.disable_quant_qdq", "1")
        return settings

    def _reset(self) -> None:
        """Two bindings take turns, each reading the state that the other wrote, so state is never copied."""
        states = self.signature.states
        buffers = [
            [ort.OrtValue.ortvalue_from_numpy(s.zeros(), self.device) for s in states] for _ in range(2)
        ]
        self._bindings = [self._session.io_binding() for _ in range(2)]
        for binding, now, then in zip(self._bindings, buffers, reversed(buffers), strict=True):
            for name, array in self._results.items():
                binding.bind_output(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
            for state, source, target in zip(states, now, then, strict=True):
                binding.bind_ortvalue_input(state.name, source)
                binding.bind_ortvalue_output(NEXT_PREFIX + state.name, target)
        self._buffers = buffers  # the bindings do not own them

    def _execute(self, frames: np.ndarray, outputs: Sequence[str]) -> list[np.ndarray]:
        binding = self._bindings[0]
        binding.bind_cpu_input(self.signature.frames.name, frames)
        try:
            self._session.run_with_iobinding(binding)
        except RuntimeError as error:
            raise out_of_memory(error) or BadInput(
                f"ONNX Runtime cannot run {self.path}: {first_line(error)}"
            ) from error
        self._bindings.reverse()
        return [self._results[name] for name in outputs]

    def profile(self, call: TimedCall, count: int) -> dict[str, float]:
        if self.device != "cpu":  # its events time a kernel's launch, and not the kernel
            return {}
        with tempfile.TemporaryDirectory(prefix="tdt-deploy-") as folder:
            self._bindings, self._session = [], self._load(_profiling(self._settings(), folder))
            self.reset()
            return node_ms(self._session, call, count)

    def _close(self) -> None:
        self._bindings, self._buffers, self._session = [], [], None


class GpuProviderRunner(OnnxRuntimeRunner):
    """ONNX Runtime hands each node that a provider cannot take to the next provider, and last to the CPU.

    A profile of the first call shows where the nodes ran, in every version and inside loops too.
    """

    device: Device = "cuda"

    def __init__(
        self, path: Path, signature: Signature, options: RunOptions, manifest: Manifest | None
    ) -> None:
        with tempfile.TemporaryDirectory(prefix="tdt-deploy-") as self._profile_folder:
            super().__init__(path, signature, options, manifest)
            try:
                self.logits(signature.frames.zeros())
            finally:  # later calls are not profiled
                profile = Path(self._session.end_profiling())
            operators = _operators_by_provider(profile.read_text(encoding="utf-8", errors="replace"))
        self.reset()
        self.notes += [
            f"ONNX Runtime runs some nodes on its {provider}, not its {self.provider}: "
            f"{', '.join(sorted(names))}. The times include those nodes, and any copies to and from them."
            for provider, names in operators.items()
            if provider != self.provider
        ]

    def _settings(self) -> ort.SessionOptions:
        return _profiling(super()._settings(), self._profile_folder)


def _profiling(settings: ort.SessionOptions, folder: str) -> ort.SessionOptions:
    settings.enable_profiling = True
    settings.profile_file_prefix = str(Path(folder, "profile"))
    return settings


def _operators_by_provider(profile: str) -> dict[str, set[str]]:
    """A profile has one event a line. It is not always JSON: 1.22 does not escape the nodes' names."""
    operators: dict[str, set[str]] = {}
    for event in profile.splitlines():
        fields = dict(re.findall(r'"(provider|op_name)" ?: ?"([^"]+)"', event))
        if "provider" in fields:
            operators.setdefault(fields["provider"], set()).add(fields["op_name"])
    return operators


class CudaProviderRunner(GpuProviderRunner):
    runtime = "onnxruntime-cuda"

    def _providers(self) -> list[Any]:
        return [_CUDA]


class TensorRTProviderRunner(GpuProviderRunner):
    runtime = "onnxruntime-tensorrt"

    def _providers(self) -> list[Any]:
        flags = {"trt_fp16_enable": self.precision == "fp16", "trt_int8_enable": self.precision == "int8"}
        return [(self.provider, flags), _CUDA]
