"""Distil a checkpoint into a much smaller network, and judge the two side by side."""

import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from tdt_deploy import defaults, storage
from tdt_deploy.dataset import Data, Recording, as_data
from tdt_deploy.dataset.options import ReadOptions
from tdt_deploy.errors import BadInput
from tdt_deploy.files import PathLike, sha256
from tdt_deploy.model.checkpoint import load_checkpoint, save_checkpoint
from tdt_deploy.outputs import STUDENT, check_folder, check_output
from tdt_deploy.spec import CheckpointOptions, Progress, no_progress
from tdt_deploy.training.cache import Cached
from tdt_deploy.training.distil import HELD_OUT_EVERY, real_clips, simulated_clips, store_clips
from tdt_deploy.training.loop import Dataset, fit
from tdt_deploy.training.run_folder import RunFolder
from tdt_deploy.training.schedule import Round, fit_to_time, open_rounds
from tdt_deploy.training.start import starting_network
from tdt_deploy.training.students import student_recipe
from tdt_deploy.training.world import choose_device
from tdt_deploy.workflows.judge_student import Judged, judge

MAX_MINUTES = 24 * 60
_FRAMES_A_MINUTE = 6_000  # of the user's data, or else simulated, for each minute of effort
_MOST_FRAMES = 1_000_000
_SIMULATED_SHARE = 0.7  # of those frames, where the user has next to none
_WHOLE_RECORDINGS_FROM = 16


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
    size: PathLike = defaults.STUDENT_SIZE,
    live: bool = False,
    lookahead: int = 0,
    minutes: float = defaults.STUDENT_MINUTES,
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
    parts = [[_identity(one) for one in part] for part in (recordings, held_out)]
    flags = [getattr(data, field.name) for field in fields(ReadOptions)]
    identity = sha256(repr((teacher.origin, recipe, parts, flags)).encode())
    with open_rounds(folder, identity, minutes) as run:
        real, judged = real_clips(folder, teacher, recordings, held_out, _frames(minutes), place, progress)
        efforts, last = [one.minutes for one in run.rounds], None
        for number, effort in enumerate(dict.fromkeys([*efforts, minutes])):
            dataset = Dataset(_with_eyes(real, folder, effort, progress), [], identity, unit="clips")
            if number == len(run.rounds):
                seconds = 60 * (minutes - max(efforts, default=0))
                seconds = max(seconds - (time.monotonic() - started), seconds / 2)
                run.rounds.append(Round(minutes, fit_to_time(recipe, dataset.training, seconds, place)))
                run.save(folder)
            steps = run.rounds[number].recipe
            network, own = starting_network(steps, last)[0], RunFolder(folder / f"round-{number + 1}", steps)
            last = fit(
                network,
                steps,
                dataset,
                own,
                progress,
                log,
                fine_tuning=bool(last),
                resume=True,
                device=device,
            ).last
            started = time.monotonic()
        assert last
        student = load_checkpoint(last)
        sides = judge(teacher, student, real, judged, progress)
    loss_px = sides[1].drift_px
    if sides[0].accuracy and sides[1].accuracy:
        loss_px = sides[1].accuracy.mean_px - sides[0].accuracy.mean_px
    if max_loss is None:
        max_loss = defaults.STUDENT_LOSS_PX if sides[0].accuracy else defaults.STUDENT_DRIFT_PX
    notes = (*teacher.notes, *_notes(sides[0], held_out))
    if not loss_px <= max_loss:
        return Compressed(last, *sides, loss_px, False, notes, recipe.architecture.causal)
    save_checkpoint(student.network, output, teacher=teacher.origin)
    shutil.rmtree(folder)
    return Compressed(output, *sides, loss_px, True, notes, recipe.architecture.causal)


def _identity(recording: Recording) -> tuple[str, str | None]:
    truth = recording.truth()
    return recording.fingerprint(), sha256(truth.xy.tobytes()) if truth else None


def _frames(minutes: float) -> int:
    return min(round(_FRAMES_A_MINUTE * max(minutes, 0.2)), _MOST_FRAMES)


def _with_eyes(real: list[Cached], folder: Path, minutes: float, progress: Progress) -> list[Cached]:
    """Real frames make up half of what is drawn, however few they are."""
    count, representation = sum(map(len, real)), real[0].representation
    wanted = round(_SIMULATED_SHARE * _frames(minutes)) - count
    eyes = store_clips(
        folder / f"eyes-{wanted}", simulated_clips(wanted, representation, progress), representation
    )
    return real * max(round(sum(map(len, eyes)) / count), 1) + eyes


def _split(data: Data, validation: PathLike | Data | None) -> tuple[list[Recording], list[Recording]]:
    """The recordings to learn from and to judge on. Of a few, none can be spared whole."""
    recordings = data.recordings()
    held_out = (
        recordings[HELD_OUT_EVERY // 2 :: HELD_OUT_EVERY] if len(recordings) >= _WHOLE_RECORDINGS_FROM else []
    )
    if validation is not None:
        held_out = as_data(validation).recordings()
    held = {recording.fingerprint() for recording in held_out}
    if not (rest := [recording for recording in recordings if recording.fingerprint() not in held]):
        raise BadInput(f"Every recording in {data.path} is also in --val. Judge on other recordings.")
    return rest, held_out


def _notes(teacher: Judged, held_out: Sequence[Recording]) -> Iterator[str]:
    if not teacher.accuracy:
        yield "The held-out frames have no labels, so the error was not measured: only the drift was."
    if not held_out:
        yield (
            "The student was judged on other seconds of the same recordings. For its error on new people, "
            "and on frames that the teacher was not trained on, give --val."
        )
