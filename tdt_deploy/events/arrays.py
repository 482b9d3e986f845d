"""Values that are a few arrays of one length."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

A = TypeVar("A", bound="Arrays")


def extremes(values: np.ndarray) -> tuple[Any, Any]:
    """The least and the greatest, or NaN. On a small packet, `min` and `max` take far longer."""
    return values.item(values.argmin()), values.item(values.argmax())


def ascends(values: np.ndarray) -> bool:
    """Whether none is less than the one before it."""
    return not np.count_nonzero(values[1:] < values[:-1])


class Arrays:
    """Base of a dataclass whose fields all share their first axis, so that they are cut and joined as one."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self: A, rows: slice | np.ndarray) -> A:
        return type(self)(*[array[rows] for array in vars(self).values()])

    @classmethod
    def join(cls: type[A], parts: Sequence[A]) -> A:
        if len(parts) == 1:
            return parts[0]
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))
