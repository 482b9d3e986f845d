import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import special, stats
from seeded import SMALL, seeded_network

from tdt_deploy.architecture import Architecture, Conv
from tdt_deploy.model.probe import probe_frames
from tdt_deploy.spec import Variant
from tdt_deploy.training.fast import FastForm, native_precision
from tdt_deploy.training.loss import MapLoss, heatmap_loss
from tdt_deploy.training.muon import Muon
from tdt_deploy.training.recipe import Phase, Recipe
from tdt_deploy.training.step import Stepper, learning_rate

CPU = torch.device("cpu")
XY = torch.linspace(10, 50, 12).reshape(2, 3, 2)


def frames_for(variant=Variant()):
    return torch.from_numpy(probe_frames(6, variant.representation)).unflatten(0, (2, 3))


def network_for(variant=Variant()):
    network = seeded_network(variant, SMALL)
    network.feature_dropout = 0  # its mask follows the memory layout, which differs between the forms
    for block in network.conv_blocks:
        block.norm.momentum = 0.1
    return network


def run(model, frames):
    torch.manual_seed(0)  # the same dropout in the heads of both forms
    logits = model(frames)
    heatmap_loss(*logits, XY, 1).backward()
    return torch.cat(logits, -1).detach()


def gradient(network):
    return torch.cat([parameter.grad.flatten() for parameter in network.parameters()])


@pytest.mark.parametrize("fixed_norms", [False, True])
@pytest.mark.parametrize(
    "variant", [Variant(), Variant(temporal=False, representation="voxel_grid")], ids=str
)
def test_the_fast_form_has_the_outputs_gradients_and_statistics_of_the_network(variant, fixed_norms):
    reference = network_for(variant).train()
    for block in reference.conv_blocks:
        block.train(not fixed_norms)
    form = FastForm(copy.deepcopy(reference), torch.float32)
    form.start_training(fixed_norms=fixed_norms)
    frames = frames_for(variant)
    torch.testing.assert_close(run(form, frames), run(reference, frames), atol=2e-4, rtol=0)
    assert (gradient(form.network) - gradient(reference)).norm() < 0.005 * gradient(reference).norm()
    torch.testing.assert_close(form.network.state_dict(), reference.state_dict(), atol=1e-4, rtol=1e-4)


def test_bf16_follows_the_same_gradient():
    reference = network_for().train()
    form = FastForm(copy.deepcopy(reference), torch.bfloat16)
    assert (run(form, frames_for()) - run(reference, frames_for())).abs().max() < 0.05
    assert torch.cosine_similarity(gradient(form.network), gradient(reference), dim=0) > 0.95


@pytest.mark.parametrize(
    ("features", "precision"), [({"avx2": True}, "fp32"), ({"avx512_bf16": True}, "bf16")]
)
def test_a_cpu_gets_bf16_only_if_it_computes_in_it(monkeypatch, features, precision):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert native_precision(CPU) == precision


def test_the_loss_is_the_kl_divergence_from_a_gaussian_over_labelled_frames():
    logits = [torch.randn(1, 3, bins, generator=torch.Generator().manual_seed(bins)) for bins in (80, 60)]
    xy = torch.tensor([[[10.25, 59.5], [np.nan, np.nan], [70, 3]]])
    expected = sum(
        stats.entropy(
            stats.norm.pdf(np.arange(head.shape[-1]), xy[0, at, axis], 2),
            special.softmax(head[0, at].numpy()),
        )
        for at in (0, 2)
        for axis, head in enumerate(logits)
    )
    assert heatmap_loss(*logits, xy, 2).item() == pytest.approx(expected / 2, rel=1e-5)
    assert heatmap_loss(*logits, xy * np.nan, 2) == 0


def test_the_rate_warms_up_holds_and_falls_along_a_cosine():
    paper = [learning_rate(Recipe(), step, 100) for step in (0, 50, 100)]
    assert paper == pytest.approx([2e-3, (2e-3 + 1e-6) / 2, 1e-6])
    held = replace(Recipe(), warmup_steps=3, hold_steps=60)
    rates = [learning_rate(held, step, 100) for step in (0, 3, 60, 80)]
    assert rates == pytest.approx([5e-4, 2e-3, 2e-3, paper[1]])


@pytest.mark.parametrize(("optimizer", "precision"), [("adamw", "fp32"), ("muon", "fp32"), ("adamw", "fp16")])
def test_steps_lower_the_loss_and_change_all_but_the_frozen_stages(optimizer, precision):
    network = network_for()
    torch.manual_seed(0)
    before = copy.deepcopy(network.state_dict())
    stepper = Stepper(network, Recipe(optimizer=optimizer, precision=precision), CPU)
    stepper.start_phase(Phase(frozen_stages=2))
    losses = [stepper.step(frames_for(), XY, 1, 3e-3) for _ in range(10)]
    assert losses[-1] < 0.95 * losses[0]
    unchanged = {key for key, value in network.state_dict().items() if torch.equal(value, before[key])}
    assert unchanged == {key for key in before if key.startswith(("conv1_", "conv2_"))}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(8, 3, 2, 2), (24, 6)])
def test_muon_takes_pytorchs_steps_and_resumes_from_its_state(shape, dtype):
    torch.manual_seed(0)
    start, gradients = torch.randn(shape), torch.randn(4, *shape)
    flat = start.flatten(1).clone()
    reference = torch.optim.Muon([flat], 0.1, 0.05, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    flat.grad = gradients[0].flatten(1)
    reference.step()
    resumed = flat.reshape(shape).clone()
    ours = Muon([resumed], 0.05, dtype)
    ours.load_state_dict(copy.deepcopy(reference.state_dict()))
    for gradient in gradients[1:]:
        resumed.grad, flat.grad = gradient, gradient.flatten(1)
        reference.step()
        ours.step()
    assert (resumed.flatten(1) - flat).norm() < 0.03 * (flat - start.flatten(1)).norm()


def test_the_map_loss_is_least_where_a_cells_channel_points():
    """Channel 6 of the cell in row 2 and column 3 stands for its bin in row 1 and column 2."""
    loss, maps = MapLoss(Architecture((Conv(16, (1, 12, 12), 12),))), torch.zeros(1, 1, 16, 5, 6)
    loss.weight.data[:, :, 0, 0], maps[0, 0, 6, 2, 3] = torch.eye(16), 5
    near = [(x + 0.5, y + 0.5) for x in range(34, 52) for y in range(20, 38)]
    assert min(near, key=lambda place: loss(maps, torch.tensor([[place]])).item()) == (43.5, 28.5)
    assert loss(maps, torch.full((1, 1, 2), torch.nan)) == 0
    assert loss(0 * maps, torch.tensor([[near[0]]])).item() == pytest.approx(np.log(20 * 24))
