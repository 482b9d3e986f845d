"""Events in NumPy's files: a structured array, as tonic writes it, or separate t, x, y and p in an .npz."""

import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from tdt_deploy.errors import BadInput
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


def open_npy(path: Path) -> EventSource:
    with _array(path, None) as (_, count, dtype):
        find_fields(dtype.names or ())
    return EventSource(partial(_read_npy, path, count), count)


def open_npz(path: Path) -> EventSource:
    with zipfile.ZipFile(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist()]
    arrays = [name for name in names if name != "sensor_size"]
    members = ["events"] if "events" in arrays else arrays if len(arrays) == 1 else find_fields(arrays)
    counts = []
    for member in members:
        with _array(path, member) as (_, count, dtype):
            counts.append(count)
    if len(members) == 1:
        find_fields(dtype.names or ())
    if len(set(counts)) > 1:
        raise BadInput(f"Its t, x, y and p differ in length: {counts}. Write it again.")
    size = None
    if "sensor_size" in names:  # tonic's (width, height, polarities)
        width, height = next(_chunks(path, "sensor_size"))[:2]
        size = (int(width), int(height))
    return EventSource(partial(_read_npz, path, members), size=size)


def _read_npy(path: Path, count: int, rows: slice) -> Iterator[RawEvents]:
    for chunk in in_chunks(rows, count):  # a new map each time, or its pages would stay with the process
        yield columns_of(np.array(np.load(path, mmap_mode="r")[chunk]).ravel())


def _read_npz(path: Path, members: Sequence[str], rows: slice) -> Iterator[RawEvents]:
    for parts in zip(*(_chunks(path, member) for member in members), strict=True):
        yield columns_of(parts[0]) if len(parts) == 1 else numeric(parts)


def _chunks(path: Path, member: str) -> Iterator[np.ndarray]:
    """`np.load` would read a member whole."""
    with _array(path, member) as (file, count, dtype):
        for chunk in in_chunks(ALL, count):
            rows = chunk.stop - chunk.start
            yield np.frombuffer(file.read(rows * dtype.itemsize), dtype, rows)


@contextmanager
def _array(path: Path, member: str | None) -> Iterator[tuple[IO[bytes], int, np.dtype]]:
    """The file at its first row, the number of rows, and their type."""
    with ExitStack() as stack:
        if member is None:
            file: IO[bytes] = stack.enter_context(path.open("rb"))
        else:
            file = stack.enter_context(stack.enter_context(zipfile.ZipFile(path)).open(f"{member}.npy"))
        old = np.lib.format.read_magic(file) == (1, 0)
        shape, _, dtype = (
            np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        )(file)
        if not shape or shape[1:] not in ((), (1,)) or dtype.hasobject or dtype.itemsize > _MAX_ROW_BYTES:
            raise NotEvents(
                f"It holds {dtype} {shape}, which does not say what is t, x, y and p. "
                "Save a structured array with those fields."
            )
        yield file, shape[0], dtype
