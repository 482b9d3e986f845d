"""The plain network in eager fp32: the reference for answers, and the baseline for speed."""

from collections.abc import Sequence

import numpy as np
import torch

from tdt_deploy.decoding import decode
from tdt_deploy.errors import Unavailable
from tdt_deploy.model.checkpoint import Checkpoint
from tdt_deploy.runners.base import Runner, RunOptions
from tdt_deploy.runners.profilers.calls import TimedCall
from tdt_deploy.runners.profilers.pytorch import node_ms
from tdt_deploy.runners.signature import POSITIONS, checkpoint_signature


class PyTorchRunner(Runner):
    runtime = "pytorch"

    def __init__(self, checkpoint: Checkpoint, options: RunOptions = RunOptions()) -> None:
        variant = checkpoint.network.variant
        signature = checkpoint_signature(variant, options.window, options.batch)
        super().__init__(checkpoint.path, signature, options, variant=variant, origin=checkpoint.origin)
        self.precision, self.device = "fp32", options.device or "cpu"
        self.notes += checkpoint.notes
        if self.device == "cuda" and not torch.cuda.is_available():
            raise Unavailable(f"Cannot run {self.path} on cuda: PyTorch finds no GPU. Use --device cpu.")
        self._network, self.architecture = checkpoint.network.to(self.device), checkpoint.network.architecture

    def profile(self, call: TimedCall, count: int) -> dict[str, float]:
        return node_ms(self._network, call, count, self.device == "cuda")

    @torch.inference_mode()
    def _execute(self, frames: np.ndarray, outputs: Sequence[str]) -> list[np.ndarray]:
        if torch.get_num_threads() != self.threads:
            torch.set_num_threads(self.threads)
        on_device = torch.tensor(frames, device=self.device)
        heads = self._forward_on_gpu(on_device) if self.device == "cuda" else self._network(on_device)
        logits = [head.cpu().numpy() for head in heads]
        return list(decode(*logits)) if tuple(outputs) == POSITIONS else logits

    def _forward_on_gpu(self, frames: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # cuDNN's default is not fp32
            start.record()
            logits = self._network(frames)
            end.record()
        end.synchronize()
        self.device_ms = start.elapsed_time(end)
        return logits
