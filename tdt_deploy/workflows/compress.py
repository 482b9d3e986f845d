"""Distil a checkpoint into a much smaller network, and judge the two side by side."""

import copy
import itertools
import math
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tdt_deploy import spec, storage
from tdt_deploy.dataset import Data, Recording, as_data
from tdt_deploy.errors import BadInput
from tdt_deploy.files import PathLike, atomic_path, sha256
from tdt_deploy.model.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from tdt_deploy.outputs import STUDENT, check_folder, check_output
from tdt_deploy.spec import CheckpointOptions, Progress, no_progress
from tdt_deploy.training.batches import Batches
from tdt_deploy.training.cache import Cached
from tdt_deploy.training.distil import Clip, Teacher, sample_clips, simulated_clips, store_clips
from tdt_deploy.training.loop import Dataset, fit
from tdt_deploy.training.recipe import Recipe
from tdt_deploy.training.run_folder import RunFolder, locked
from tdt_deploy.training.start import starting_network
from tdt_deploy.training.step import Stepper
from tdt_deploy.training.students import student_recipe
from tdt_deploy.training.world import choose_device
from tdt_deploy.workflows.judge_student import Judged, judge

MAX_MINUTES = 24 * 60
_FRAMES_A_MINUTE = 6_000  # of the user's data, or else simulated, for each minute of effort
_MOST_FRAMES, _MOST_JUDGED_FRAMES = 1_000_000, 6_000
_SIMULATED_SHARE = 0.7  # of those frames, where the user has next to none
_HELD_OUT_EVERY, _WHOLE_RECORDINGS_FROM = 8, 16
_TIMED_STEPS = 8
_STEPPING_SHARE = 0.9  # of the time: the rest goes to saving, and to steps slower than the typical one
_FORMAT = 1


@dataclass(frozen=True)
class Round:
    minutes: float  # of effort, with those of the rounds before it
    recipe: Recipe  # with the steps that fit them


@dataclass
class Schedule:
    """What a run folder holds. Each call with more minutes adds a round, which starts from the last."""

    identity: str
    rounds: list[Round] = field(default_factory=list)
    format: int = _FORMAT


@dataclass(frozen=True)
class Compressed:
    path: Path  # the student; in the run folder if it lost too much
    teacher: Judged
    student: Judged
    loss_px: float  # the growth of the mean error or, without labels, the drift
    passed: bool
    notes: tuple[str, ...]
    live: bool  # whether both were judged, and timed, as live steps


def compress(
    checkpoint: PathLike,
    data: PathLike | Data,
    output: PathLike,
    *,
    size: PathLike = "small",
    live: bool = False,
    lookahead: int = 0,
    minutes: float = 10,
    validation: PathLike | Data | None = None,
    max_loss: float | None = None,
    device: str | None = None,
    progress: Progress = no_progress,
    log: Callable[[str], None] = lambda line: None,
    **reading: Any,
) -> Compressed:
    """Write a student of `checkpoint` to `output`, unless it loses more than `max_loss`: see `passed`.

    The run lies in `output` + `.run` until it passes. The same call resumes it, and more `minutes` extend it.
    """
    started = time.monotonic()
    if not 0 < minutes <= MAX_MINUTES or not (max_loss is None or max_loss >= 0):
        raise BadInput(f"--minutes must be above 0 and at most {MAX_MINUTES}, and --max-loss 0 or more.")
    data, place = as_data(data), choose_device(device)
    teacher = load_checkpoint(checkpoint, storage.from_table(reading, CheckpointOptions, "compress"))
    output = check_output(output, STUDENT, [teacher.path, *data.files()])
    representation = teacher.network.variant.representation
    recipe = student_recipe(size, representation, live, lookahead)
    recordings, held_out = _split(data, validation)
    folder = check_folder(f"{output}.run")
    identity = (
        teacher.origin,
        recipe,
        [[one.fingerprint() for one in part] for part in (recordings, held_out)],
    )
    with _open_run(folder, sha256(repr(identity).encode())) as schedule:
        frames = min(round(_FRAMES_A_MINUTE * max(minutes, 0.2)), _MOST_FRAMES)
        real, judged = _real_clips(folder, teacher, recordings, held_out, frames, place, progress)
        wanted = round(_SIMULATED_SHARE * frames) - sum(map(len, real))
        eyes = store_clips(folder / "eyes", simulated_clips(wanted, representation, progress), representation)
        # Real frames make up half of what is drawn, however few they are.
        dataset = Dataset(
            real * max(round(sum(map(len, eyes)) / sum(map(len, real))), 1) + eyes, [], schedule.identity
        )
        last = None
        for number in itertools.count():
            if number == len(schedule.rounds):
                spent = schedule.rounds[-1].minutes if schedule.rounds else 0
                if spent >= minutes:
                    break
                seconds = 60 * (minutes - spent)
                seconds = max(seconds - (time.monotonic() - started), seconds / 2)
                schedule.rounds.append(Round(minutes, _fitted(recipe, dataset.training, seconds, place)))
                storage.write_json(folder / "schedule.json", schedule)
            steps = schedule.rounds[number].recipe
            network, run = starting_network(steps, last)[0], RunFolder(folder / f"round-{number + 1}", steps)
            last, started = (
                fit(network, steps, dataset, run, bool(last), True, device, progress, log).last,
                time.monotonic(),
            )
        assert last
        student = load_checkpoint(last)
        sides = judge(teacher, student, real, judged, progress)
    loss_px = sides[1].drift_px
    if sides[0].accuracy and sides[1].accuracy:
        loss_px = sides[1].accuracy.mean_px - sides[0].accuracy.mean_px
    if max_loss is None:
        max_loss = spec.MAX_LOSS_PX if sides[0].accuracy else spec.MAX_STUDENT_DRIFT_PX
    notes = (*teacher.notes, *data.notes(), *_notes(sides[0], held_out))
    if not loss_px <= max_loss:
        return Compressed(last, *sides, loss_px, False, notes, recipe.architecture.causal)
    save_checkpoint(student.network, output, teacher=teacher.origin)
    shutil.rmtree(folder)
    return Compressed(output, *sides, loss_px, True, notes, recipe.architecture.causal)


