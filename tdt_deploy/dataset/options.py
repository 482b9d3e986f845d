"""What the user says about recordings, where their files do not."""

from dataclasses import dataclass
from typing import Literal, get_args

from tdt_deploy.errors import BadInput
from tdt_deploy.events.clock import TimeUnit

LabelUnits = Literal["sensor", "grid"]


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    sensor: tuple[int, int] | None = None  # width, height
    crop: tuple[int, int, int, int] | None = None  # left, top, width, height
    stretch: bool = False
    time_unit: TimeUnit | None = None
    label_units: LabelUnits | None = None
    columns: str | None = None  # the order of columns that have no names, like "xytp"

    def __post_init__(self) -> None:
        for name, value, kind in (
            ("time_unit", self.time_unit, TimeUnit),
            ("label_units", self.label_units, LabelUnits),
        ):
            if value not in (None, *get_args(kind)):
                raise BadInput(f"{name} is {value!r}. Choose from: {', '.join(get_args(kind))}.")
        if self.columns is not None and sorted(self.columns) != sorted("txyp"):
            raise BadInput(f"The columns are {self.columns!r}. Give t, x, y and p once each, as in xytp.")
        for name, numbers, length in (("sensor", self.sensor, 2), ("crop", self.crop, 4)):
            if numbers is not None and len(numbers) != length:
                raise BadInput(f"{name} is {numbers!r}. Give {length} whole numbers.")
