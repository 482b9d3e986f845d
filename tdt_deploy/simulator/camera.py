"""A simulated event camera: pictures in, events out."""

import numpy as np
from numpy.random import Generator

from tdt_deploy.simulator.eye import SHAPE
from tdt_deploy.simulator.motion import STEP_S, STEP_US, log_uniform

WIDTH, HEIGHT = 640, 480
EVENT = np.dtype([(field, "<u8") for field in "txyp"])  # as 3ET+ stores them

_CELLS = SHAPE[0] * SHAPE[1]
_CELL_SIDE = WIDTH // SHAPE[1]
_MOST_PER_STEP = 24  # events of one cell, on average: a pixel rests after it fires
# An event is packed into one integer as time, y, x, polarity, so that a plain sort puts events in order.
_X_SHIFT, _Y_SHIFT, _T_SHIFT = 1, 11, 20


class Camera:
    """A cell of the picture fires each time its log intensity has moved by its threshold.

    A cell stands for 4×4 sensor pixels, so its threshold is lower than a real pixel's, and a crossing
    makes a few events, at random among those pixels.
    """

    def __init__(self, random: Generator, first_picture: np.ndarray) -> None:
        self.random = random
        threshold = log_uniform(random, 0.025, 0.12)
        self.events_per_crossing = log_uniform(random, 1.5, 20)
        self.lone_crossings = min(1, random.uniform(0, 2))  # at 1, a single crossing makes a single event
        mismatch = random.lognormal(0, random.uniform(0.2, 0.6), _CELLS).astype(np.float32)
        self.on = threshold * mismatch
        self.off = self.on * log_uniform(random, 0.75, 1.35)
        self.response = 1 - float(np.exp(-STEP_S / log_uniform(random, 0.002, 0.025)))  # slower in dim light
        self.jitter = random.standard_normal(2 * _CELLS, np.float32) * random.uniform(0.03, 0.2)
        self.noise_per_step = log_uniform(random, 0.5, 15)
        self.hot_pixels = self._anywhere(random.integers(0, 12))
        self.hot_per_step = random.uniform(0, 0.8, len(self.hot_pixels)) ** 2
        self.level = first_picture.ravel().copy()
        self.reference = self.level + self.on * random.uniform(-0.6, 0.6, _CELLS).astype(np.float32)
        self.steps_done = 0

    def events(self, pictures: np.ndarray) -> np.ndarray:
        """The events of the steps that end at each of `pictures` (N, *SHAPE), in time order."""
        random, steps = self.random, len(pictures)
        crossings = self._crossings(pictures.reshape(steps, _CELLS)).ravel()
        fired = np.flatnonzero(crossings != 0)
        step, cell = np.divmod(fired, _CELLS)
        y, x = np.divmod(cell, SHAPE[1])
        signal = _pack(step * STEP_US, y * _CELL_SIDE, x * _CELL_SIDE, crossings[fired] > 0)
        more = (np.abs(crossings[fired]) - self.lone_crossings) * self.events_per_crossing
        more = np.minimum(more, _MOST_PER_STEP) * random.uniform(0, 2, len(fired))
        signal = signal.repeat(1 + more.astype(np.intp))
        signal += _pack(0, *random.integers(0, _CELL_SIDE, (2, len(signal))), 0)
        noise = np.concatenate(
            [
                self._anywhere(random.poisson(self.noise_per_step * steps)),
                self.hot_pixels.repeat(random.poisson(self.hot_per_step * steps)),
            ]
        )
        noise += random.integers(0, steps, len(noise)) * STEP_US << _T_SHIFT
        packed = np.concatenate([signal, noise])
        packed += random.integers(0, STEP_US, len(packed)) << _T_SHIFT
        if self.steps_done == 0:  # slices count from the first event, and labels from time 0
            packed = np.append(packed, self._anywhere(1))
        packed.sort()
        events = np.empty(len(packed), EVENT)
        events["t"] = (packed >> _T_SHIFT) + self.steps_done * STEP_US
        events["y"] = packed % (1 << _T_SHIFT) >> _Y_SHIFT
        events["x"] = packed % (1 << _Y_SHIFT) >> _X_SHIFT
        events["p"] = packed & 1
        self.steps_done += steps
        return events

    def _crossings(self, pictures: np.ndarray) -> np.ndarray:
        """(N, cells): how many thresholds each cell crosses in each step, negative as it darkens."""
        crossings = np.empty_like(pictures)
        starts = self.random.integers(0, _CELLS, len(pictures))
        for picture, crossed, start in zip(pictures, crossings, starts, strict=True):
            self.level += self.response * (picture - self.level)
            change = self.level - self.reference
            threshold = self.off + (self.on - self.off) * (change > 0)
            np.trunc(change / threshold + self.jitter[start : start + _CELLS], out=crossed)
            self.reference += crossed * threshold
        return crossings

    def _anywhere(self, count: int | np.integer) -> np.ndarray:
        return _pack(0, *self.random.integers(0, [[HEIGHT], [WIDTH], [2]], (3, int(count))))


def _pack(*fields: np.ndarray | int) -> np.ndarray:
    t_us, y, x, p = fields
    return np.asarray(t_us << _T_SHIFT | y << _Y_SHIFT | x << _X_SHIFT | p)
