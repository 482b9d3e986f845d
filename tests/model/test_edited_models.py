"""The authors' layout with other sizes, against a forward pass that shares no code with the package."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tdt_deploy import export
from tdt_deploy.model.probe import probe_frames
from tdt_deploy.runners.open import open_runner


class Edited(nn.Module):
    def __init__(self, kernels, temporal, widths, pooled):
        super().__init__()
        for n, (given, width, size) in enumerate(zip((2, *widths), widths, kernels, strict=False), 1):
            spatial = nn.Conv3d(given, width, (1, size, size), padding="same")
            in_time = nn.Conv3d(width, width, temporal, padding="same", bias=False)
            for kind, conv in (("spatial", spatial), ("temporal", in_time)):
                setattr(
                    self, f"conv{n}_{kind}", nn.Sequential(conv, nn.BatchNorm3d(width, momentum=1), nn.ReLU())
                )
        self.pool = nn.AdaptiveAvgPool3d((pooled, 4, 4))
        self.layernorm = nn.LayerNorm(16 * pooled)
        self.gru = nn.GRU(16 * pooled, 24, batch_first=True, bidirectional=True)
        self.fc_1, self.fc_2 = (
            nn.Sequential(nn.Linear(48, 20), nn.ReLU(), nn.Dropout(), nn.Linear(20, bins))
            for bins in (80, 60)
        )

    def forward(self, x):
        x = x.transpose(1, 2)
        for n in (1, 2, 3):
            x = getattr(self, f"conv{n}_temporal")(getattr(self, f"conv{n}_spatial")(x))
            x = F.avg_pool3d(x, (1, 3, 3)) if n < 3 else x
        x = self.gru(self.layernorm(self.pool(x.transpose(1, 2)).flatten(2)))[0]
        return torch.cat([self.fc_1(x), self.fc_2(x)], -1)


@pytest.mark.parametrize(
    "sizes",
    [
        ((5, 3, 7), (5, 3, 3), (8, 8, 16), 128),
        ((7, 5, 5), (3, 3, 3), (8, 8, 64), 64),
        ((7, 5, 5), (3, 1, 1), (8, 8, 128), 64),
    ],
)
@torch.no_grad()
def test_it_loads_exports_and_matches(tmp_path, sizes):
    torch.manual_seed(0)
    model, frames = Edited(*sizes), probe_frames(8)[None]
    model(torch.tensor(frames) / 15)
    wanted = model.eval()(torch.tensor(frames) / 15)
    unused_filter = {"fft_sptaial_weight_3": torch.tensor([1.0, 0.0]).repeat(51, 2048, 1)}
    torch.save(model.state_dict() | unused_filter, tmp_path / "a.pth")
    with open_runner(
        export(tmp_path / "a.pth", tmp_path / "a.onnx", window=8, calib=frames[0]).paths[0]
    ) as runner:
        np.testing.assert_allclose(np.concatenate(runner.logits(frames), -1), wanted, atol=1e-4)
