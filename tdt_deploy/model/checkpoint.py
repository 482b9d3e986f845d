"""Work out which TDTracker a checkpoint holds, and refuse one that would give wrong answers."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import safetensors.torch
import torch
from torch import Tensor

from tdt_deploy import spec, storage
from tdt_deploy.architecture import Architecture
from tdt_deploy.errors import BadInput, listed
from tdt_deploy.files import PathLike, write_atomic
from tdt_deploy.model.authors import FILTER_KEYS, check_authors_layout, read_architecture
from tdt_deploy.model.checkpoint_file import BUNDLED, CheckpointFile, read_checkpoint_file, write_torch_file
from tdt_deploy.model.mamba import initial_a_log
from tdt_deploy.model.network import FrequencyFilter, TDTracker
from tdt_deploy.model.weights import DESCRIPTION_KEY, Description, Origin
from tdt_deploy.spec import Block, CheckpointOptions


@dataclass(frozen=True)
class Checkpoint:
    network: TDTracker  # fp32, in eval mode
    path: Path
    origin: Origin
    notes: tuple[str, ...] = ()  # what the user should know about these weights
    whole: TDTracker | None = None  # set if a trained block was dropped: the network with it


def load_checkpoint(name: PathLike, options: CheckpointOptions = CheckpointOptions()) -> Checkpoint:
    """Load a checkpoint file, or the bundled weights for the name `demo`."""
    if unknown := set(options.without) - set(get_args(Block)):
        raise BadInput(f"Cannot drop {min(unknown)!r}: the blocks are {', '.join(get_args(Block))}.")
    file = read_checkpoint_file(name, options.weights)
    stored = file.architecture or read_architecture(file)
    present = [block for block in get_args(Block) if stored.without([block]) != stored]
    # The identity changes nothing, and the authors' own script loads their published file with no filter.
    unused: list[Block] = ["filter"] if file.published or _is_identity_filter(file) else []
    without = [block for block in present if block in options.without and block not in unused]
    trained = [block for block in without if not _never_trained(file, stored, block)]
    unused += [block for block in without if block not in trained]

    extra = sorted(file.tensors.keys() - _expected(stored).keys() | file.beside.keys())
    # A wrapper's vectors are its loss weights and counters. Its matrices are layers, which may well be used.
    layers = [key for key in extra if key in file.tensors or file.beside[key].ndim > 1]
    network = _network(file, stored.without([*unused, *trained]))
    if layers and not (options.ignore_unknown or file.published):
        raise BadInput(
            f"{file.path} has tensors that TDTracker lacks: {listed(layers)}. It may be another network; "
            "if its forward pass never uses them, add --ignore-unknown."
        )
    whole = None
    with suppress(BadInput):  # a damaged block is a reason to drop it
        whole = _network(file, stored.without(unused)) if trained else None
    dropped = [f"the {'trained' if block in trained else 'untrained'} {block} block" for block in without]
    origin = Origin(file.sha256, None if file.chosen == file.sets[0] else file.chosen, (*dropped, *extra))
    return Checkpoint(network, file.path, origin, tuple(_notes(file, stored, origin)), whole)


def _notes(file: CheckpointFile, stored: Architecture, origin: Origin) -> Iterator[str]:
    if file.path in BUNDLED.values():
        yield "The demo weights were trained on simulated eyes only. They are not the paper's weights."
    if file.published:
        yield "This is the authors' published checkpoint, loaded as their test script does: no filter."
    if others := [name for name in file.sets if name != file.chosen]:
        yield f"Using the weights {file.chosen} of {file.path}. --weights chooses others: {listed(others)}."
    if origin.dropped:
        yield f"Dropped from {file.path}: {listed(origin.dropped, 8)}."
    channels, pooled = stored.convs[-1].width, stored.feature_shape[0]
    if not file.architecture and stored.features != Architecture.features and channels != pooled:
        yield f"The adaptive pool of {file.path} is read as {channels} channels to {pooled} maps of 4×4."


def save_checkpoint(
    network: TDTracker, path: PathLike, half: bool = False, teacher: Origin | None = None
) -> None:
    """Write safetensors or, for any other suffix, a `torch.save` file. Both describe the network."""
    tensors = {
        key: value.half() if half and value.is_floating_point() else value
        for key, value in stored_tensors(network).items()
    }
    about = {DESCRIPTION_KEY: storage.to_json(Description(network.architecture), indent=0)}
    if teacher:
        about["tdt_deploy.teacher"] = teacher.sha256
    if Path(path).suffix == ".safetensors":
        write_atomic(path, safetensors.torch.save(tensors, about))
    else:
        write_torch_file(path, {"state_dict": tensors, **about})


def save_authors_layout(network: TDTracker, path: PathLike) -> None:
    """Write the bare state_dict that the authors' code loads strictly. It always has the filter's keys."""
    check_authors_layout(network.architecture)
    identity = FrequencyFilter(network.architecture.features).weight.detach()
    write_torch_file(path, dict.fromkeys(FILTER_KEYS, identity) | stored_tensors(network))


def stored_tensors(network: TDTracker) -> dict[str, Tensor]:
    """A copy of the weights on the CPU, under the keys that `load_checkpoint` reads."""
    return {
        key: value.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for key, value in _named_tensors(network).items()
    }


def _named_tensors(network: TDTracker) -> dict[str, Tensor]:
    tensors = dict(network.state_dict())
    if network.filter:
        tensors |= dict.fromkeys(FILTER_KEYS, tensors.pop("filter.weight"))
    return tensors


def _expected(architecture: Architecture) -> dict[str, Tensor]:
    """Shapes and types, at no cost in memory however large a damaged file says that they are."""
    with torch.device("meta"):
        return _named_tensors(TDTracker(architecture))


def _network(file: CheckpointFile, architecture: Architecture) -> TDTracker:
    expected = _expected(architecture)
    _check_tensors(file, expected)
    idle = _idle_convs(file, architecture.conv_names)
    if idle and architecture.without(["temporal"]).conv_names != [
        name for name in architecture.conv_names if name not in idle
    ]:
        raise BadInput(
            f"{file.path}: {listed(idle)} never trained (batch norm tracked no batch). No variant drops "
            "just that: --without temporal drops every temporal convolution."
        )
    if idle or (architecture.mamba and _never_trained(file, architecture, "mamba")):
        block = "temporal" if idle else "mamba"
        raise BadInput(
            f"{file.path}: the {block} block never trained, so the model's forward pass skipped it. "
            f"Add --without {block}."
        )
    state = {key: file.tensors[key].to(like.dtype).contiguous() for key, like in expected.items()}
    if architecture.filter:
        state["filter.weight"], again = (state.pop(key) for key in FILTER_KEYS)
        if not torch.equal(state["filter.weight"], again):
            raise BadInput(f"{file.path}: {' and '.join(FILTER_KEYS)} should be one tensor, but they differ.")
    network = TDTracker(architecture)
    network.load_state_dict(state)
    return network.eval()


def _check_tensors(file: CheckpointFile, expected: dict[str, Tensor]) -> None:
    if missing := sorted(expected.keys() - file.tensors.keys()):
        raise BadInput(f"{file.path} lacks {listed(missing)}. Save the whole state_dict of the model.")
    for key, like in expected.items():
        tensor = file.tensors[key]
        if key in FILTER_KEYS and tensor.shape[1:] == like.shape[1:] and len(tensor) != len(like):
            raise BadInput(
                f"{file.path} has a trained filter for windows of about {2 * len(tensor) - 2} frames, and "
                f"only one for {spec.FILTER_WINDOW} is supported. --without filter drops it."
            )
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


def _is_identity_filter(file: CheckpointFile) -> bool:
    """Whatever its size: people change the window or the features, and leave the unused filter as it was."""
    found = [file.tensors[key].float() for key in FILTER_KEYS if key in file.tensors]
    return all(w.shape[-1:] == (2,) and bool((w == torch.tensor([1.0, 0.0])).all()) for w in found)


def _has_tracked(file: CheckpointFile, name: str) -> bool:
    return bool(file.tensors.get(f"{name}.1.num_batches_tracked", torch.zeros(())).any())


def _idle_convs(file: CheckpointFile, names: Collection[str]) -> list[str]:
    """Those whose batch norm tracked no batch, where another's did."""
    idle = [name for name in names if not _has_tracked(file, name)]
    return idle if len(idle) < len(names) else []


def _never_trained(file: CheckpointFile, stored: Architecture, block: Block) -> bool:
    """A block that was commented out of `forward` leaves its initial tensors in a trained checkpoint."""
    if block == "temporal":
        return {conv.name for conv in stored.convs if conv.temporal} <= {
            *_idle_convs(file, stored.conv_names)
        }
    a_log, d = (file.tensors.get(f"mamba.mixer.{name}", torch.zeros(())) for name in ("A_log", "D"))
    if (
        block == "filter"
        or a_log.ndim != 2
        or not any(_has_tracked(file, name) for name in stored.conv_names)
    ):
        return False
    # A GPU's logarithm may differ from the CPU's in the last bit.
    initial = initial_a_log(*a_log.shape).to(a_log.dtype)
    return torch.allclose(a_log, initial, rtol=3e-7, atol=0) and bool((d == 1).all())
