"""What to train and how. The defaults are the paper's."""

from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any, Literal

from msgspec import Meta

from tdt_deploy import spec
from tdt_deploy.architecture import Architecture, Widths, paper_network
from tdt_deploy.files import PathLike
from tdt_deploy.spec import CheckpointFormat, CheckpointOptions, Representation, TrainingPrecision, Variant
from tdt_deploy.storage import find_recipe, from_table, read_toml

Count = Annotated[int, Meta(ge=1)]
Share = Annotated[float, Meta(ge=0, lt=1)]
Rate = Annotated[float, Meta(gt=0, le=1e6)]
Sigma = Annotated[float, Meta(ge=0.1, le=20)]


@dataclass(frozen=True)
class Augment:
    """Drawn afresh for each window."""

    mirror_x: bool = True
    mirror_y: bool = True
    rotate_deg: Annotated[float, Meta(ge=0, le=180)] = 15
    zoom: Share = 0  # the picture grows or shrinks by up to this share
    shift_px: Annotated[float, Meta(ge=0, le=spec.GRID_WIDTH)] = 0
    speed_up: Annotated[int, Meta(ge=1, le=10)] = 1  # keep every nth frame, with n up to this
    thin: Share = 0  # half of the windows lose up to this share of their active cells
    noise: Share = 0  # half of the windows gain hot pixels, and stray events in up to this share of cells
    pause: Share = 0  # in this share of the windows, the eye stands still for a while


@dataclass(frozen=True)
class Phase:
    epochs: Count = 120
    steps: Count | None = None  # in place of epochs
    batch: Count = 16  # over all processes
    window: Count = spec.DEFAULT_WINDOW
    sigma_px: tuple[Sigma, Sigma] = (1, 1)  # the target's width at the start and at the end
    frozen_stages: Annotated[int, Meta(ge=0)] = 0  # the first sizes of map, whose convolutions stop learning
    fixed_norms: bool = False  # batch norms keep their running statistics


@dataclass(frozen=True)
class Recipe(CheckpointOptions):
    """`without` also leaves blocks out of a new network."""

    representation: Representation | None = None  # binary_map, or that of the checkpoint to fine-tune
    widths: Widths = Widths()
    network: Architecture | None = None  # in place of the paper's layers at those widths
    pretrained: Literal["demo", "demo-live"] | None = None  # a new network takes its first layers that fit
    feature_dropout: Share = 0.5
    head_dropout: Share = 0.5
    smooth_heads: bool = (
        False  # start each head as bumps over its bins, so that it knows which are neighbours
    )
    map_loss: Annotated[float, Meta(ge=0, le=100)] = 0  # the weight of `loss.MapLoss`
    optimizer: Literal["adamw", "muon"] = "adamw"
    learning_rate: Rate = 2e-3
    init_learning_rate: Rate = 2e-4  # takes its place where a run starts from trained weights
    weight_decay: Share = 1e-4
    warmup_steps: Annotated[int, Meta(ge=0)] = 0
    hold_steps: Annotated[int, Meta(ge=0)] = 0  # the cosine decay starts after these
    precision: TrainingPrecision = "auto"
    seed: Annotated[int, Meta(ge=0)] = 0
    held_out: Share = 0.2  # of the recordings, where no validation data is named
    validations: Count = 40  # in the whole run
    format: CheckpointFormat = "pth"  # of the checkpoints
    augment: Augment = Augment()
    phase: Annotated[tuple[Phase, ...], Meta(min_length=1)] = (Phase(),)

    @property
    def architecture(self) -> Architecture:
        network = (self.network or paper_network(Variant(filter=True), self.widths)).without(self.without)
        return replace(network, representation=self.representation or network.representation)


def load_recipe(name_or_path: PathLike | None = None, **changes: Any) -> Recipe:
    """A recipe file, a bundled recipe or the paper's, with other values for some keys.

    A change to a key of `Phase` applies to every phase. A `learning_rate` that is given without an
    `init_learning_rate`, in the file or as a change, is both.
    """
    recipe = Recipe()
    if name_or_path is not None:
        path = find_recipe(name_or_path, "train")
        recipe = read_toml(path, Recipe, "training recipe")
        written = read_toml(path, dict, "training recipe")
        if "learning_rate" in written and "init_learning_rate" not in written:
            recipe = replace(recipe, init_learning_rate=recipe.learning_rate)
    table = asdict(recipe)
    if "epochs" in changes:
        changes = {"steps": None} | changes
    if "learning_rate" in changes:
        changes = {"init_learning_rate": changes["learning_rate"]} | changes
    for key, value in changes.items():
        for part in table["phase"] if key in table["phase"][0] else [table]:
            part[key] = value
    return from_table(table, Recipe, "The command")
