"""What a live tracker takes for granted, its sensor's size and microseconds, against the events so far."""

from dataclasses import dataclass, field, replace

import numpy as np

from tdt_deploy.errors import BadInput
from tdt_deploy.events import clock
from tdt_deploy.events.sensor import TELLING_EVENTS, Sensor, fills
from tdt_deploy.spec import SLICE_US

_TELLING_US = 100_000  # a saccade's events are all near the eye, but noise soon shows the rest
_SETTLED_US, _SETTLED_EVENTS = 1_000_000, 20_000
_ASK = 'Pass time_unit="s", "ms" or "ns" to the tracker, or "us" to confirm it.'


@dataclass(frozen=True)
class Assumptions:
    sensor: Sensor
    size: bool  # whether each is still only assumed
    unit: bool
    events: int = 0
    needs: tuple[int, int] = (0, 0)  # the least width and height that hold them
    first_us: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # the first timestamps
    last_us: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    span_us: int = 0

    def after(self, t_us: np.ndarray, x: np.ndarray, y: np.ndarray) -> "Assumptions":
        """With one more packet, unless that shows them to be wrong."""
        if not (self.size or self.unit):
            return self
        needs = (max(self.needs[0], int(x.max()) + 1), max(self.needs[1], int(y.max()) + 1))
        first_us = self.first_us
        if len(first_us) < _SETTLED_EVENTS:
            first_us = np.concatenate([first_us, t_us[:_SETTLED_EVENTS]])
            # Only as the count doubles, so that small packets stay cheap.
            grown = len(first_us).bit_length() > len(self.first_us).bit_length()
            if self.unit and grown and (first_us[0] > clock.UNIX_NS or clock.in_nanoseconds(first_us)):
                raise BadInput(f"Timestamps such as {t_us[-1]} look like nanoseconds. {_ASK}")
        last_us = np.concatenate([self.last_us, t_us])
        if self.unit and clock.in_milliseconds(last_us, self.sensor.width * self.sensor.height):
            raise BadInput(f"Timestamps such as {t_us[-1]} look like milliseconds. {_ASK}")
        now = replace(
            self,
            last_us=last_us[-clock.BURST_EVENTS :],
            size=self.size and not fills((self.sensor.width, self.sensor.height), *needs),
            events=self.events + len(t_us),
            needs=needs,
            first_us=first_us,
            span_us=max(self.span_us, int(t_us[-1] - first_us[0])),
        )
        now.check(ended=False)
        return replace(now, unit=False) if now.span_us > _SETTLED_US and now.events > _SETTLED_EVENTS else now

    def check(self, ended: bool) -> None:
        # A larger sensor gives more events, and may open with a burst from every pixel.
        most = clock.MAX_EVENTS_PER_S * max(self.sensor.width * self.sensor.height / (640 * 480), 1)
        crowded = self.events > most * max(self.span_us, SLICE_US) / 1e6
        if self.unit and (crowded or (ended and self.events >= 1000 and self.span_us < SLICE_US / 2)):
            raise BadInput(
                f"Read as microseconds, the timestamps put {self.events:,} events in "
                f"{self.span_us / 1e3:g} ms, which is implausible. {_ASK}"
            )
        if self.size and self.events >= TELLING_EVENTS and (ended or self.span_us >= _TELLING_US):
            raise BadInput(
                f"All {self.events:,} events lie within {self.needs[0]}x{self.needs[1]}, so the sensor seems "
                f"not to be {self.sensor}. Pass its size to the tracker, as sensor=(width, height)."
            )
