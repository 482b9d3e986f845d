import numpy as np
import pytest
import torch
from seeded import SMALL, seeded_network

from tdt_deploy.architecture import paper_network
from tdt_deploy.decoding import decode
from tdt_deploy.model import live
from tdt_deploy.model.network import TDTracker
from tdt_deploy.model.probe import probe_frames
from tdt_deploy.model.weights import adaptive_pool_matrix
from tdt_deploy.spec import Variant


@pytest.mark.parametrize(
    ("variant", "parameters"),
    [
        (Variant(filter=True), 3_248_428),
        (Variant(), 3_039_532),
        (Variant(filter=True, mamba=False), 2_810_412),
        (Variant(temporal=False), 2_458_476),
    ],
)
def test_variants_have_the_papers_parameter_counts(variant, parameters):
    assert (
        sum(parameter.numel() for parameter in TDTracker(paper_network(variant)).parameters()) == parameters
    )


@pytest.mark.parametrize(("size", "pooled"), [(6, 4), (8, 4), (32, 128), (200, 128), (128, 128)])
def test_pool_matrix_is_the_adaptive_pool(size, pooled):
    wanted = torch.nn.functional.adaptive_avg_pool1d(torch.eye(size), pooled)
    np.testing.assert_allclose(adaptive_pool_matrix(size, pooled), wanted, atol=1e-7)


def test_decoding_gives_the_authors_positions(golden_outputs):
    x, y = golden_outputs["t100_logits_x"][None], golden_outputs["t100_logits_y"][None]
    xy, confidence = decode(x, y)
    np.testing.assert_array_equal(xy[0], golden_outputs["t100_xy"])
    np.testing.assert_allclose(confidence[0], golden_outputs["t100_confidence"], atol=1e-5)


@torch.inference_mode()
def test_features_in_pieces_are_those_of_the_whole(monkeypatch):
    monkeypatch.setattr(live, "_PIECE_FRAMES", 4)
    network, frames = seeded_network(widths=SMALL), torch.tensor(probe_frames(11))[None]
    torch.testing.assert_close(
        live.stream_features(network, frames), network.features(network.convolve(frames))
    )
