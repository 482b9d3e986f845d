"""One step of training: the loss, its gradient and the update."""

import gc
import math
from typing import Any

import torch
from torch import Tensor, nn

from tdt_deploy.model.network import TDTracker
from tdt_deploy.training.fast import DTYPES, FastForm, native_precision
from tdt_deploy.training.loss import MapLoss, heatmap_loss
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


class _Objective(nn.Module):
    """Holds all that learns, so that DDP can wrap it."""

    def __init__(self, form: FastForm, map_weight: float) -> None:
        super().__init__()
        self.form, self.map_weight = form, map_weight
        self.map_loss = MapLoss(form.network.architecture) if map_weight else None

    def forward(self, frames: Tensor, xy: Tensor, sigma_px: float) -> Tensor:
        maps = self.form.convolve(frames)
        logits_x, logits_y = self.form.logits(maps)
        loss = heatmap_loss(logits_x, logits_y, xy, sigma_px)
        return loss + self.map_weight * self.map_loss(maps, xy) if self.map_loss else loss


class Stepper:
    def __init__(self, network: TDTracker, recipe: Recipe, device: torch.device) -> None:
        self.network, self.device = network.to(device), device
        self.precision = native_precision(device) if recipe.precision == "auto" else recipe.precision
        self.form = FastForm(network, DTYPES[self.precision])
        self._objective = _Objective(self.form, recipe.map_loss).to(device)
        self._forward: nn.Module = self._objective
        self._scaler = torch.amp.GradScaler(device.type, enabled=self.precision == "fp16")

        matrices = {
            name: parameter
            for name, parameter in network.named_parameters()
            if recipe.optimizer == "muon" and parameter.ndim > 1 and name.startswith(_MUON_LAYERS)
        }
        others = [parameter for name, parameter in network.named_parameters() if name not in matrices]
        if self._objective.map_loss:
            others.append(self._objective.map_loss.weight)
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
            self._forward = nn.parallel.DistributedDataParallel(self._objective)

    def finish(self) -> None:
        """Call it before the process group ends. A DDP wrapper that outlives the group can deadlock on it."""
        if self._forward is not self._objective:
            self._forward = self._objective
            gc.collect()

    def step(self, frames: Tensor, xy: Tensor, sigma_px: float, rate: float) -> Tensor:
        """Learn from frames (B, T, C, 60, 80) and labels (B, T, 2). Returns the loss before the update."""
        loss = self._forward(*(part.to(self.device, non_blocking=True) for part in (frames, xy)), sigma_px)
        self._objective.zero_grad()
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
        return [self.network, self._scaler, *self._optimizers, *filter(None, [self._objective.map_loss])]
