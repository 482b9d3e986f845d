"""OpenVINO on the CPU."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tdt_deploy.errors import BadInput
from tdt_deploy.extras import require
from tdt_deploy.manifest import Manifest
from tdt_deploy.runners.base import Runner, RunOptions
from tdt_deploy.runners.profilers.calls import TimedCall
from tdt_deploy.runners.profilers.openvino import node_ms
from tdt_deploy.runners.signature import NEXT_PREFIX, Signature


class OpenVinoRunner(Runner):
    runtime = "openvino"

    def __init__(
        self, path: Path, signature: Signature, options: RunOptions, manifest: Manifest | None
    ) -> None:
        super().__init__(path, signature, options, manifest)
        self._ov = require("openvino", f"Running {path} on OpenVINO")
        self._load(profiling=False)

    def _load(self, profiling: bool) -> None:
        path, signature = self.path, self.signature
        settings = {
            "PERF_COUNT": profiling,
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": self.threads,
            "INFERENCE_PRECISION_HINT": "f32",  # left alone, it picks bf16 on CPUs that have it
            "ENABLE_CPU_PINNING": False,  # pinning would also tie the caller's thread to one core
        }
        try:
            core = self._ov.Core()
            model = core.read_model(path)
            if model.is_dynamic():
                model.reshape({signature.frames.name: list(signature.frames.shape)})
            self._compiled = core.compile_model(model, "CPU", settings)
        except RuntimeError as error:
            raise BadInput(f"OpenVINO cannot load {path}: {str(error).strip().splitlines()[-1]}") from error
        self._frames = signature.frames.zeros()
        self._requests: list[Any] = [self._compiled.create_infer_request()]
        if signature.states:  # two requests take turns, each reading the state that the other wrote
            self._requests.append(self._compiled.create_infer_request())
        self._states = [[state.zeros() for state in signature.states] for _ in self._requests]
        for request, now, then in zip(self._requests, self._states, reversed(self._states), strict=True):
            self._share(request, signature.frames.name, self._frames)
            for state, source, target in zip(signature.states, now, then, strict=True):
                self._share(request, state.name, source)
                self._share(request, NEXT_PREFIX + state.name, target)

    def _share(self, request: Any, name: str, array: np.ndarray) -> None:
        request.set_tensor(name, self._ov.Tensor(array, shared_memory=True))

    def _reset(self) -> None:
        for arrays in self._states:
            for array in arrays:
                array.fill(0)

    def _execute(self, frames: np.ndarray, outputs: Sequence[str]) -> list[np.ndarray]:
        request = self._requests[0]
        self._frames[...] = frames
        request.infer(share_outputs=True)
        self._requests.reverse()
        return [request.get_tensor(name).data for name in outputs]

    def profile(self, call: TimedCall, count: int) -> dict[str, float]:
        self._load(profiling=True)
        return node_ms(self._requests, call, count)

    def _close(self) -> None:
        self._requests, self._compiled = [], None
