"""Which of a table's columns are t, x, y and p, where no names say so."""

from collections.abc import Sequence

import numpy as np

from tdt_deploy.errors import BadInput
from tdt_deploy.events.source import NotEvents

_WIDER = 1.05  # x's range over y's, from which a sensor is plainly not square


def look_like_events(columns: Sequence[np.ndarray], named: bool = False) -> bool:
    """Four columns, one with two values at most, beside any that count the rows.

    Labels as frame, x, y and closed eye differ in that they come at even steps, and their flag seldom flips.
    Where a header names other things, only the flips can outweigh it: a gaze table has uneven times too.
    """
    flags = [column for column in columns if len(np.unique(column)) <= 2]
    if not 0 < len(flags) < min(len(columns), 4):
        return False
    if len(columns) == 4 and any(np.mean(flag[1:] != flag[:-1]) > 0.2 for flag in flags):
        return True
    return not named and sum(not _is_counter(column) for column in columns) == 4


def require_events(columns: Sequence[np.ndarray], given: str | None) -> None:
    if not (given and len(columns) == 4) and not look_like_events(columns):
        advice = " If they are, give their order with --columns." if len(columns) == 4 else ""
        raise NotEvents(f"Its columns have no names, and do not look like t, x, y and p.{advice}")


def column_order(columns: Sequence[np.ndarray], given: str | None) -> list[int]:
    """The indices of t, x, y and p. `columns` holds the first rows, and `given` is an order like "xytp"."""
    if given and len(columns) == 4:
        return [given.index(field) for field in "txyp"]
    if len(columns) != 4:
        raise BadInput("Its columns have no names, and are not four. Name them, or keep only t, x, y and p.")
    p = [index for index, column in enumerate(columns) if len(np.unique(column)) <= 2]
    t = [index for index, column in enumerate(columns) if index not in p and _ascends(column)]
    if len(t) == len(p) == 1:
        x, y = (index for index in range(4) if index not in t + p)
        if columns[x].max() > _WIDER * columns[y].max():
            return [*t, x, y, *p]
    raise BadInput(
        "Its columns have no names, and their values leave their order open. Give it, as in --columns txyp."
    )


def _is_counter(column: np.ndarray) -> bool:
    steps = np.diff(column.astype(float))
    return len(steps) > 1 and steps[0] > 0 and np.allclose(steps, steps[0])


def _ascends(column: np.ndarray) -> bool:
    """Timestamps may be slightly out of order."""
    return bool((np.maximum.accumulate(column) - column).max() < np.ptp(column) / 2)
