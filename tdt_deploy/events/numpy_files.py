"""Events in NumPy's files: a structured array, an (N, 4) array, or separate t, x, y and p in an .npz."""

import math
import zipfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from tdt_deploy.errors import BadInput
from tdt_deploy.events.columns import column_order, require_events
from tdt_deploy.events.source import (
    ALL,
    EventSource,
    NotEvents,
    RawEvents,
    columns_of,
    find_fields,
    in_chunks,
    numeric,
)

_MAX_ROW_BYTES = 256
_Chunks = Callable[[slice], Iterator[np.ndarray]]


def open_npy(path: Path, order: str | None) -> EventSource:
    with path.open("rb") as file:
        count = _header(file)[0][0]
    return EventSource(_one_array(partial(_mapped, path, count), order), count)


def open_npz(path: Path, order: str | None) -> EventSource:
    with zipfile.ZipFile(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist()]
        arrays = [name for name in names if name != "sensor_size"]
        members = ["events"] if "events" in arrays else arrays if len(arrays) == 1 else find_fields(arrays)
        counts = [_header(archive.open(f"{member}.npy"))[0][0] for member in members]
    if len(set(counts)) > 1:
        raise BadInput(f"Its t, x, y and p differ in length: {counts}. Write it again.")
    size = None
    if "sensor_size" in names:  # tonic's (width, height, polarities)
        width, height = next(_zipped(path, "sensor_size", ALL)).ravel()[:2]
        size = (int(width), int(height))
    if len(members) == 1:
        return EventSource(_one_array(partial(_zipped, path, members[0]), order), size=size)
    return EventSource(partial(_four_arrays, path, members), size=size)


def _one_array(chunks: _Chunks, order: str | None) -> Callable[[slice], Iterator[RawEvents]]:
    head = next(chunks(ALL), None)
    if head is None:
        raise BadInput("It holds no events.")
    if head.dtype.names:
        find_fields(head.dtype.names)
        return lambda rows: (columns_of(chunk.ravel()) for chunk in chunks(rows))
    require_events(list(head.T), order)
    columns = column_order(list(head.T), order)
    return lambda rows: (numeric([chunk[:, column] for column in columns]) for chunk in chunks(rows))


def _four_arrays(path: Path, members: Sequence[str], rows: slice) -> Iterator[RawEvents]:
    for parts in zip(*(_zipped(path, member, ALL) for member in members), strict=True):
        yield numeric([part.squeeze(1) for part in parts])


def _mapped(path: Path, count: int, rows: slice) -> Iterator[np.ndarray]:
    for chunk in in_chunks(rows, count):  # a new map each time, or its pages would stay with the process
        part = np.array(np.load(path, mmap_mode="r")[chunk])
        yield part.reshape(len(part), -1)


def _zipped(path: Path, member: str, rows: slice) -> Iterator[np.ndarray]:
    """Chunks (rows, columns). `np.load` would read a member whole."""
    with zipfile.ZipFile(path) as archive:
        files = [archive.open(f"{member}.npy")]
        (count, width), by_column, dtype = _header(files[0])
        if by_column:  # as a transposed array is saved: each column is read from its own place
            for column in range(1, width):
                files.append(archive.open(f"{member}.npy"))
                files[-1].seek(files[0].tell() + column * count * dtype.itemsize)
        for chunk in in_chunks(rows, count):
            length = chunk.stop - chunk.start
            values = length * width // len(files)
            parts = [np.frombuffer(file.read(values * dtype.itemsize), dtype, values) for file in files]
            yield np.stack(parts, 1).reshape(length, width)


def _header(file: IO[bytes]) -> tuple[tuple[int, int], bool, np.dtype]:
    """Rows and columns, whether they are stored column by column, and their type."""
    old = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
    shape, by_column, dtype = read(file)
    if len(shape) == 2 and shape[0] == 4 and shape[1] > _MAX_ROW_BYTES:
        raise BadInput(f"It holds an array of shape {shape}. Save its transpose, with one event to a row.")
    usable = dtype.kind in "biufV" and not dtype.hasobject and dtype.itemsize <= _MAX_ROW_BYTES
    if not (usable and shape and shape[1:] in ((), (1,), (4,), (5,))):
        raise NotEvents(f"It holds {dtype} {shape}. Events are a structured array, or one of shape (N, 4).")
    return (shape[0], math.prod(shape[1:])), by_column, dtype
