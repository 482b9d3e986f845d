"""The fused runtime: one graph launch takes the frames in, runs every kernel and brings positions out."""

from collections.abc import Callable, Sequence
from subprocess import CalledProcessError

import numpy as np
import torch
import triton
from triton.runtime.errors import OutOfResources, PTXASError
from triton.testing import do_bench_cudagraph

from tdt_deploy import spec
from tdt_deploy.errors import BadInput, Unavailable, first_line
from tdt_deploy.model.checkpoint import Checkpoint
from tdt_deploy.runners.base import Device, Runner, RunOptions
from tdt_deploy.runners.fused.launch import Launch
from tdt_deploy.runners.fused.program import Program, unsupported
from tdt_deploy.runners.fused.sequence import MAX_RESIDENT_UNITS
from tdt_deploy.runners.profilers.calls import OVERHEAD, TimedCall, medians
from tdt_deploy.runners.signature import POSITIONS, checkpoint_signature
from tdt_deploy.runners.torch_graph import GraphedCall

_OLDEST_GPU = (8, 0)
_TIMING_MS = 2


class FusedRunner(Runner):
    runtime = "fused"
    device: Device = "cuda"

    def __init__(self, checkpoint: Checkpoint, options: RunOptions = RunOptions()) -> None:
        network = checkpoint.network
        signature = checkpoint_signature(network.variant, options.window, options.batch)
        super().__init__(
            checkpoint.path, signature, options, variant=network.variant, origin=checkpoint.origin
        )
        self.precision, self.architecture = "fp16", network.architecture
        self.notes += checkpoint.notes
        if part := unsupported(network.architecture):
            raise BadInput(
                f"The fused runtime cannot run {self.path}: it has {part}. Leave out fused:, or export it."
            )
        if triton.knobs.runtime.interpret:
            self.device = "cpu"
            self.notes.append(
                "TRITON_INTERPRET is set: the fused kernels run on the CPU, and times mean nothing."
            )
        elif not torch.cuda.is_available():
            cause = "finds none" if torch.version.cuda else f"{torch.__version__} was built without CUDA"
            raise Unavailable(
                f"The fused runtime needs an NVIDIA GPU to run {self.path}, and PyTorch {cause}. "
                "Leave out fused: to run it on the CPU."
            )
        elif torch.cuda.get_device_capability() < _OLDEST_GPU:
            raise Unavailable(
                f"The fused runtime needs an sm80 GPU or newer, not {torch.cuda.get_device_name()}. "
                f"Export {self.path} as a TensorRT engine instead."
            )
        if network.architecture.gru > MAX_RESIDENT_UNITS:
            self.notes.append(
                f"A GRU of over {MAX_RESIDENT_UNITS} units does not stay on chip, so it is slow."
            )
        try:
            frames = torch.from_numpy(signature.frames.zeros()).to(self.device)
            self._program: Program | None = Program(network, frames)
            self._launches = [self._fastest(step) for step in self._program.steps]
            self._call = self._prepare(self._program)
        except (RuntimeError, CalledProcessError, triton.TritonError) as error:
            raise Unavailable(
                f"The fused runtime cannot load {self.path}: {first_line(error).rstrip('.')}. It needs "
                "GPU memory for the whole batch, and Triton needs a C compiler and Python's headers."
            ) from error

    def _fastest(self, step: list[Launch]) -> Launch:
        """The fastest of a step's tilings. One that needs more of the chip than this GPU has is skipped."""
        if self.device == "cpu":
            return step[0]
        times_ms, cause = {}, ""
        for index, launch in enumerate(step):
            try:
                times_ms[index] = _alone_ms(launch)
            except (OutOfResources, PTXASError) as error:
                cause = first_line(error).partition(". ")[0]
        if not times_ms:
            raise Unavailable(
                f"The fused {step[0].stage} kernel for {self.path} does not fit this GPU ({cause}). "
                "Export it as a TensorRT engine instead."
            )
        return step[min(times_ms, key=times_ms.__getitem__)]

    def _launch_all(self) -> None:
        for launch in self._launches:
            launch()

    def _prepare(self, program: Program) -> Callable[[np.ndarray], tuple[np.ndarray, float | None]]:
        def positions() -> torch.Tensor:
            self._launch_all()
            return program.sequence.positions

        def interpreted(frames: np.ndarray) -> tuple[np.ndarray, None]:
            program.frames.numpy()[...] = frames
            return positions().numpy(), None

        return interpreted if self.device == "cpu" else GraphedCall(program.frames, positions)

    def _execute(self, frames: np.ndarray, outputs: Sequence[str]) -> list[np.ndarray]:
        assert self._program
        positions, self.device_ms = self._call(frames)
        if tuple(outputs) == POSITIONS:
            positions = positions.reshape(self.batch, self.window, -1)
            return [positions[..., :2], positions[..., 2]]
        logits = self._program.sequence.logits.cpu().numpy().reshape(self.batch, self.window, 2, -1)
        return [logits[:, :, 0, : spec.GRID_WIDTH], logits[:, :, 1, : spec.GRID_HEIGHT]]

    def stage_ms(self) -> dict[str, float]:
        """The GPU time of each kernel, run alone with warm caches."""
        return {launch.stage: _alone_ms(launch) for launch in self._launches}

    def profile(self, call: TimedCall, count: int) -> dict[str, float]:
        if self.device == "cpu":
            return {}
        outside = ({OVERHEAD: call() - (self.device_ms or 0)} for _ in range(count))
        return medians(outside) | self.stage_ms()

    def _close(self) -> None:
        if self._program is not None:
            del self._call
            self._program, self._launches = None, []


def _alone_ms(launch: Launch) -> float:
    torch.cuda.synchronize()  # the timer uses a stream of its own
    return do_bench_cudagraph(launch, rep=_TIMING_MS, return_mode="median")
