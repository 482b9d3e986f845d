"""A student's run as rounds of steps, each sized to the minutes that were added for it."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from tdt_deploy import storage
from tdt_deploy.errors import BadInput
from tdt_deploy.training.batches import Batches
from tdt_deploy.training.cache import Cached
from tdt_deploy.training.recipe import Recipe
from tdt_deploy.training.run_folder import locked
from tdt_deploy.training.start import starting_network
from tdt_deploy.training.step import Stepper

_TIMED_STEPS = 8
_STEPPING_SHARE = 0.95  # of the time: the rest goes to saving, and to steps slower than the typical one
_FORMAT, _FILE = 1, "schedule.json"


@dataclass(frozen=True)
class Round:
    minutes: float  # of effort, with those of the rounds before it
    recipe: Recipe  # with the steps that fit them


@dataclass
class Rounds:
    """What a run folder holds. Each call with more minutes adds a round, which starts from the last."""

    identity: str
    rounds: list[Round] = field(default_factory=list)
    format: int = _FORMAT

    def save(self, folder: Path) -> None:
        storage.write_json(folder / _FILE, self)


@contextmanager
def open_rounds(folder: Path, identity: str, minutes: float) -> Iterator[Rounds]:
    path = folder / _FILE
    if not path.exists() and any(folder.glob("[!.]*")):
        raise BadInput(f"{folder}, where the run would lie, holds other files. Choose another output.")
    with locked(folder):
        begun = any(entry != path for entry in folder.glob("[!.]*"))
        run = storage.read_json(path, Rounds, _FORMAT, "run") if begun else Rounds(identity)
        if run.identity != identity:
            raise BadInput(
                f"{folder} holds a run with another teacher, student or data. Delete it, or change -o."
            )
        if run.rounds and run.rounds[-1].minutes > minutes:
            raise BadInput(
                f"{folder} holds a run of {run.rounds[-1].minutes:g} minutes. Give that --minutes or more to "
                "go on with it, or delete it."
            )
        run.save(folder)
        yield run


def fit_to_time(recipe: Recipe, training: Sequence[Cached], seconds: float, device: torch.device) -> Recipe:
    """The recipe with as many steps as take `seconds` here, shared among its phases as its own are."""
    stepper, planned_s = Stepper(starting_network(recipe, None)[0], recipe, device), 0.0
    phases = [Batches(training, recipe, at) for at in range(len(recipe.phase))]
    for batches in phases:
        stepper.start_phase(batches.phase)
        ends = [time.perf_counter()]
        for step in range(_TIMED_STEPS):
            stepper.step(*batches[step], 1, 0).item()
            ends.append(time.perf_counter())
        planned_s += len(batches) * float(np.median(np.diff(ends)))
    scale = _STEPPING_SHARE * seconds / planned_s
    steps = tuple(replace(batches.phase, steps=math.ceil(scale * len(batches))) for batches in phases)
    return replace(recipe, phase=steps, hold_steps=round(scale * recipe.hold_steps))