def _split(data: Data, validation: PathLike | Data | None) -> tuple[list[Recording], list[Recording]]:
    """The recordings to learn from and to judge on. Of a few, none can be spared whole."""
    recordings = data.recordings()
    held_out = (
        recordings[_HELD_OUT_EVERY // 2 :: _HELD_OUT_EVERY]
        if len(recordings) >= _WHOLE_RECORDINGS_FROM
        else []
    )
    if validation is not None:
        held_out = as_data(validation).recordings()
    held = {recording.fingerprint() for recording in held_out}
    if not (rest := [recording for recording in recordings if recording.fingerprint() not in held]):
        raise BadInput(f"Every recording in {data.path} is also in --val. Judge on other recordings.")
    return rest, held_out


@contextmanager
def _open_run(folder: Path, identity: str) -> Iterator[Schedule]:
    path = folder / "schedule.json"
    if not path.exists() and any(folder.glob("[!.]*")):
        raise BadInput(f"{folder}, where the run would lie, holds other files. Choose another output.")
    with locked(folder):
        schedule = storage.read_json(path, Schedule, _FORMAT, "run") if path.exists() else Schedule(identity)
        if schedule.identity != identity:
            raise BadInput(
                f"{folder} holds a run with another teacher, student or data. Delete it, or change -o."
            )
        storage.write_json(path, schedule)
        yield schedule


def _real_clips(
    folder: Path,
    checkpoint: Checkpoint,
    recordings: Sequence[Recording],
    held_out: Sequence[Recording],
    frames: int,
    device: torch.device,
    progress: Progress,
) -> tuple[list[Cached], list[Cached]]:
    """Those to learn from, with the teacher's positions, and those to judge on, with their labels."""
    representation = checkpoint.network.variant.representation
    teacher = Teacher(copy.deepcopy(checkpoint.network), device)

    def clips(source: Sequence[Recording], count: int, judged: bool) -> Iterator[Clip]:
        for done, each in enumerate(sample_clips(source, count, representation)):
            progress("Reading" if judged else "Asking the teacher", done, len(source))
            for number, (clip, labels) in enumerate(each):
                if held_out or judged == (number % _HELD_OUT_EVERY == 2):
                    yield clip, labels if judged else teacher.targets(clip, labels)

    # The two appear together, so that a run with other minutes cannot judge on what it has learnt.
    both = folder / "clips"
    if not both.exists():
        with atomic_path(both) as scratch:
            store_clips(scratch / "learn", clips(recordings, frames, False), representation)
            source, count = (held_out, _MOST_JUDGED_FRAMES) if held_out else (recordings, frames)
            if not store_clips(scratch / "judge", clips(source, count, True), representation):
                raise BadInput(
                    "No recording is over 2 s, so no part can be held out to judge on. Give --val."
                )
    learn, judged = (store_clips(both / name, (), representation) for name in ("learn", "judge"))
    return learn, judged


def _fitted(recipe: Recipe, training: Sequence[Cached], seconds: float, device: torch.device) -> Recipe:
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


def _notes(teacher: Judged, held_out: Sequence[Recording]) -> Iterator[str]:
    if not teacher.accuracy:
        yield "The held-out frames have no labels, so the error was not measured: only the drift was."
    if not held_out:
        yield (
            "The student was judged on other seconds of the same recordings. For its error on new people, "
            "and on frames that the teacher was not trained on, give --val."
        )
