"""What every TDTracker shares: its grid, its variants, and the limits on its shapes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

from tdt_deploy.errors import BadInput

GRID_WIDTH = 80
GRID_HEIGHT = 60
SLICE_US = 10_000
CODE_SCALE = 15  # the network reads a uint8 frame as code / 15, and a float32 frame as it is
FEATURE_MAP = (4, 4)  # the adaptive pool's rows and columns
NORM_EPS = 1e-5
DEFAULT_WINDOW = 100
RECENT_FRAMES = 16  # a carried live step runs these again at each tick, with those of its lookahead
FILTER_WINDOW = 100  # the filter has one weight per frequency of a window this long
SIMULATED = "simulated eyes"  # as the data that a figure is from
PEAK_BINS = 3  # on each side of a head's peak, over which a position between the bins is the mean
DEMO_NAME, DEMO_LIVE_NAME = BUNDLED_NAMES = ("demo", "demo-live")  # weights that come with the package
PAPER_GPU_ARCH = "sm89"  # an RTX 4090

MAX_WINDOW = 2_000
MAX_BATCH = 64
MAX_CAUSAL_LOOKAHEAD = 10
MAX_FRAMES_PER_CALL = 16_000
MAX_THREADS = 1_024

Precision = Literal["fp32", "fp16", "int8"]
TrainingPrecision = Literal["auto", "fp32", "bf16", "fp16"]
CheckpointFormat = Literal["pth", "authors", "fp16"]
Block = Literal["filter", "mamba", "temporal"]
ConvForm = Literal["2d", "3d"]
ScanForm = Literal["loop", "log"]
GruForm = Literal["operator", "unrolled"]
LiveForm = Literal["carried", "sliding", "causal"]
Method = Literal["resting", "minmax", "percentile"]
Representation = Literal["binary_map", "event_frame", "voxel_grid"]

Progress = Callable[[str, float, float | None], None]
"""Told (what is under way, how much is done, out of how much if known) by long jobs."""


def no_progress(label: str, done: float, total: float | None) -> None:
    """The default `Progress`."""


def frame_shape(representation: Representation) -> tuple[int, int, int]:
    return (5 if representation == "voxel_grid" else 2, GRID_HEIGHT, GRID_WIDTH)


def frame_dtype(representation: Representation) -> Literal["uint8", "float32"]:
    return "float32" if representation == "voxel_grid" else "uint8"


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions:
    """How to read a checkpoint. The options of each job that takes one extend these."""

    without: tuple[Block, ...] = ()
    ignore_unknown: bool = False
    weights: str | None = None  # which set, in a file that holds several


@dataclass(frozen=True)
class Variant:
    """Which optional blocks a network has, and what it reads."""

    filter: bool = False
    mamba: bool = True
    temporal: bool = True
    representation: Representation = "binary_map"

    @property
    def absent(self) -> list[Block]:
        return [block for block in get_args(Block) if not getattr(self, block)]

    def __str__(self) -> str:
        absent = [f"no {block}" for block in self.absent]
        return ", ".join([*(absent or ["all blocks"]), self.representation.replace("_", " ")])


def check_shape(window: int, batch: int, variant: Variant) -> None:
    if not 1 <= window <= MAX_WINDOW:
        raise BadInput(f"A window of {window} frames is outside the limits, 1 to {MAX_WINDOW}.")
    if not 1 <= batch <= MAX_BATCH:
        raise BadInput(f"A batch of {batch} windows is outside the limits, 1 to {MAX_BATCH}.")
    if window * batch > MAX_FRAMES_PER_CALL:
        raise BadInput(
            f"{batch} windows of {window} frames are past the limit of {MAX_FRAMES_PER_CALL} frames a call. "
            "Lower --batch or --window."
        )
    if variant.filter and window != FILTER_WINDOW:
        raise BadInput(
            f"This network's frequency filter ties it to windows of {FILTER_WINDOW} frames, not {window}. "
            f"Use --window {FILTER_WINDOW}."
        )
