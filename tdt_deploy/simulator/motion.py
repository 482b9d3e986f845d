"""How a simulated eye moves: fixations, saccades, pursuit, reading, blinks, and the head under the camera."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.random import Generator
from scipy.ndimage import gaussian_filter1d

STEP_US = 5_000  # between rendered pictures
STEP_S = STEP_US / 1e6

Activity = Literal["random", "saccades", "reading", "pursuit", "blinks"]
ACTIVITIES: tuple[Activity, ...] = get_args(Activity)

_GAZE_RANGE = np.array([0.62, 0.26])
_LEAD_IN_STEPS = 400  # dropped, so that a recording starts at any point of a movement


@dataclass(frozen=True)
class Motion:
    """One row per step. Lengths are in half-widths of the eye."""

    gaze: np.ndarray  # (N, 2) the pupil's offset from rest
    head: np.ndarray  # (N, 2) the whole face's offset
    closure: np.ndarray  # (N,) about 0 when open, 1 when shut
    dilation: np.ndarray  # (N,) the pupil's size, about 1

    def __getitem__(self, steps: slice) -> "Motion":
        return Motion(self.gaze[steps], self.head[steps], self.closure[steps], self.dilation[steps])


def log_uniform(random: Generator, low: float, high: float) -> float:
    return low * (high / low) ** random.random()


def draw_motion(random: Generator, activity: Activity, steps: int) -> Motion:
    total = steps + _LEAD_IN_STEPS
    pieces, length = [], 0
    for piece in _movements(random, activity):
        pieces.append(piece)
        length += len(piece)
        if length >= total:
            break

    def wander(size: float, seconds: float, axes: int = 2) -> np.ndarray:
        """Smooth noise with a standard deviation of `size`, which turns about every `seconds`."""
        width = seconds / STEP_S
        noise = gaussian_filter1d(random.standard_normal((total, axes)), width, axis=0, mode="wrap")
        return noise * size * np.sqrt(2 * np.sqrt(np.pi) * width)

    drift, tremor = wander(log_uniform(random, 0.008, 0.022), 0.12), wander(random.uniform(4e-4, 2e-3), 0.012)
    closure = _blinks(random, total, per_minute=70 if activity == "blinks" else 20)
    return Motion(
        gaze=np.concatenate(pieces)[:total] + drift + tremor + closure[:, None] * random.normal(0, 0.02, 2),
        head=wander(log_uniform(random, 0.003, 0.03), 0.2) + wander(log_uniform(random, 2e-4, 2e-3), 0.03),
        closure=closure + wander(log_uniform(random, 0.003, 0.025), 0.08, 1)[:, 0],
        dilation=1 + wander(0.05, 0.3, 1)[:, 0],
    )[_LEAD_IN_STEPS:]


def _steps(seconds: float) -> np.ndarray:
    """(N, 1) rising to 1 over that time."""
    count = max(1, round(seconds / STEP_S))
    return np.arange(1, count + 1)[:, None] / count


def _ease(share: np.ndarray) -> np.ndarray:
    """The minimum-jerk path from 0 to 1."""
    return share**3 * (10 - 15 * share + 6 * share**2)


def _movements(random: Generator, activity: Activity) -> Iterator[np.ndarray]:
    """Pieces (N, 2) of the gaze's path, without end: a saccade, then a fixation or a pursuit."""
    reach = _GAZE_RANGE * random.uniform(0.55, 1, 2)
    slowness, direction = random.uniform(0.8, 1.8), random.choice([-1, 1])
    here = random.uniform(-reach, reach)
    while True:
        rest_s = log_uniform(random, 0.12, 0.7)
        if activity == "reading":
            rest_s = random.uniform(0.15, 0.35)
            target = here + np.array([direction * random.uniform(0.05, 0.2), 0])
            if abs(target[0]) > reach[0]:
                target = np.array([-direction * reach[0], here[1] + 0.03 if here[1] < reach[1] else -here[1]])
        elif activity == "pursuit" or random.random() < 0.35:  # a small correction
            target = here + random.normal(0, 0.04, 2)
        elif activity == "saccades":
            target = np.array([-np.sign(here[0]) * random.uniform(0.5, 1), random.normal(0, 0.4)]) * reach
        else:
            target = random.uniform(-reach, reach)
        target = target.clip(-reach, reach)
        yield here + (target - here) * _ease(_steps(slowness * (0.025 + 0.11 * np.hypot(*(target - here)))))
        velocity = np.zeros(2)
        if activity == "pursuit":
            velocity = (random.uniform(-reach, reach) - target) * random.uniform(0.5, 1.4)
        yield target + velocity * rest_s * _steps(rest_s)
        here = target + velocity * rest_s


def _blinks(random: Generator, steps: int, per_minute: float) -> np.ndarray:
    """(N,) closure. A lid falls fast and rises slowly, and some blinks stop half way."""
    closure = np.zeros(steps)
    for start in np.flatnonzero(random.random(steps) < per_minute / 60 * STEP_S):
        fall, hold = _ease(_steps(random.uniform(0.05, 0.11))), _steps(random.lognormal(np.log(0.06), 1))
        rise = (1 - _steps(random.uniform(0.14, 0.3))) ** 2
        depth = 1 if random.random() < 0.8 else random.uniform(0.3, 0.7)
        blink = depth * np.concatenate([fall, np.ones_like(hold), rise])[: steps - start, 0]
        span = closure[start : start + len(blink)]
        np.maximum(span, blink, out=span)
    return closure
