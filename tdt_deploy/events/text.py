"""Events in a CSV file with a header."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from tdt_deploy.errors import BadInput
from tdt_deploy.events.clock import TimeUnit
from tdt_deploy.events.source import EventSource, NotEvents, RawEvents, find_fields
from tdt_deploy.text_table import TextTable

_UNITS: dict[str, TimeUnit] = {"s": "s", "ms": "ms", "us": "us", "µs": "us", "ns": "ns"}


def open_csv(path: Path) -> EventSource:
    try:
        table = TextTable(path, "recording")
    except BadInput as error:
        raise NotEvents(str(error)) from error
    if not table.names:
        raise NotEvents("It has no header to say which column is which. Add one, such as t,x,y,p.")
    names = find_fields(table.names)
    columns = [table.names.index(name) for name in names]
    unit = _UNITS.get(re.findall(r"[^\W_]+", names[0])[-1])  # as in t_ms or "time (s)"
    return EventSource(partial(_read, table, columns), time_unit=unit)


def _read(table: TextTable, columns: list[int], rows: slice) -> Iterator[RawEvents]:
    # Whole times stay integers: a float64 cannot hold a Unix time in nanoseconds.
    for t, x, y, p in table.chunks(columns, [int, float, float, float]):
        yield RawEvents(t, x, y, p)
