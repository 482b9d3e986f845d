"""Checkpoint files to named tensors and back. Nothing in a file is ever run."""

import hashlib
import io
import json
import pickle
import re
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import safetensors.torch
import torch
from torch import Tensor

from tdt_deploy.architecture import Architecture
from tdt_deploy.errors import BadInput, first_line, listed
from tdt_deploy.files import MAX_MODEL_BYTES, PathLike, existing_file, sha256, write_atomic
from tdt_deploy.model.weights import DESCRIPTION_KEY, read_description
from tdt_deploy.spec import BUNDLED_NAMES, Representation
from tdt_deploy.storage import suggest

BUNDLED = {name: Path(__file__).with_name(f"{name}.safetensors") for name in BUNDLED_NAMES}
_PUBLISHED_GIT_BLOB = "3a508e52cae33994901bec80a314e512883159d2"  # the authors' best_checkpoint.pth
_LANDMARKS = ("gru.weight_ih_l0", "fc_1.0.weight")  # every TDTracker has these, under whatever prefix
_COUNTERS = ("total_ops", "total_params", "n_averaged")  # of thop and AveragedModel: they are no weights
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")  # of DataParallel and torch.compile
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|avg|averag|shadow)", re.IGNORECASE)
_MAX_DEPTH = 4
_MOST_TRIES = 50


@dataclass(frozen=True)
class CheckpointFile:
    path: Path
    tensors: dict[str, Tensor]  # of one set of weights
    beside: dict[str, Tensor]  # those of the same state_dict that belong to no set
    sets: list[str]  # the names of all sets of weights. The first is the default
    chosen: str
    architecture: Architecture | None  # None where the file does not say
    representation: Representation | None  # all that a checkpoint of format 1 says
    sha256: str
    published: bool  # whether this is the file that the authors publish


def checkpoint_path(name: PathLike) -> Path:
    return BUNDLED.get(str(name), Path(name))


def read_checkpoint_file(name: PathLike, weights: str | None = None) -> CheckpointFile:
    path = existing_file(checkpoint_path(name), "checkpoint", MAX_MODEL_BYTES)
    content = path.read_bytes()
    stored = unpack(path, content)
    states = dict(_state_dicts(stored))
    sets = dict(found for place, state in states.items() for found in _sets_of_weights(place, state))
    if not sets:
        held = listed([key for state in states.values() for key in state] or list(map(str, stored)))
        raise BadInput(
            f"{path} is not a TDTracker checkpoint: it holds {held or 'nothing'}. Save model.state_dict()."
        )
    names = sorted(sets, key=_preference)
    if weights is not None and weights not in sets:
        raise BadInput(f"{path} has no weights named {weights!r}. {suggest(weights, names)}")
    representation = stored.get("representation")
    if representation not in (None, *get_args(Representation)):
        raise BadInput(f"{path} was trained on an unknown representation, {representation!r}.")
    described = read_description(str(stored[DESCRIPTION_KEY]), path) if DESCRIPTION_KEY in stored else None
    blob = hashlib.sha1(b"blob %d\0" % len(content) + content, usedforsecurity=False).hexdigest()
    chosen = weights or names[0]
    return CheckpointFile(
        path,
        *sets[chosen],
        names,
        chosen,
        described,
        representation,
        sha256(content),
        blob == _PUBLISHED_GIT_BLOB,
    )


def _preference(name: str) -> tuple[bool, bool, bool]:
    """Raw weights come before averaged ones, and the usual keys before any other, such as a teacher's."""
    key = name.partition(".")[0]
    return bool(_AVERAGED.search(name)), key != "state_dict", key != "model"


