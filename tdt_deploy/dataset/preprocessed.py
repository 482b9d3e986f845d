"""The authors' preprocessed HDF5: `frames` (N, T, 2, 60, 80) as code / 15, `label` (N, T, 3) from 0 to 1."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import h5py
import numpy as np

from tdt_deploy import spec
from tdt_deploy.dataset.labels import Truth
from tdt_deploy.dataset.recording import CHUNK_FRAMES, Recording
from tdt_deploy.dataset.sampling import Survey
from tdt_deploy.errors import BadInput
from tdt_deploy.events.clock import MAX_SPAN_US
from tdt_deploy.events.formats import HDF5_SUFFIXES, reading
from tdt_deploy.events.frames import BITS_SET, Slices, blink_ratio
from tdt_deploy.events.hdf5 import load_filters
from tdt_deploy.events.sensor import SENSOR_3ET, Sensor
from tdt_deploy.spec import Representation

_MAX_FRAMES = MAX_SPAN_US // spec.SLICE_US
_SURVEY_FRAMES = 512


def is_preprocessed(path: Path) -> bool:
    if path.suffix.lower() not in HDF5_SUFFIXES:
        return False
    with suppress(BadInput), reading(path), h5py.File(path, "r") as file:
        return "events" not in file and isinstance(file.get("frames"), h5py.Dataset)
    return False  # reading its events says what is wrong


class PreprocessedRecording(Recording):
    """All of the file's windows, end to end. The frames that fill one out are kept, and have no truth."""

    @property
    def sensor(self) -> Sensor:
        return SENSOR_3ET

    @property
    def frame_count(self) -> int:
        return self._shape[0] * self._shape[1]

    def notes(self) -> list[str]:
        return [
            f"{self.name} holds frames, not events: its times count from 0, and its blinks are estimated."
        ]

    @cached_property
    def _shape(self) -> tuple[int, int]:
        with reading(self.path), h5py.File(self.path, "r") as file:
            load_filters(file["frames"])
            shape = file["frames"].shape
            if shape[2:] != spec.frame_shape("binary_map"):
                raise BadInput(f"Its frames have shape {shape}, not (N, T, 2, 60, 80).")
            if not 0 < shape[0] * shape[1] <= _MAX_FRAMES:
                raise BadInput(
                    f"It has {shape[0] * shape[1]:,} frames, outside the limits, 1 to {_MAX_FRAMES:,}."
                )
            if shape[1] > spec.MAX_WINDOW:
                raise BadInput(f"Its windows of {shape[1]} frames are past the limit of {spec.MAX_WINDOW}.")
        return shape[:2]

    def chunks(self, representation: Representation = "binary_map") -> Iterator[Slices]:
        return self._read(0, self.frame_count, representation)

    def _survey(self) -> Survey:
        """Lit cells stand for events."""
        windows, length = self._shape
        step = -(-self.frame_count // _SURVEY_FRAMES)
        across = max(step // length, 1)
        with reading(self.path), h5py.File(self.path, "r") as file:
            lit = np.count_nonzero(file["frames"][::across, ::step], axis=(2, 3, 4)).ravel()
        frame = np.add.outer(np.arange(0, windows, across) * length, np.arange(0, length, step))
        return Survey(np.append(frame, self.frame_count), np.append(0, lit.cumsum()))

    def _windows_at(self, starts: list[int], window: int, representation: Representation) -> Iterator[Slices]:
        for start in starts:
            yield Slices.join(list(self._read(start, min(start + window, self.frame_count), representation)))

    def _read(self, start: int, stop: int, representation: Representation) -> Iterator[Slices]:
        if representation != "binary_map":
            raise BadInput(f"{self.path} holds binary maps, not the {representation}. Give the recordings.")
        length = self._shape[1]
        with reading(self.path), h5py.File(self.path, "r") as file:
            while start < stop:
                window, offset = divmod(start, length)
                codes = _codes(file["frames"][window, offset : offset + min(CHUNK_FRAMES, stop - start)])
                t_us = (start + np.arange(len(codes))) * spec.SLICE_US
                rows = BITS_SET[codes].sum((1, 3), dtype=np.int64)  # each bit is one event or more
                count, upper = rows.sum(1), rows[:, : spec.GRID_HEIGHT // 2].sum(1)
                yield Slices(codes, t_us, count, blink_ratio(count, upper))
                start += len(codes)

    def events(self) -> Iterator[np.ndarray]:
        raise BadInput(f"{self.path} holds frames, not events. Give the recordings that it was made from.")

    def truth(self) -> Truth | None:
        with reading(self.path), h5py.File(self.path, "r") as file:
            if "label" not in file:
                return None
            if file["label"].shape != (*self._shape, 3):
                raise BadInput(f"Its label has shape {file['label'].shape}, not {(*self._shape, 3)}.")
            label = file["label"][:].astype(np.float64)
            if not label[..., :2].any():
                return None
            if not (abs(label[..., :2] - 0.5) <= 1).all():
                raise BadInput("Its labels' x and y are not scaled to 0–1, as the authors' are.")
            xy = label[..., :2] * (spec.GRID_WIDTH, spec.GRID_HEIGHT)
            for window in range(len(xy)):
                xy[window, _unfilled_length(file["frames"], window, label[window]) :] = np.nan
        return Truth(xy.reshape(-1, 2), label[..., 2].ravel() == 1)


def _codes(frames: np.ndarray) -> np.ndarray:
    scaled = frames.astype(np.float32, copy=False) * spec.CODE_SCALE
    codes = np.rint(scaled)
    if not (0 <= codes.min() <= codes.max() <= spec.CODE_SCALE and abs(scaled - codes).max() < 0.02):
        raise BadInput("Its frames are not binary maps, whose values are a code from 0 to 15, over 15.")
    return codes.astype(np.uint8)


def _unfilled_length(frames: h5py.Dataset, window: int, label: np.ndarray) -> int:
    """Real frames never repeat, unless they are empty: then the label has to repeat as well."""
    length = len(label)
    last = frames[window, length - 1]
    while length > 1 and np.array_equal(frames[window, length - 2], last):
        if not last.any() and (label[length - 2] != label[-1]).any():
            break
        length -= 1
    return length
