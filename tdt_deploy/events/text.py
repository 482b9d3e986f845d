"""Events in a text file, one to a row."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from tdt_deploy.errors import BadInput
from tdt_deploy.events.clock import TimeUnit
from tdt_deploy.events.columns import column_order, look_like_events, require_events
from tdt_deploy.events.source import EventSource, NotEvents, RawEvents, find_fields
from tdt_deploy.text_table import TextTable

_UNITS: dict[str, TimeUnit] = {"s": "s", "sec": "s", "ms": "ms", "us": "us", "µs": "us", "ns": "ns"}
_HEAD_BYTES = 1 << 16


def open_csv(path: Path, order: str | None) -> EventSource:
    try:
        table = TextTable(path, "recording")
    except BadInput as error:
        raise (BadInput if _has_rows_of_four(path) else NotEvents)(str(error)) from error
    try:
        names = find_fields(table.names)
    except BadInput as error:
        return EventSource(partial(_read, table, _by_values(table, order, error)))
    columns = [table.names.index(name) for name in names]
    words = re.findall(r"[^\s_()\[\]/]+", f"{names[0]} {table.units[columns[0]]}")  # as in t_ms or "time (s)"
    return EventSource(partial(_read, table, columns), time_unit=_UNITS.get(words[-1]))


def _by_values(table: TextTable, order: str | None, unnamed: BadInput) -> list[int]:
    width = len(table.first_row)
    try:
        head = next(table.chunks(range(width), [float] * width), [])
    except BadInput as error:
        raise (BadInput if _has_rows_of_four(table.path) else NotEvents)(str(error)) from error
    if order or not table.names:
        require_events(head, order)
        return column_order(head, order)
    if look_like_events(head, named=True):
        raise BadInput(f"{unnamed} Rename the columns, or give their order, as in --columns txyp.")
    raise NotEvents(str(unnamed))


def _has_rows_of_four(path: Path) -> bool:
    """Whether a file that is no readable table still looks like events, so that a search must name it."""
    with path.open("rb") as file:
        lines = file.read(_HEAD_BYTES).replace(b"\0", b"").splitlines()
    rows = [
        line for line in lines if re.fullmatch(rb"\W*\d[\d.e+-]*([\s,;|\"]+[\w.+-]+){3,4}\W*", line[:200])
    ]
    return len(rows) > len(lines) / 4


def _read(table: TextTable, columns: list[int], rows: slice) -> Iterator[RawEvents]:
    # Whole times stay integers: a float64 cannot hold a Unix time in nanoseconds.
    for t, x, y, p in table.chunks(columns, [int, float, float, float]):
        yield RawEvents(t, x, y, p)
