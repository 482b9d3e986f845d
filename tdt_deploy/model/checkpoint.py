"""Work out which TDTracker a checkpoint holds, and refuse one that would give wrong answers."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import safetensors.torch
import torch
from torch import Tensor

from tdt_deploy import spec
from tdt_deploy.errors import BadInput, listed
from tdt_deploy.files import PathLike, write_atomic
from tdt_deploy.model.checkpoint_file import (
    DEMO_PATH,
    REPRESENTATION_KEY,
    CheckpointFile,
    read_checkpoint_file,
    write_torch_file,
)
from tdt_deploy.model.mamba import initial_a_log
from tdt_deploy.model.network import FrequencyFilter, TDTracker
from tdt_deploy.spec import Block, CheckpointOptions, Variant, Widths

_FILTER_KEYS = ("fft_sptaial_weight_3", "fft_sptaial_3.complex_weight")  # one tensor, spelt as the authors do
_BLOCK_PREFIXES: dict[Block, tuple[str, ...]] = {
    "filter": _FILTER_KEYS,
    "mamba": ("mamba.",),
    "temporal": ("conv1_temporal.", "conv2_temporal.", "conv3_temporal."),
}


@dataclass(frozen=True)
class Checkpoint:
    network: TDTracker  # fp32, in eval mode
    path: Path
    sha256: str
    notes: tuple[str, ...]  # what the user should know about these weights


def load_checkpoint(name: PathLike, options: CheckpointOptions = CheckpointOptions()) -> Checkpoint:
    """Load a checkpoint file, or the bundled weights for the name `demo`."""
    without, ignore_unknown = list(options.without), options.ignore_unknown
    if unknown := set(without) - set(get_args(Block)):
        raise BadInput(f"Cannot drop {min(unknown)!r}: the blocks are {', '.join(get_args(Block))}.")
    file = read_checkpoint_file(name)
    notes = []
    if file.path == DEMO_PATH:
        notes.append(
            "The demo weights were trained on simulated eyes only. They are not the paper's weights."
        )
    if file.published:
        notes.append(
            "This is the authors' published checkpoint, loaded as their test script does: no filter."
        )
        without, ignore_unknown = [*without, "filter"], True
    dropped = tuple(prefix for block in without for prefix in _BLOCK_PREFIXES[block])
    file = replace(
        file, tensors={key: value for key, value in file.tensors.items() if not key.startswith(dropped)}
    )

    variant, widths = _variant(file), _widths(file)
    with torch.device("meta"):
        expected = _named_tensors(TDTracker(variant, widths))
    _check_tensors(file, expected, ignore_unknown)
    _check_trained(file, variant)

    state = {key: file.tensors[key].to(like.dtype).contiguous() for key, like in expected.items()}
    if variant.filter:
        weight, again = (state.pop(key) for key in _FILTER_KEYS)
        if not torch.equal(weight, again):
            raise BadInput(
                f"{file.path}: {' and '.join(_FILTER_KEYS)} should be one tensor, but they differ."
            )
        if torch.equal(weight, FrequencyFilter().weight):
            notes.append(
                "The stored frequency filter is the identity, so it is dropped and any window works."
            )
            variant = replace(variant, filter=False)
        else:
            state["filter.weight"] = weight
    network = TDTracker(variant, widths)
    network.load_state_dict(state)
    return Checkpoint(network.eval(), file.path, file.sha256, tuple(notes))


def save_checkpoint(network: TDTracker, path: PathLike, half: bool = False) -> None:
    """Write safetensors or, for any other suffix, a `torch.save` file. Both record the representation."""
    tensors = {
        key: value.half() if half and value.is_floating_point() else value
        for key, value in stored_tensors(network).items()
    }
    about: dict[str, str] = {REPRESENTATION_KEY: network.variant.representation}
    if Path(path).suffix == ".safetensors":
        write_atomic(path, safetensors.torch.save(tensors, about))
    else:
        write_torch_file(path, {"state_dict": tensors, **about})


def check_authors_layout(variant: Variant) -> None:
    if replace(variant, filter=False) != Variant():
        raise BadInput(f"The authors' layout holds a full or no-filter binary-map model, not: {variant}.")


def save_authors_layout(network: TDTracker, path: PathLike) -> None:
    """Write the bare state_dict that the authors' code loads strictly. It always has the filter's keys."""
    check_authors_layout(network.variant)
    write_torch_file(
        path, dict.fromkeys(_FILTER_KEYS, FrequencyFilter().weight.detach()) | stored_tensors(network)
    )


def stored_tensors(network: TDTracker) -> dict[str, Tensor]:
    """A copy of the weights on the CPU, under the keys that `load_checkpoint` reads."""
    return {
        key: value.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for key, value in _named_tensors(network).items()
    }


def _named_tensors(network: TDTracker) -> dict[str, Tensor]:
    tensors = dict(network.state_dict())
    if network.variant.filter:
        tensors |= dict.fromkeys(_FILTER_KEYS, tensors.pop("filter.weight"))
    return tensors


def _has(file: CheckpointFile, block: Block) -> bool:
    return any(key.startswith(_BLOCK_PREFIXES[block]) for key in file.tensors)


def _size(file: CheckpointFile, key: str, axis: int, default: int) -> int:
    """One dimension of a tensor. If it has none to read, `_check_tensors` will name it."""
    shape = file.tensors[key].shape if key in file.tensors else ()
    return shape[axis] if axis < len(shape) and shape[axis] else default


def _variant(file: CheckpointFile) -> Variant:
    voxels = _size(file, "conv1_spatial.0.weight", 1, 0) == spec.frame_shape("voxel_grid")[0]
    representation = file.representation or ("voxel_grid" if voxels else "binary_map")
    return Variant(_has(file, "filter"), _has(file, "mamba"), _has(file, "temporal"), representation)


def _widths(file: CheckpointFile) -> Widths:
    paper = Widths()

    def stages(kind: str) -> tuple[int, int, int]:
        one, two, three = (
            _size(file, f"conv{n}_{kind}.0.weight", 0, paper.spatial[n - 1]) for n in (1, 2, 3)
        )
        return one, two, three

    return Widths(
        spatial=stages("spatial"),
        temporal=stages("temporal"),
        gru=_size(file, "gru.weight_hh_l0", 1, paper.gru),
        head=_size(file, "fc_1.0.weight", 0, paper.head),
        mamba_inner=_size(file, "mamba.mixer.A_log", 0, paper.mamba_inner),
        mamba_state=_size(file, "mamba.mixer.A_log", 1, paper.mamba_state),
        mamba_rank=_size(file, "mamba.mixer.dt_proj.weight", 1, paper.mamba_rank),
        mamba_kernel=_size(file, "mamba.mixer.conv1d.weight", 2, paper.mamba_kernel),
    )


def _check_tensors(file: CheckpointFile, expected: dict[str, Tensor], ignore_unknown: bool) -> None:
    found = file.tensors
    if not found.keys() & expected.keys():
        held = listed(sorted(found)) or "no tensors under a state_dict or model key"
        raise BadInput(f"{file.path} is not a TDTracker checkpoint: it holds {held}.")
    if missing := sorted(expected.keys() - found.keys()):
        raise BadInput(f"{file.path} lacks {listed(missing)}. Save the whole state_dict of the model.")
    if (unknown := sorted(found.keys() - expected.keys())) and not ignore_unknown:
        raise BadInput(
            f"{file.path} has tensors that TDTracker lacks: {listed(unknown)}. It may be another network; "
            "if its forward pass never uses them, add --ignore-unknown."
        )
    for key, like in expected.items():
        tensor = found[key]
        if tensor.shape != like.shape:
            raise BadInput(
                f"{file.path}: {key} has shape {tuple(tensor.shape)}, where the other layers need "
                f"{tuple(like.shape)}. It is damaged or from another network."
            )
        if like.is_floating_point() and not tensor.is_floating_point():
            raise BadInput(f"{file.path}: {key} is {tensor.dtype}. Use the checkpoint with float weights.")
        if not tensor.float().isfinite().all() or (key.endswith("running_var") and (tensor < 0).any()):
            raise BadInput(
                f"{file.path}: {key} has non-finite or impossible values, as after a training run that "
                "diverged. Use an earlier checkpoint."
            )


def _check_trained(file: CheckpointFile, variant: Variant) -> None:
    """A block that was commented out of `forward` leaves its initial tensors in a trained checkpoint."""
    tracked = {
        key.partition(".")[0]: bool(value.any())
        for key, value in file.tensors.items()
        if key.startswith(("conv1_", "conv2_", "conv3_")) and key.endswith(".1.num_batches_tracked")
    }
    if not any(tracked.values()):
        return
    if idle := [name for name, trained in tracked.items() if not trained]:
        advice = (
            "Add --without temporal."
            if set(idle) == {prefix.rstrip(".") for prefix in _BLOCK_PREFIXES["temporal"]}
            else "No variant drops just that: --without temporal drops all three temporal convolutions."
        )
        raise BadInput(f"{file.path}: {listed(idle)} never trained (batch norm tracked no batch). {advice}")
    if variant.mamba:
        a_log, d = file.tensors["mamba.mixer.A_log"], file.tensors["mamba.mixer.D"]
        initial = initial_a_log(*a_log.shape).to(a_log.dtype)
        # A GPU's logarithm may differ from the CPU's in the last bit.
        if torch.allclose(a_log, initial, rtol=3e-7, atol=0) and (d == 1).all():
            raise BadInput(
                f"{file.path}: the Mamba block was never trained (A_log and D have their initial values). "
                "Add --without mamba."
            )
