"""What every reader of an event file gives."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tdt_deploy.errors import BadInput
from tdt_deploy.events.clock import TimeUnit

CHUNK_EVENTS = 1 << 17
ALL = slice(None)

FIELD_NAMES = {
    "t": ("t", "ts", "time", "times", "timestamp", "timestamps"),
    "x": ("x", "xs"),
    "y": ("y", "ys"),
    "p": ("p", "ps", "pol", "polarity", "polarities", "on", "sign"),
}


class NotEvents(BadInput):
    """The file holds something else, so a search of its folder passes over it."""


class RawEvents(NamedTuple):
    """Columns as the file has them: any numeric type, the sensor's pixels, the file's own unit of time."""

    t: np.ndarray
    x: np.ndarray
    y: np.ndarray
    p: np.ndarray


@dataclass(frozen=True)
class EventSource:
    read: Callable[[slice], Iterator[RawEvents]]  # those events, in non-empty chunks
    count: int | None = None  # None if the file cannot seek, so that `read` takes only ALL
    size: tuple[int, int] | None = None  # the sensor's, if the file states it
    usual_size: tuple[int, int] | None = None  # that of the data set whose layout the file has
    edges: np.ndarray | None = None  # SEET's own slices
    time_unit: TimeUnit | None = None  # if the file states it


def in_chunks(rows: slice, count: int) -> Iterator[slice]:
    """Those of `count` rows, a bounded number at a time."""
    start, stop, step = rows.indices(count)
    for first in range(start, stop, step * CHUNK_EVENTS):
        yield slice(first, min(first + step * CHUNK_EVENTS, stop), step)


def find_fields(names: Sequence[str]) -> list[str]:
    """Which of `names` are t, x, y and p. A unit may follow a name, as in `t_us` or `x (px)`."""
    stems = [re.split(r"[^a-z]", name.strip().lower())[0] for name in names]
    found, problems = [], []
    for field, spellings in FIELD_NAMES.items():
        matches = [name for name, stem in zip(names, stems, strict=True) if stem in spellings]
        matches = [name for name in matches if name.strip().lower() in spellings] or matches
        found += matches[:1]
        if len(matches) != 1:
            problems.append(f"more than one {field}" if matches else f"no {field}")
    if problems:
        nearly = len(found) >= 3 and len(names) in (4, 5)
        raise (BadInput if nearly else NotEvents)(
            f"Events need one field each of t, x, y and p, and there is {problems[0]} among: "
            f"{', '.join(names)[:200] or 'no fields'}."
        )
    return found


def columns_of(events: np.ndarray) -> RawEvents:
    """The columns of a structured array."""
    t, x, y, p = _event_fields(events.dtype.names or ())
    return numeric((events[t], events[x], events[y], events[p]))


@lru_cache(16)  # a camera's packets all have the same names
def _event_fields(names: tuple[str, ...]) -> Sequence[str]:
    return "txyp" if {*"txyp"} <= {*names} else find_fields(names)


def numeric(columns: Sequence[np.ndarray]) -> RawEvents:
    for field, column in zip(FIELD_NAMES, columns, strict=True):
        if column.ndim != 1 or column.dtype.kind not in ("biuf" if field == "p" else "iuf"):
            raise BadInput(f"The events' {field} is {column.dtype} {column.shape}, not one number per event.")
    return RawEvents(*columns)
