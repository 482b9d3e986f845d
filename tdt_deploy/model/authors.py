"""The authors' layout: a state_dict with no description, whose sizes are read from its tensors."""

import math
from dataclasses import replace

from tdt_deploy import spec
from tdt_deploy.architecture import Architecture, Conv, MambaSizes, paper_network
from tdt_deploy.errors import BadInput
from tdt_deploy.model.checkpoint_file import CheckpointFile
from tdt_deploy.spec import Variant

FILTER_KEYS = ("fft_sptaial_weight_3", "fft_sptaial_3.complex_weight")  # one tensor, under the authors' names


def read_architecture(file: CheckpointFile) -> Architecture:
    """Where a tensor has no size to read, the paper's stands in, and the check of the tensors names it."""

    def has(*parts: str) -> bool:
        return any(part in key for key in file.tensors for part in parts)

    def shape(key: str, *default: int) -> tuple[int, ...]:
        found = tuple(file.tensors[key].shape) if key in file.tensors else ()
        return found if len(found) == len(default) and all(found) else default

    def conv(paper: Conv) -> Conv:
        width, _, frames, rows, columns = shape(f"{paper.name}.0.weight", paper.width, 1, *paper.kernel)
        if not frames * rows * columns % 2:
            raise _cannot_run(file, f"{paper.name} has an even kernel, whose padding the tensors do not show")
        return replace(paper, width=width, kernel=(frames, rows, columns))

    grid = shape("fc_1.3.weight", spec.GRID_WIDTH, 1)[0], shape("fc_2.3.weight", spec.GRID_HEIGHT, 1)[0]
    if grid != (spec.GRID_WIDTH, spec.GRID_HEIGHT):
        raise _cannot_run(file, "its heads are for a {}×{} grid, and only 80×60 is supported".format(*grid))
    channels = shape("conv1_spatial.0.weight", 1, 2, 1, 1, 1)[1]
    representation = file.representation or ("voxel_grid" if channels == 5 else "binary_map")
    if channels != spec.frame_shape(representation)[0]:
        raise _cannot_run(
            file, f"it reads frames of {channels} channels, where ours have 2, or 5 as a voxel grid"
        )
    paper = paper_network(Variant(has(*FILTER_KEYS), has("mamba."), has("_temporal."), representation))
    inner, state = shape("mamba.mixer.A_log", MambaSizes.inner, MambaSizes.state)
    rank = shape("mamba.mixer.dt_proj.weight", 1, MambaSizes.rank)[1]
    kernel = shape("mamba.mixer.conv1d.weight", 1, 1, MambaSizes.kernel)[2]
    convs, [features] = tuple(map(conv, paper.convs)), shape("layernorm.weight", paper.features)
    side = math.isqrt(features // convs[-1].width)
    if features != paper.features and side != spec.FEATURE_MAP[0] and side**2 * convs[-1].width == features:
        raise _cannot_run(
            file,
            f"its {features} features suggest an adaptive pool to {side}×{side}, and only 4×4 is supported",
        )
    try:
        return replace(
            paper,
            convs=convs,
            features=features,
            gru=shape("gru.weight_hh_l0", 1, paper.gru)[1],
            bidirectional=has("_l0_reverse"),
            head=shape("fc_1.0.weight", paper.head, 1)[0],
            mamba=MambaSizes(inner, state, rank, kernel) if paper.mamba else None,
        )
    except ValueError as error:
        raise _cannot_run(file, str(error)) from error


def _cannot_run(file: CheckpointFile, cause: str) -> BadInput:
    return BadInput(f"{file.path} is a TDTracker that tdt-deploy cannot run: {cause}.")


def check_authors_layout(architecture: Architecture) -> None:
    """Refuse a network that `read_architecture` would take for another."""

    def unstated(network: Architecture) -> object:
        layers = [replace(conv, width=1, kernel=(1, 1, 1)) for conv in network.convs]
        return layers, replace(network.variant, filter=False)

    if unstated(architecture) != unstated(paper_network()):
        raise BadInput(
            "The authors' layout holds the paper's layers, with or without the filter, on binary maps. "
            f"This network ({architecture.variant}) has others. Choose another --format."
        )
