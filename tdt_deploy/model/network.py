"""The network in plain PyTorch: the reference that every faster form is tested against.

Attribute names follow the keys of the authors' checkpoints.
"""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tdt_deploy import spec
from tdt_deploy.architecture import Architecture, Conv
from tdt_deploy.model.mamba import Mamba
from tdt_deploy.model.weights import Weights


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, layer: Conv) -> Tensor:
    """`layer`'s convolution of (B, C, T, H, W) or, with a weight that has no time axis, of (N, C, H, W)."""
    padding = layer.padding[5 - x.ndim :]
    even = [min(pair) for pair in padding]  # PyTorch's own padding is the same on both sides, and is free
    extra = [side - min(pair) for pair in reversed(padding) for side in pair]
    if any(extra):
        x = F.pad(x, extra)
    if x.ndim == 4:
        return F.conv2d(x, weight, bias, layer.stride, even)
    return F.conv3d(x, weight, bias, (1, layer.stride, layer.stride), even)


class ConvBlock(nn.Sequential):
    """A convolution, its batch norm, ReLU and pool, over (B, C, T, H, W)."""

    def __init__(self, channels: int, layer: Conv) -> None:
        super().__init__(
            nn.Conv3d(channels, layer.width, layer.kernel, bias=layer.bias), nn.BatchNorm3d(layer.width)
        )
        self.layer = layer

    @property
    def conv(self) -> nn.Conv3d:
        return cast(nn.Conv3d, self[0])

    @property
    def norm(self) -> nn.BatchNorm3d:
        return cast(nn.BatchNorm3d, self[1])

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(convolution(x, self.conv.weight, self.conv.bias, self.layer)).relu_()
        return x if self.layer.pool == 1 else F.avg_pool3d(x, (1, self.layer.pool, self.layer.pool))


class FrequencyFilter(nn.Module):
    """One complex weight per feature and frequency. (B, 100, features) to the same."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(spec.FILTER_WINDOW // 2 + 1, features, 2))
        self.weight.data[..., 0] = 1

    def forward(self, x: Tensor) -> Tensor:
        spectrum = torch.fft.rfft(x.float(), dim=1, norm="ortho") * torch.view_as_complex(self.weight.float())
        return F.relu(torch.fft.irfft(spectrum, n=spec.FILTER_WINDOW, dim=1, norm="ortho")).to(x.dtype)


class TDTracker(nn.Module):
    """Frames (B, T, C, 60, 80) to logits for x (B, T, 80) and y (B, T, 60)."""

    def __init__(
        self, architecture: Architecture, feature_dropout: float = 0.5, head_dropout: float = 0.5
    ) -> None:
        super().__init__()
        self.architecture, self.variant = architecture, architecture.variant
        self.feature_dropout = feature_dropout
        self.conv_blocks: list[ConvBlock] = []
        channels = spec.frame_shape(architecture.representation)[0]
        for layer in architecture.convs:
            self.conv_blocks.append(ConvBlock(channels, layer))
            self.add_module(layer.name, self.conv_blocks[-1])
            channels = layer.width
        features, width = architecture.features, architecture.directions * architecture.gru
        self.filter = FrequencyFilter(features) if architecture.filter else None
        self.layernorm = nn.LayerNorm(features, eps=spec.NORM_EPS)
        self.gru = nn.GRU(
            features, architecture.gru, batch_first=True, bidirectional=architecture.bidirectional
        )
        self.mamba = Mamba(width, architecture.mamba) if architecture.mamba else None
        self.fc_1, self.fc_2 = (
            nn.Sequential(
                nn.Linear(width, architecture.head),
                nn.ReLU(),
                nn.Dropout(head_dropout),
                nn.Linear(architecture.head, bins),
            )
            for bins in (spec.GRID_WIDTH, spec.GRID_HEIGHT)
        )

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        return self.logits(self.features(self.convolve(frames)))

    def convolve(self, frames: Tensor) -> Tensor:
        """Frames (B, T, C, 60, 80) to the last convolution's maps (B, T, C', H, W)."""
        x = frame_values(frames).transpose(1, 2)
        for block in self.conv_blocks:
            x = block(x)
        return x.transpose(1, 2)

    def features(self, maps: Tensor) -> Tensor:
        """Those maps to (B, T, features)."""
        maps = F.dropout(maps, self.feature_dropout, self.training)
        x = F.adaptive_avg_pool3d(maps, self.architecture.feature_shape)
        if self.training:  # whole columns of the 4×4 map go, for the whole window
            x = x * F.dropout(x.new_ones(len(x), 1, 1, 1, x.shape[-1]), self.feature_dropout)
        return x.flatten(2)

    def logits(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The recurrent layers and the heads."""
        x = features if self.filter is None else self.filter(features)
        late = self.architecture.lookahead or 0
        if late:  # the last frame repeats, to bring out the answers that are still due
            x = torch.cat([x, x[:, -1:].expand(-1, late, -1)], 1)
        x = self.gru(self.layernorm(x))[0][:, late:]
        if self.mamba is not None:
            x = self.mamba(x)
        return self.fc_1(x), self.fc_2(x)

    def weights(self) -> Weights:
        return Weights(self.architecture, {key: v.cpu().numpy() for key, v in self.state_dict().items()})


def frame_values(frames: Tensor) -> Tensor:
    return frames / spec.CODE_SCALE if frames.dtype == torch.uint8 else frames
