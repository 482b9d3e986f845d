"""The network that a run starts from."""

from dataclasses import replace
from typing import cast

import torch
from torch import nn

from tdt_deploy import spec
from tdt_deploy.architecture import Architecture, Widths
from tdt_deploy.errors import BadInput
from tdt_deploy.files import PathLike
from tdt_deploy.model.authors import check_authors_layout
from tdt_deploy.model.checkpoint import load_checkpoint
from tdt_deploy.model.network import ConvBlock, TDTracker
from tdt_deploy.training.recipe import Recipe

_BUMP_HEIGHT, _BUMP_SIGMA_PX = 0.3, 4


def starting_network(recipe: Recipe, init: PathLike | None) -> tuple[TDTracker, tuple[str, ...]]:
    """Seeded weights or those of the checkpoint `init`, and what the user should know about them."""
    if recipe.network and recipe.widths != Widths():
        raise BadInput("The recipe has both [widths] and [network]. Take one out.")
    torch.manual_seed(recipe.seed)
    if init is None:
        if recipe.phase[0].frozen_stages or recipe.phase[0].fixed_norms:
            raise BadInput("The recipe's first phase freezes layers that have not learnt yet. Give --init.")
        network = TDTracker(recipe.architecture, recipe.feature_dropout, recipe.head_dropout)
        notes: tuple[str, ...] = ()
        if recipe.smooth_heads:
            for head in (network.fc_1, network.fc_2):
                _make_smooth(cast(nn.Linear, head[-1]))
        if recipe.pretrained:
            _copy_first_layers(network, load_checkpoint(recipe.pretrained).network)
    else:
        checkpoint = load_checkpoint(init, recipe)
        trained, notes = checkpoint.network, checkpoint.notes
        if recipe.representation not in (None, trained.variant.representation):
            raise BadInput(
                f"{init} reads the {trained.variant.representation} representation, not "
                f"{recipe.representation}. Leave out --representation or --init."
            )
        alike = replace(recipe.architecture, representation=trained.variant.representation)
        if (recipe.network or recipe.widths != Widths()) and alike.without(
            trained.variant.absent
        ) != trained.architecture:
            raise BadInput(
                f"{init} has other widths or layers than the recipe. Take [widths] or [network] out of it."
            )
        network = TDTracker(trained.architecture, recipe.feature_dropout, recipe.head_dropout)
        network.load_state_dict(trained.state_dict())
    _check_fit(network.architecture, recipe)
    return network, notes


def _copy_first_layers(network: TDTracker, pretrained: TDTracker) -> None:
    """A layer means nothing without those before it, so none is copied past the first that differs."""
    if network.variant.representation != pretrained.variant.representation:
        return
    for own, theirs in zip(network.children(), pretrained.children(), strict=False):
        if _form(own) != _form(theirs):
            return
        own.load_state_dict(theirs.state_dict())


def _form(layer: nn.Module) -> object:
    """Whether a convolution is causal does not count: that only shifts its frames, which is soon learnt."""
    shapes = {key: value.shape for key, value in layer.state_dict().items()}
    return (shapes, layer.layer.stride, layer.layer.pool) if isinstance(layer, ConvBlock) else shapes


@torch.no_grad()
def _make_smooth(layer: nn.Linear) -> None:
    bins, inputs = layer.weight.shape
    distance = torch.arange(bins)[:, None] - torch.linspace(0, bins - 1, inputs)
    bumps = _BUMP_HEIGHT * torch.exp(-0.5 * (distance / _BUMP_SIGMA_PX) ** 2)
    layer.weight.copy_(bumps - bumps.mean(0))
    layer.bias.zero_()


def _check_fit(architecture: Architecture, recipe: Recipe) -> None:
    variant = architecture.variant
    for phase in recipe.phase:
        if variant.filter and phase.window != spec.FILTER_WINDOW:
            raise BadInput(
                f"The frequency filter needs windows of {spec.FILTER_WINDOW} frames, not {phase.window}. "
                "Add --without filter to train on other windows."
            )
        spec.check_shape(phase.window, 1, variant)
    if recipe.format == "authors":
        check_authors_layout(architecture)
