"""What a camera sees with no eye before it: a room that pans, things that pass, lights that flicker."""

import numpy as np
from numpy.random import Generator
from scipy.ndimage import gaussian_filter1d

from tdt_deploy.simulator.camera import Camera
from tdt_deploy.simulator.eye import SHAPE, Texture, ramp
from tdt_deploy.simulator.motion import STEP_S, log_uniform


def scene_events(random: Generator, steps: int) -> np.ndarray:
    """The events of one random scene. Lengths are in heights of the picture."""
    y, x = (np.arange(size, dtype=np.float32) / SHAPE[0] for size in SHAPE)
    y = y[:, None]

    def path(size: float) -> np.ndarray:
        """(2, steps + 1, 1, 1): a smooth walk about 0."""
        width = log_uniform(random, 0.08, 0.5) / STEP_S
        walk = gaussian_filter1d(random.standard_normal((2, steps + 1)), width, mode="wrap")
        return (walk * size * 2 * np.sqrt(width)).astype(np.float32)[..., None, None]

    def surface(offset: np.ndarray) -> np.ndarray:
        """Patches with sharp edges, often drawn out along one axis."""
        across, down = (log_uniform(random, 0.15, 1) for _ in range(2))
        waves = Texture(random, 1, log_uniform(random, 4, 40))(
            (x - offset[0]) * across, (y - offset[1]) * down
        )
        return log_uniform(random, 0.15, 1.5) * ramp(
            waves - random.uniform(0, 1.5), log_uniform(random, 0.05, 1)
        )

    panning = random.random() < 0.5
    pictures = surface(path(log_uniform(random, 0.02, 0.4) if panning else 0))
    for _ in range(random.integers(0 if panning else 1, 4)):
        offset = path(log_uniform(random, 0.03, 0.4))
        centre, radii = random.uniform(0, (1.33, 1)).tolist(), random.uniform((0.08, 0.25), 0.6).tolist()
        radius = np.hypot((x - offset[0] - centre[0]) / radii[0], (y - offset[1] - centre[1]) / radii[1])
        pictures += (random.normal(0, 0.7) + surface(offset) - pictures) * ramp(1 - radius, 0.03)
    if random.random() < 0.2:
        phase = np.arange(steps + 1, dtype=np.float32)[:, None, None] * random.uniform(0.1, 3)
        pictures += 0.3 * np.sin(phase) * surface(path(0))
    return Camera(random, pictures[:1]).events(pictures[1:])
