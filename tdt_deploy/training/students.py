"""A student's recipe, for windows or made causal for a live stream."""

from dataclasses import replace

from tdt_deploy import spec, storage
from tdt_deploy.errors import BadInput
from tdt_deploy.files import PathLike
from tdt_deploy.spec import Representation
from tdt_deploy.training.recipe import Recipe, load_recipe

_PAUSED_SHARE = 0.3


def student_recipe(size: PathLike, representation: Representation, live: bool, lookahead: int) -> Recipe:
    if lookahead and not live:
        raise BadInput("--lookahead belongs to a live student. Add --live.")
    if not 0 <= lookahead <= spec.MAX_CAUSAL_LOOKAHEAD:
        raise BadInput(f"--lookahead must be from 0 to {spec.MAX_CAUSAL_LOOKAHEAD}.")
    recipe = load_recipe(storage.find_recipe(size, "students"), representation=representation)
    return _made_causal(recipe, lookahead) if live else recipe


def _made_causal(recipe: Recipe, lookahead: int) -> Recipe:
    """The GRU's one direction gets the units of both. Windows grow, so that most frames have a future."""
    network = recipe.architecture.without(["filter", "mamba"])
    network = replace(
        network,
        convs=tuple(replace(conv, causal=conv.temporal) for conv in network.convs),
        gru=network.gru * network.directions,
        bidirectional=False,
        lookahead=lookahead,
    )
    phases = []
    for phase in recipe.phase:
        window = max(phase.window, 4 * lookahead)
        phases.append(replace(phase, window=window, batch=max(phase.batch * phase.window // window, 1)))
    augment = replace(recipe.augment, pause=recipe.augment.pause or _PAUSED_SHARE)
    return replace(recipe, network=network, widths=Recipe().widths, augment=augment, phase=tuple(phases))
