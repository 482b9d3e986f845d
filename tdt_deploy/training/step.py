"""One step of training: the loss, its gradient and the update."""

import gc
import math
from typing import Any

import torch
from torch import Tensor, nn

from tdt_deploy.model.network import TDTracker
from tdt_deploy.training.fast import DTYPES, FastForm, native_precision
from tdt_deploy.training.loss import heatmap_loss
from tdt_deploy.training.muon import Muon
from tdt_deploy.training.recipe import Phase, Recipe

_FINAL_RATE = 1e-6
# Muon suits matrices between two hidden layers. The others, and every vector, stay with AdamW.
_MUON_LAYERS = ("conv", "gru", "fc_1.0", "fc_2.0", "mamba.mixer.in_proj", "mamba.mixer.out_proj")


def learning_rate(recipe: Recipe, step: int, steps: int) -> float:
    """A linear warm-up into one cosine over all phases."""
    decayed = max(step - recipe.hold_steps, 0) / max(steps - recipe.hold_steps, 1)
    final = min(_FINAL_RATE, recipe.learning_rate)
    rate = final + (recipe.learning_rate - final) * (1 + math.cos(math.pi * decayed)) / 2
    return rate * min(1, (step + 1) / (recipe.warmup_steps + 1))


class Stepper:
    def __init__(self, network: TDTracker, recipe: Recipe, device: torch.device) -> None:
        self.network, self.device = network.to(device), device
        self.precision = native_precision(device) if recipe.precision == "auto" else recipe.precision
        self.form = FastForm(network, DTYPES[self.precision])
        self._forward: nn.Module = self.form
        self._scaler = torch.amp.GradScaler(device.type, enabled=self.precision == "fp16")

        matrices = {
            name: parameter
            for name, parameter in network.named_parameters()
            if recipe.optimizer == "muon" and parameter.ndim > 1 and name.startswith(_MUON_LAYERS)
        }
        others = [parameter for name, parameter in network.named_parameters() if name not in matrices]
        decay = recipe.weight_decay
        self._optimizers: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(others, weight_decay=decay, fused=True)
        ]
        if matrices:
            dtype = torch.bfloat16 if native_precision(device) == "bf16" else torch.float32
            self._optimizers.append(Muon(matrices.values(), decay, dtype))

    def start_phase(self, phase: Phase) -> None:
        self.finish()  # the last phase's wrapper must let go of the gradients
        self.form.start_training(phase.frozen_stages, phase.fixed_norms)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self._forward = nn.parallel.DistributedDataParallel(self.form)

    def finish(self) -> None:
        """Call it before the process group ends. A DDP wrapper that outlives the group can deadlock on it."""
        if self._forward is not self.form:
            self._forward = self.form
            gc.collect()

    def step(self, frames: Tensor, xy: Tensor, sigma_px: float, rate: float) -> Tensor:
        """Learn from frames (B, T, C, 60, 80) and labels (B, T, 2). Returns the loss before the update."""
        logits_x, logits_y = self._forward(frames.to(self.device, non_blocking=True))
        loss = heatmap_loss(logits_x, logits_y, xy.to(self.device, non_blocking=True), sigma_px)
        self.network.zero_grad()
        self._scaler.scale(loss).backward()
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = rate
            self._scaler.step(optimizer)
        self._scaler.update()
        return loss.detach()

    def state(self) -> list[dict[str, Any]]:
        return [part.state_dict() for part in self._parts()]

    def restore(self, state: list[dict[str, Any]]) -> None:
        for part, saved in zip(self._parts(), state, strict=True):
            if saved:  # the scaler has no state unless the precision was fp16
                part.load_state_dict(saved)

    def _parts(self) -> list[Any]:
        return [self.network, self._scaler, *self._optimizers]
