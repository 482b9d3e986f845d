"""Pictures of one simulated eye, as a near-eye camera sees it from the front or from below."""

import numpy as np
from numpy.random import Generator

from tdt_deploy import spec
from tdt_deploy.simulator.motion import Motion, log_uniform

CELLS_PER_PX = 2  # a picture has this many cells along each side of a grid pixel
SHAPE = (spec.GRID_HEIGHT * CELLS_PER_PX, spec.GRID_WIDTH * CELLS_PER_PX)


def ramp(distance: np.ndarray, width: float) -> np.ndarray:
    """A blurred edge: 0 well before distance 0, and 1 well past it."""
    return 0.5 + 0.5 * np.tanh(distance * (1 / width))


def _bump(distance: np.ndarray, width: float) -> np.ndarray:
    return 1 / (1 + np.square(np.square(distance * (1 / width))))


class Texture:
    """A sum of plane waves. It moves by any fraction of a cell, and costs one small matrix product."""

    def __init__(self, random: Generator, contrast: float, frequency: float, waves: int = 12) -> None:
        self.x_rate, self.y_rate = random.normal(0, frequency, (2, waves, 1)).astype(np.float32)
        self.phase = random.uniform(0, 2 * np.pi, (waves, 1)).astype(np.float32)
        self.height = contrast * (2 / waves) ** 0.5

    def __call__(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """x (N, 1, W) and y (N, H, 1) to (N, H, W)."""
        across, down = x * self.x_rate + self.phase, y * self.y_rate.T
        rows = np.concatenate([np.cos(down), -np.sin(down)], axis=2) * self.height
        return rows @ np.concatenate([np.cos(across), np.sin(across)], axis=1)


class Eye:
    """Size, place, shape and contrast are drawn at random. Lengths are in half-widths of the eye, y down."""

    def __init__(self, random: Generator, from_below: bool = False) -> None:
        uniform = random.uniform
        self.half_width_px = uniform(16, 27)
        self.centre_px = np.array([random.normal(40.6, 9), random.normal(22, 8)]).clip([18, 10], [62, 46])
        self.blur = uniform(0.35, 1.0) / self.half_width_px

        self.rest = np.array([random.normal(0, 0.07), uniform(-0.22, 0.02)])
        self.iris_radius, self.iris_aspect = uniform(0.3, 0.45), uniform(0.8, 1.05)
        self.pupil_radius = self.iris_radius * uniform(0.25, 0.6)
        self.ball_radius, self.limbus = uniform(0.75, 1.1), self.blur * log_uniform(random, 1, 3.5)
        self.sclera = uniform(0.8, 1.5)
        self.iris = self.sclera * log_uniform(random, 0.15, 0.7)
        self.pupil = self.iris * uniform(0.2, 0.95)
        self.iris_texture = Texture(random, uniform(0, 0.12), 18)
        self.sclera_texture = Texture(random, uniform(0.01, 0.06), 9)
        self.shading = uniform(0, 0.55)

        glints = random.integers(0, 6)
        self.glint_xy = random.normal(0, 0.13, (2, glints, 1)).astype(np.float32)
        self.glint_size = uniform(0.018, 0.05, (2, glints, 1)).astype(np.float32)
        self.glint_light, self.glint_follow = log_uniform(random, 0.2, 2), uniform(0.35, 0.8)

        self.upper, self.lower = uniform(0.28, 0.56), uniform(0.05, 0.4)
        self.tilt, self.skew = random.normal(0, 0.09), uniform(-0.35, 0.35)
        self.lid_follow, self.lid_bulge = uniform(0.4, 1), uniform(0, 0.12)
        self.lid_sway = random.normal(0, 0.08)
        self.lash_length, self.lash_shade = uniform(0.04, 0.16), uniform(0.2, 0.8)
        self.lashes = Texture(random, uniform(0.05, 0.35), 30)
        self.lower_shade = uniform(-0.2, 0.45)
        self.crease_gap, self.crease_width = uniform(0.14, 0.38), uniform(0.03, 0.08)
        self.crease_shade, self.crease_follow = uniform(0, 0.45), uniform(0.15, 0.55)
        self.skin = uniform(0.55, 1.2)
        self.lid_texture = Texture(random, log_uniform(random, 0.005, 0.05), 14)

        if from_below:  # the pupil lies by the upper lid, with the glints and most of the iris under it
            self.lower = uniform(-0.05, 0.25)
            self.rest[1] = -self.upper * uniform(0.45, 0.9)
            self.glint_xy[1] += uniform(0.05, 0.25)

        y_px, x_px = ((np.arange(size, dtype=np.float32) + 0.5) / CELLS_PER_PX for size in SHAPE)
        self.x = ((x_px - self.centre_px[0]) / self.half_width_px).astype(np.float32)
        self.y = ((y_px - self.centre_px[1]) / self.half_width_px).astype(np.float32)
        self.rows = slice(*np.searchsorted(self.y, [-1.25, 0.75]))
        self.columns = slice(*np.searchsorted(self.x, [-1.3, 1.3]))
        self.face_slope = self._face_slope(random)

    def pupil_px(self, motion: Motion) -> np.ndarray:
        """(N, 2) the pupil's centre on the grid."""
        return self.centre_px + self.half_width_px * (self.rest + motion.gaze + motion.head)

    def render(self, motion: Motion) -> np.ndarray:
        """(N, *SHAPE) log intensity, up to a constant in each cell."""
        head, gaze = (values.astype(np.float32).T[..., None, None] for values in (motion.head, motion.gaze))
        closure, dilation = (v.astype(np.float32)[:, None, None] for v in (motion.closure, motion.dilation))
        x, y = self.x[self.columns] - head[0], self.y[self.rows, None] - head[1]
        light = self._lids(self._ball(x, y, gaze, dilation), x, y, gaze, closure)
        # The head moves so little that the rest of the face changes by its slope.
        picture = (head[..., 0, 0].T @ self.face_slope).reshape(-1, *SHAPE)
        picture[:, self.rows, self.columns] += np.log(np.maximum(light, 0) + 0.04)
        return picture

    def _face_slope(self, random: Generator) -> np.ndarray:
        """(2, cells): how skin, brow, nose and the headset's rim change as the head moves in x and y."""
        x, y = self.x[None, None], self.y[None, :, None]
        patches = np.exp(Texture(random, 0.8, 1.3)(x, y)).clip(max=4)
        face = patches * Texture(random, log_uniform(random, 0.004, 0.04), 20, waves=48)(x, y)
        for _ in range(random.integers(0, 4)):
            radius = np.hypot(x - random.normal(0, 0.2), (y - random.normal(0, 0.2)) * random.uniform(0.3, 1))
            side = ramp(x * random.normal() + y * random.normal(0, 0.5) - 0.8, 0.3)
            face += random.normal(0, 0.7) * side * ramp(radius - random.uniform(1.2, 2.4), 2 * self.blur)
        down, across = np.gradient(face[0], 1 / CELLS_PER_PX / self.half_width_px)
        return -np.stack([across.ravel(), down.ravel()]).astype(np.float32)

    def _ball(self, x: np.ndarray, y: np.ndarray, gaze: np.ndarray, dilation: np.ndarray) -> np.ndarray:
        """Sclera, iris, pupil and glints."""
        rest_x, rest_y = self.rest.tolist()
        dx, dy = x - rest_x - gaze[0], y - rest_y - gaze[1]
        # A disc that turns away from the camera narrows.
        narrow = 1 - np.square(gaze / self.ball_radius).clip(max=0.7)
        radius = np.sqrt(dx**2 / narrow[0] + dy**2 / (narrow[1] * self.iris_aspect**2))
        iris = self.iris * (1 + self.iris_texture(dx, dy))
        iris += (self.pupil - iris) * ramp(self.pupil_radius * dilation - radius, self.blur)
        light = (1 + self.sclera_texture(dx, dy)) * (self.sclera * (1 - self.shading * (x**2).clip(max=1)))
        light += (iris - light) * ramp(self.iris_radius - radius, self.limbus)
        slip = gaze * (1 - self.glint_follow)
        across = _bump((dx + slip[0] - self.glint_xy[0]) / self.glint_size[0], 1)
        down = _bump((dy + slip[1] - self.glint_xy[1].T) / self.glint_size[1].T, 1)
        return light + (self.glint_light * down) @ across

    def _lids(
        self, light: np.ndarray, x: np.ndarray, y: np.ndarray, gaze: np.ndarray, closure: np.ndarray
    ) -> np.ndarray:
        """Cover the ball with lids, lashes and a crease, all of which follow the gaze up and down."""
        arch = (1 - x**2).clip(min=0) * (1 + self.skew * x)
        extent = ramp(0.95 - abs(x), 0.15)
        bulge = self.lid_bulge * _bump(x - gaze[0], 0.45)  # the cornea lifts the lid
        lower = self.tilt * x + arch * (self.lower + 0.3 * self.lid_follow * gaze[1] - 0.06 * closure)
        resting = self.tilt * x - arch * self.upper
        upper = resting + arch * (self.lid_follow * gaze[1] + self.lid_sway * gaze[0] - bulge)
        upper = upper + (lower - upper) * closure
        crease = resting + self.crease_follow * (upper - resting) - self.crease_gap * (1 - 0.4 * x**2)
        fall = (upper - resting)[:, :, [upper.shape[2] // 2]]

        below_upper, below_lower = y - upper, y - lower
        skin = 1 + self.lid_texture(x, y - 0.6 * fall) * (arch * _bump(y + 0.35, 0.45))
        skin *= self.skin - (self.skin * self.crease_shade * extent) * _bump(y - crease, self.crease_width)
        opening = ramp(np.minimum(below_upper, -below_lower), self.blur) * (4 * arch).clip(max=1)
        light = skin + (light - skin) * opening
        light *= 1 - (self.lower_shade * extent) * _bump(below_lower - 0.04, 0.04)
        # Lashes point up from an open lid and down from a shut one.
        lashes = _bump(below_upper + self.lash_length * (0.6 - 1.4 * closure), self.lash_length)
        return light * (1 - lashes * (self.lash_shade * extent) * (1 + self.lashes(x, 0.3 * (y - fall))))
