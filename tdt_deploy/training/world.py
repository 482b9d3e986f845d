"""The device of this process and, under torchrun, its place among the others."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from tdt_deploy.errors import BadInput, Unavailable


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    processes: int = 1

    def mean(self, value: Tensor) -> float:
        """Over all processes, each of which must call it."""
        if self.processes > 1:
            distributed.all_reduce(value)
        return value.item() / self.processes

    def wait(self) -> None:
        if self.processes > 1:
            distributed.barrier()


def choose_device(device: str | None) -> torch.device:
    """`device` is "cpu", "cuda", or None for a GPU if there is one."""
    if device not in (None, "cpu", "cuda"):
        raise BadInput(f"The device is {device!r}. Choose cpu or cuda.")
    place = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if place.type == "cuda":
        index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if index >= count:
            advice = f"Start at most {count} processes here." if count else "Use --device cpu."
            raise Unavailable(f"PyTorch {torch.__version__} finds {count or 'no'} CUDA GPUs. {advice}")
        place = torch.device("cuda", index)
        torch.cuda.set_device(place)
    return place


@contextmanager
def join_world(device: str | None) -> Iterator[World]:
    place = choose_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield World(place)
        return
    distributed.init_process_group(distributed.get_default_backend_for_device(place))
    try:
        yield World(place, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
