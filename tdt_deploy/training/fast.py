"""The form of TDTracker that trains quickly. It has no parameters but the network's own."""

import math
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tdt_deploy import spec
from tdt_deploy.model.network import ConvBlock, TDTracker, convolution

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_JOINED_WINDOWS = 4


def native_precision(device: torch.device) -> str:
    """The lowest precision that this hardware computes in. An emulated one would be slower than fp32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    features = torch.cpu.get_capabilities()
    return "bf16" if features.get("avx512_bf16") or features.get("amx_bf16") else "fp32"


class FastForm(nn.Module):
    """Runs the convolutions, 99% of the work, in `dtype` and channels-last, and the rest in fp32."""

    def __init__(self, network: TDTracker, dtype: torch.dtype) -> None:
        super().__init__()
        self.network, self.dtype = network, dtype

    def start_training(self, frozen_stages: int = 0, fixed_norms: bool = False) -> None:
        self.train()
        for block, stage in zip(self.network.conv_blocks, self.network.architecture.stages, strict=True):
            frozen = stage < frozen_stages
            block.requires_grad_(not frozen).train(not (frozen or fixed_norms))

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """As `TDTracker.forward`."""
        return self.logits(self.convolve(frames))

    def convolve(self, frames: Tensor) -> Tensor:
        """As `TDTracker.convolve`."""
        # Time joins the batch, because only the 2-D norms and pools have fast channels-last kernels.
        x = frames.flatten(0, 1).to(self.dtype, memory_format=torch.channels_last)
        # Whole codes are exact in 16 bits, so their scale goes into the first weights.
        scale = 1 / spec.CODE_SCALE if frames.dtype == torch.uint8 else 1
        for block in self.network.conv_blocks:
            x, scale = self._block(block, x, scale, window=frames.shape[1]).relu_(), 1
            if block.layer.pool > 1:
                x = F.avg_pool2d(x, block.layer.pool)
        return x.to(torch.float32, memory_format=torch.contiguous_format).unflatten(0, frames.shape[:2])

    def logits(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        features = self.network.features(maps)
        if not (self.training and self.network.architecture.causal):
            return self.network.logits(features)
        # Windows run on into one another, so that it learns to recover from an old and wrong state.
        streams = len(maps) // math.gcd(len(maps), _JOINED_WINDOWS)
        logits_x, logits_y = self.network.logits(features.reshape(streams, -1, features.shape[-1]))
        return logits_x.reshape(*maps.shape[:2], -1), logits_y.reshape(*maps.shape[:2], -1)

    def _block(self, block: ConvBlock, x: Tensor, scale: float, window: int) -> Tensor:
        """One convolution and its batch norm, over (B × T, C, H, W)."""
        conv, norm = block.conv, block.norm
        mean, variance = cast(Tensor, norm.running_mean), cast(Tensor, norm.running_var)
        # Centred on the running mean: the channels-last norm sums in fp32, which drifts over a large batch.
        weight, bias = conv.weight * scale, -mean if conv.bias is None else conv.bias - mean
        if not norm.training:  # fixed statistics fold into the convolution
            gain = norm.weight * (variance + norm.eps).rsqrt()
            weight, bias = weight * gain.view(-1, 1, 1, 1, 1), norm.bias + gain * bias
        weight, bias = weight.to(self.dtype, memory_format=torch.channels_last_3d), bias.to(self.dtype)
        if block.layer.temporal:
            x = convolution(x.unflatten(0, (-1, window)).transpose(1, 2), weight, bias, block.layer)
            x = x.transpose(1, 2).flatten(0, 1)
        else:
            x = convolution(x, weight.squeeze(2), bias, block.layer)
        if not norm.training:
            return x
        moved = torch.zeros_like(mean)
        x = F.batch_norm(x, moved, variance, norm.weight, norm.bias, True, norm.momentum or 0, norm.eps)
        mean += moved
        cast(Tensor, norm.num_batches_tracked).add_(1)
        return x