def _state_dicts(
    stored: Mapping[Any, Any], place: tuple[str, ...] = ()
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """The tensors of each mapping in the file, with the keys that lead to it."""
    tensors = {
        _WRAPPERS.sub("", key): value
        for key, value in stored.items()
        if isinstance(key, str) and isinstance(value, Tensor) and not key.endswith(_COUNTERS)
    }
    yield ".".join(place), tensors
    for key, value in stored.items():
        if isinstance(value, Mapping) and len(place) < _MAX_DEPTH:
            yield from _state_dicts(value, (*place, str(key)))


def _sets_of_weights(
    place: str, state: dict[str, Tensor]
) -> Iterator[tuple[str, tuple[dict[str, Tensor], dict[str, Tensor]]]]:
    """Each TDTracker in one state_dict: its name, its tensors without their prefix, and those beside it."""
    found = (key.removesuffix(mark) for key in state for mark in _LANDMARKS if f".{key}".endswith(f".{mark}"))
    prefixes = sorted(dict.fromkeys(found), key=len)
    owners = {key: max(filter(key.startswith, prefixes), key=len, default=None) for key in state}
    beside = {key: value for key, value in state.items() if owners[key] is None}
    for prefix in prefixes:
        own = {key.removeprefix(prefix): value for key, value in state.items() if owners[key] == prefix}
        yield f"{place}.{prefix}".strip(".") or "state_dict", (own, beside)


class _Inert:
    """Stands in for a class or a function that a pickle names, such as a hyperparameter's type."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


def _stand_in(name: str, container: type | None = None) -> type:
    """torch fills only plain dicts and lists, so a kind of either must turn into one."""
    return type(name, (_Inert,), {"__new__": lambda *_: container()} if container else {})


def _unpickle(content: bytes) -> object:
    """torch's restricted loader, which stops at each name that it does not know until that has a stand-in."""
    stand_ins: dict[str, type] = {}
    for _ in range(_MOST_TRIES):
        try:
            allowed: list[Any] = [(kind, name) for name, kind in stand_ins.items()]
            with warnings.catch_warnings(), torch.serialization.safe_globals(allowed):
                warnings.simplefilter("ignore")  # torch warns about the pickle protocol of any stray file
                return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            if found := re.search(r"GLOBAL (\S+) was not", str(error)):
                name = found[1] if "." in found[1] else f"builtins.{found[1]}"
                stand_ins[name] = _stand_in(name)
            elif found := re.search(rf"Can only (SETITEM|append|extend).*{__name__}\.(\S+)'", str(error)):
                stand_ins[found[2]] = _stand_in(found[2], OrderedDict if found[1] == "SETITEM" else list)
            else:
                raise
    return _Inert()


def unpack(path: Path, content: bytes) -> Mapping[str, Any]:
    """All that a safetensors or `torch.save` file holds."""
    if content.startswith(b"version https://git-lfs"):
        raise BadInput(f"{path} is a Git LFS pointer, not the weights. Fetch them with: git lfs pull")
    try:
        if content[8:9] == b"{":  # safetensors: the header's length, then the header as JSON
            header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
            return {**header.get("__metadata__", {}), "state_dict": safetensors.torch.load(content)}
        stored = _unpickle(content)
    except Exception as error:  # a damaged pickle can raise anything
        if re.search(r"GLOBAL \S+|Can only", str(error)):
            stored = _Inert()
        else:
            cause = "not a pickle" if "Weights only" in str(error) else first_line(error).split(". ")[0]
            raise BadInput(
                f"{path} is truncated or not a PyTorch or safetensors checkpoint ({cause}). Check the file."
            ) from error
    if isinstance(stored, _Inert):
        raise BadInput(
            f"{path} holds a Python object, so loading it would run code. "
            "Save the weights alone: torch.save(model.state_dict(), path)."
        )
    if not isinstance(stored, Mapping):
        raise BadInput(f"{path} holds a {type(stored).__name__}, not a state_dict. Save model.state_dict().")
    return stored


def write_torch_file(path: PathLike, stored: Mapping[str, Any]) -> None:
    buffer = io.BytesIO()  # torch reports a full disk as a RuntimeError that does not say so
    torch.save(stored, buffer)
    write_atomic(path, buffer.getvalue())
