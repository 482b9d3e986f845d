"""Write simulated recordings, with their labels, in the layout of 3ET+."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from pathlib import Path

import h5py
import numpy as np

from tdt_deploy import defaults, spec
from tdt_deploy.cpus import available_cpus
from tdt_deploy.errors import BadInput
from tdt_deploy.events.sensor import SENSOR_3ET
from tdt_deploy.events.slicer import Slicer
from tdt_deploy.events.source import columns_of
from tdt_deploy.files import PathLike, atomic_path
from tdt_deploy.outputs import check_folder
from tdt_deploy.simulator.camera import EVENT, HEIGHT, WIDTH, Camera
from tdt_deploy.simulator.eye import Eye
from tdt_deploy.simulator.motion import ACTIVITIES, STEP_US, draw_motion

MAX_RECORDINGS = 100_000
MIN_SECONDS, MAX_SECONDS = 0.1, 600

_STEPS_PER_SLICE = spec.SLICE_US // STEP_US
_STEPS_AT_ONCE = 10  # few enough that the pictures stay in the CPU's cache
_STEPS_PER_WRITE = 200
_CLOSED = 0.7  # the closure past which a label says that the eye is closed
_MOST_THREADS = 4  # more would mostly wait for the interpreter's lock


def eye_pool() -> ThreadPoolExecutor:
    """For simulating several eyes at once."""
    return ThreadPoolExecutor(min(available_cpus(), _MOST_THREADS))


def simulate(
    output: PathLike,
    recordings: int = defaults.SIMULATED_RECORDINGS,
    seconds: float = defaults.SIMULATED_S,
    seed: int = 0,
    progress: spec.Progress = spec.no_progress,
    from_below: bool = False,
) -> list[Path]:
    """Fill a new or empty folder with `event_data/train/SEED_N/`, and return those folders.

    Each recording has its own eye and camera, which depend on `seed` and its number alone. The five
    activities take turns.
    """
    output = check_folder(output)
    if not 1 <= recordings <= MAX_RECORDINGS:
        raise BadInput(f"{recordings} recordings are outside the limits, 1 to {MAX_RECORDINGS}.")
    if not MIN_SECONDS <= seconds <= MAX_SECONDS:
        raise BadInput(f"A recording of {seconds} s is outside the limits, {MIN_SECONDS} to {MAX_SECONDS} s.")
    if seed < 0:
        raise BadInput(f"The seed is {seed}. Use 0 or more.")
    # A new disk has lost+found, and a run that was killed leaves its scratch folder.
    if any(entry.name != "lost+found" and entry.suffix != ".partial" for entry in output.glob("*")):
        raise BadInput(f"The output {output} exists and is not an empty folder. Choose a new one.")

    slices = round(seconds * 1e6 / spec.SLICE_US)
    folders = [Path("event_data", "train", f"{seed}_{index + 1}") for index in range(recordings)]
    ended = threading.Event()

    def write(index: int) -> None:
        labels, pieces = simulate_recording(seed, index, slices, from_below)
        _write(scratch / folders[index], labels, takewhile(lambda _: not ended.is_set(), pieces))

    with atomic_path(output) as scratch:
        pool = eye_pool()
        try:
            progress("Simulating", 0, recordings)
            for done, _ in enumerate(pool.map(write, range(recordings)), 1):
                progress("Simulating", done, recordings)
        finally:  # after an error or Ctrl-C, no thread may finish a long recording first
            ended.set()
            pool.shutdown(cancel_futures=True)
    return [output / folder for folder in folders]


def simulate_recording(
    seed: int, index: int, slices: int, from_below: bool = False
) -> tuple[np.ndarray, Iterator[np.ndarray]]:
    """Labels (slices, 3) as sensor x, y and closed, and the events in pieces."""
    random = np.random.default_rng([seed, index])
    eye = Eye(random, from_below)
    steps = slices * _STEPS_PER_SLICE
    motion = draw_motion(random, ACTIVITIES[index % len(ACTIVITIES)], steps + 1)
    camera = Camera(random, eye.render(motion[:1]))

    labelled = motion[:steps:_STEPS_PER_SLICE]
    xy = eye.pupil_px(labelled) * WIDTH / spec.GRID_WIDTH
    xy = xy.round().clip(0, [WIDTH - 1, HEIGHT - 1])
    labels = np.column_stack([xy, labelled.closure > _CLOSED]).astype(int)

    def pieces() -> Iterator[np.ndarray]:
        for first in range(1, steps + 1, _STEPS_PER_WRITE):
            starts = range(first, min(first + _STEPS_PER_WRITE, steps + 1), _STEPS_AT_ONCE)
            yield np.concatenate(
                [camera.events(eye.render(motion[at : at + _STEPS_AT_ONCE])) for at in starts]
            )

    return labels, pieces()


def simulate_frames(
    seed: int, index: int, slices: int, representation: spec.Representation, from_below: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """That recording's frames and its positions on the grid, with no file between."""
    labels, pieces = simulate_recording(seed, index, slices, from_below)
    return frames_of(np.concatenate(list(pieces)), slices, representation), SENSOR_3ET.to_grid(labels[:, :2])


def frames_of(
    events: np.ndarray, slices: int, representation: spec.Representation = "binary_map"
) -> np.ndarray:
    """The first `slices` frames of a simulated camera's events."""
    t_us, *rest = (column.astype(np.int64) for column in columns_of(events))
    slicer = Slicer(representation)
    slicer.push(SENSOR_3ET.events(t_us, *rest), int(t_us[0]))
    slicer.close(slices)
    return slicer.take(slices).frames


def _write(folder: Path, labels: np.ndarray, pieces: Iterator[np.ndarray]) -> None:
    folder.mkdir(parents=True)
    np.savetxt(folder / "label.txt", labels, fmt="(%d, %d, %d)")
    # Through a Python file, so that a full disk is an OSError that says so. With no chunk cache, because
    # HDF5 crashes at exit if it could not flush one.
    with (folder / f"{folder.name}.h5").open("w+b") as raw, h5py.File(raw, "w", rdcc_nbytes=0) as file:
        events = file.create_dataset(
            "events", (0,), EVENT, maxshape=(None,), chunks=(8192,), shuffle=True, compression=1
        )
        for piece in pieces:
            events.resize(len(events) + len(piece), axis=0)
            events[len(events) - len(piece) :] = piece
