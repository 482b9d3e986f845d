"""Change a window and its labels together."""

import numpy as np
from numpy.random import Generator

from tdt_deploy import spec
from tdt_deploy.training.recipe import Augment

_SIZE = np.array([spec.GRID_WIDTH, spec.GRID_HEIGHT])
_MOST_HOT_PIXELS = 20
_CELL_CENTRES = np.indices((spec.GRID_HEIGHT, spec.GRID_WIDTH))[::-1].reshape(2, -1).T + 0.5  # x, y


def augment(
    frames: np.ndarray, xy: np.ndarray, how: Augment, random: Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Frames (T, C, 60, 80) and labels (T, 2). A label that leaves the grid becomes NaN."""
    angle = np.radians(random.uniform(-how.rotate_deg, how.rotate_deg))
    mirror = np.where((random.random(2) < 0.5) & [how.mirror_x, how.mirror_y], -1, 1)
    matrix = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]) * mirror
    matrix *= 1 + random.uniform(-how.zoom, how.zoom)
    offset = _SIZE / 2 - _SIZE / 2 @ matrix + random.uniform(-how.shift_px, how.shift_px, 2)

    # The nearest cell, since a binary map's codes cannot be blended.
    source = np.floor((_CELL_CENTRES - offset) @ np.linalg.inv(matrix)).astype(np.intp)
    cells = frames.reshape(-1, len(source)).take(source @ [1, spec.GRID_WIDTH], axis=1, mode="clip")
    cells *= _on_grid(source)
    if how.thin and random.random() < 0.5:
        active = np.flatnonzero(cells != 0)
        cells.put(active[random.random(len(active)) < random.uniform(0, how.thin)], 0)
    if how.pause and random.random() < how.pause:
        cells, xy = _paused(cells.reshape(frames.shape), xy, random)
    if how.noise and random.random() < 0.5:
        _add_noise(cells.reshape(len(frames), -1), how.noise, random)
    moved = xy @ matrix + offset
    return cells.reshape(frames.shape), np.where(_on_grid(moved)[:, None], moved, np.nan)


def _paused(frames: np.ndarray, xy: np.ndarray, random: Generator) -> tuple[np.ndarray, np.ndarray]:
    """Empty frames go in, and push the last ones out. A label is the position as its frame begins."""
    count = len(frames)
    start, length = 1 + int(random.uniform(0, 0.7 * (count - 1))), int(random.uniform(0, 0.8 * count))
    order = np.arange(count) - (np.arange(count) - start).clip(0, length)
    frames = frames[order]
    frames[start : start + length] = 0
    return frames, xy[order]


def _add_noise(cells: np.ndarray, most: float, random: Generator) -> None:
    """To (T, cells), in place. A stray event sets one of a code's four bits, and a hot pixel any of them."""
    scale = 1 if cells.dtype == np.uint8 else spec.CODE_SCALE
    stray = random.integers(cells.size, size=int(most * random.random() ** 2 * cells.size))
    cells.put(stray, np.maximum(cells.take(stray), (1 << random.integers(4, size=len(stray))) / scale))
    hot = random.integers(cells.shape[1], size=random.integers(_MOST_HOT_PIXELS + 1))
    cells[:, hot] = random.integers(spec.CODE_SCALE + 1, size=(len(cells), len(hot))) / scale


def _on_grid(xy: np.ndarray) -> np.ndarray:
    x, y = xy.T
    return (x >= 0) & (x < spec.GRID_WIDTH) & (y >= 0) & (y < spec.GRID_HEIGHT)
