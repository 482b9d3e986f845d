"""Train a TDTracker on labelled recordings."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tdt_deploy import spec
from tdt_deploy.dataset import Data, as_data
from tdt_deploy.errors import BadInput, CheckFailed, out_of_memory
from tdt_deploy.files import PathLike, sha256
from tdt_deploy.model.network import TDTracker
from tdt_deploy.outputs import check_folder
from tdt_deploy.training.batches import Batches
from tdt_deploy.training.cache import Cached, cached, write_cache
from tdt_deploy.training.recipe import Recipe
from tdt_deploy.training.run_folder import History, RunFolder, Validation, locked
from tdt_deploy.training.split import split_recordings
from tdt_deploy.training.start import starting_network
from tdt_deploy.training.step import Stepper, learning_rate
from tdt_deploy.training.validate import evaluating, validate
from tdt_deploy.training.world import World, join_world

SAVE_EVERY_S = 30


@dataclass(frozen=True)
class Trained:
    last: Path
    best: Path | None  # None if no recording was held out
    history: History


@dataclass(frozen=True)
class Dataset:
    training: Sequence[Cached]  # one that stands several times is drawn that much more often
    held_out: Sequence[Cached]
    identity: str  # a run resumes only on the same
    prepare: Callable[[World], None] = lambda world: None  # puts the frames on disk, once the run may start
    unit: str = "recordings"


def train(
    data: PathLike | Data,
    output: PathLike,
    recipe: Recipe = Recipe(),  # noqa: B008
    *,
    validation: PathLike | Data | None = None,
    init: PathLike | None = None,
    resume: bool = False,
    device: str | None = None,
    cache: PathLike | None = None,
    progress: spec.Progress = spec.no_progress,
    log: Callable[[str], None] = lambda line: None,
) -> Trained:
    """Train into the folder `output`. Frames are kept in `cache`, or in `output` until the run ends."""
    folder = RunFolder(output, recipe)
    network, notes = starting_network(recipe, init)
    progress("Reading labels", 0, None)
    split = split_recordings(
        as_data(data), None if validation is None else as_data(validation), recipe.held_out
    )
    frames_folder = folder.path / "frames" if cache is None else check_folder(cache)
    items = split.training + split.validation
    recordings = [cached(item, network.variant.representation, frames_folder) for item in items]

    def prepare(world: World) -> None:
        for at in range(world.rank, len(items), world.processes):
            progress("Building frames", at, len(items))
            write_cache(items[at], recordings[at])
        for note in (*notes, *split.notes):
            log(f"Note: {note}")

    count = len(split.training)
    dataset = Dataset(recordings[:count], recordings[count:], split.identity(), prepare)
    trained = fit(
        network,
        recipe,
        dataset,
        folder,
        progress,
        log,
        fine_tuning=init is not None,
        resume=resume,
        device=device,
    )
    if cache is None:
        for recording in recordings:
            recording.path.unlink(missing_ok=True)
        with suppress(OSError):  # it holds something else, or another process was first
            frames_folder.rmdir()
    return trained


def fit(
    network: TDTracker,
    recipe: Recipe,
    dataset: Dataset,
    folder: RunFolder,
    progress: spec.Progress,
    log: Callable[[str], None],
    *,
    fine_tuning: bool,
    resume: bool,
    device: str | None,
) -> Trained:
    """Take `network` through the recipe's steps, or through those that the run in `folder` has left."""
    training, held_out = dataset.training, dataset.held_out
    weights = (value.numpy().tobytes() for value in network.state_dict().values())
    init_sha256 = sha256(b"".join(weights)) if fine_tuning else ""
    with join_world(device) as world, ExitStack() as stack:
        _check_batches(recipe, world.processes)
        phases = [
            Batches(training, recipe, at, world.rank, world.processes) for at in range(len(recipe.phase))
        ]
        stepper = Stepper(network, recipe, world.device)
        stack.callback(stepper.finish)
        steps = sum(map(len, phases))
        fresh = History(recipe, network.architecture, dataset.identity, steps, fine_tuning, init_sha256)
        if world.rank == 0:
            stack.enter_context(locked(folder.path))
        world.wait()
        history = folder.open(fresh, stepper, resume)
        dataset.prepare(world)
        world.wait()  # nothing is saved until every process has looked at the folder

        log(
            f"Training ({network.variant}) on {len(set(training))} {dataset.unit}, "
            f"{sum(map(len, set(training))):,} frames: {history.steps:,} steps from a learning rate of "
            f"{history.learning_rate:g}, in {stepper.precision} on {world.device.type}"
            + (f", in {world.processes} processes" if world.processes > 1 else "")
            + (f", resuming after step {history.step:,}." if history.step else ".")
        )
        try:
            _take_steps(stepper, phases, held_out, history, folder, world, progress, log)
        except (MemoryError, RuntimeError) as error:
            where = f", in another folder and with --init {folder.last}" if folder.last.exists() else ""
            if shortage := out_of_memory(
                error, f"Use a smaller batch, in the recipe or as train --batch{where}."
            ):
                raise shortage from error
            raise
        world.wait()
    return Trained(folder.last, folder.best if held_out else None, history)


def _check_batches(recipe: Recipe, processes: int) -> None:
    for phase in recipe.phase:
        if phase.batch % processes:
            raise BadInput(
                f"A batch of {phase.batch} does not divide among {processes} processes. Set --batch."
            )
        if phase.batch // processes * phase.window > spec.MAX_FRAMES_PER_CALL:
            raise BadInput(
                f"{phase.batch} windows of {phase.window} frames are past the limit of "
                f"{spec.MAX_FRAMES_PER_CALL} frames a step in each process. Lower the batch or the window."
            )


def _take_steps(
    stepper: Stepper,
    phases: Sequence[Batches],
    held_out: Sequence[Cached],
    history: History,
    folder: RunFolder,
    world: World,
    progress: spec.Progress,
    log: Callable[[str], None],
) -> None:
    recipe, leads = replace(history.recipe, learning_rate=history.learning_rate), world.rank == 0
    report_every = math.ceil(history.steps / recipe.validations)
    if leads:
        if history.fine_tuning and held_out and not history.step:  # the best must be no worse than the start
            history.reports.append(Validation(0, None, validate(stepper.form, held_out, world.device)))
            log(_describe(history))
        folder.save(history, stepper)
    saved_at, saved_cpu = time.monotonic(), time.process_time()
    for frames, xy, sigma_px in _remaining(phases, history.step, stepper):
        # Dropout is seeded by the step, so that a resumed run is the same run.
        torch.manual_seed(
            np.random.SeedSequence([recipe.seed, world.rank, history.step]).generate_state(1)[0]
        )
        loss = world.mean(
            stepper.step(frames, xy, sigma_px, learning_rate(recipe, history.step, history.steps))
        )
        history.step += 1
        if not math.isfinite(loss):
            raise _diverged(history, folder)
        history.recent_losses.append(loss)
        progress(f"Step {history.step:,} of {history.steps:,}", history.step, history.steps)

        reporting = history.step % report_every == 0 or history.step == history.steps
        if not leads or not (reporting or time.monotonic() - saved_at > SAVE_EVERY_S):
            continue
        if not _healthy(stepper, frames[:1]):
            raise _diverged(history, folder)
        if reporting:
            accuracy = validate(stepper.form, held_out, world.device) if held_out else None
            history.reports.append(
                Validation(history.step, statistics.fmean(history.recent_losses), accuracy)
            )
            history.recent_losses.clear()
            log(_describe(history))
        history.seconds += time.monotonic() - saved_at
        history.cpu_seconds += time.process_time() - saved_cpu
        saved_at, saved_cpu = time.monotonic(), time.process_time()
        folder.save(history, stepper)


def _remaining(
    phases: Sequence[Batches], done: int, stepper: Stepper
) -> Iterator[tuple[Tensor, Tensor, float]]:
    """Frames, labels and σ for each step after the first `done`, with `stepper` set to its phase."""
    on_gpu = stepper.device.type == "cuda"
    for batches in phases:
        steps, done = range(done, len(batches)), max(done - len(batches), 0)
        if not steps:
            continue
        stepper.start_phase(batches.phase)
        for step, (frames, xy) in zip(steps, batches.loader(steps, on_gpu), strict=True):
            yield frames, xy, float(np.interp(step, (0, len(batches)), batches.phase.sigma_px))


def _healthy(stepper: Stepper, frames: Tensor) -> bool:
    """A step's loss is that of the weights before it, so it cannot vouch for those to be saved."""
    with evaluating(stepper.form):
        values = [*stepper.network.state_dict().values(), *stepper.form(frames.to(stepper.device))]
    return all(value.isfinite().all() for value in values)


def _diverged(history: History, folder: RunFolder) -> CheckFailed:
    kept = f" {folder.last} is the last good checkpoint." if folder.last.exists() else ""
    return CheckFailed(
        f"Training diverged at step {history.step}: the loss or the weights are not finite.{kept} "
        f"Start again with a rate below {history.learning_rate:g}: in the recipe, or train --learning-rate."
    )


def _describe(history: History) -> str:
    report = history.reports[-1]
    loss = "the start " if report.loss is None else f"loss {report.loss:.3f}"
    line = f"step {report.step:>{len(str(history.steps))}}  {loss}"
    if scores := report.accuracy:
        line += "".join(f"  p{pixels} {scores.within(pixels):.3f}" for pixels in (1, 3, 5, 10))
        line += f"  mean {scores.mean_px:.2f} px" + ("  best" if report is history.best() else "")
    return line
