"""An engine that costs almost nothing, and whose answers tell which frames it was given."""

from collections import deque
from pathlib import Path

import numpy as np

from tdt_deploy.decoding import decode
from tdt_deploy.runners.base import Runner, RunOptions
from tdt_deploy.runners.signature import POSITIONS, checkpoint_signature
from tdt_deploy.spec import DEFAULT_WINDOW, Variant

MEMORY = DEFAULT_WINDOW + 6  # frames that a live step's state depends on


def brightest(frames):
    """(..., 2): the column and the row of each frame (..., C, 60, 80) that have the largest sum."""
    picture = frames.sum(-3, dtype=np.float32)
    return np.stack([picture.sum(-2).argmax(-1), picture.sum(-1).argmax(-1)], -1).astype(np.float32)


def peaked(xy, height):
    """Logits that are 0 but for `height` at the whole positions `xy` (..., 2)."""
    return [(np.arange(bins) == xy[..., [axis]]) * np.float32(height) for axis, bins in enumerate((80, 60))]


class StandIn(Runner):
    """Answers `brightest`. If live, its confidence depends on each of the last `MEMORY` frames."""

    runtime = "stand-in"

    def __init__(self, window=DEFAULT_WINDOW, batch=1, lookahead=None):
        shape = (window, batch) if lookahead is None else (1, 1)
        super().__init__(Path("stand-in"), checkpoint_signature(Variant(), *shape), RunOptions())
        self.lookahead, self.memory_frames = lookahead, MEMORY
        self.reset()

    def _reset(self):
        self._answers = deque([np.zeros((1, 1, 2), np.float32)] * MEMORY, MEMORY)
        self._cells = deque([0] * MEMORY, MEMORY)

    def _execute(self, frames, outputs):
        xy, height = brightest(frames), 50
        if self.lookahead is not None:
            self._answers.append(xy)
            self._cells.append(np.count_nonzero(frames))
            xy, height = self._answers[-1 - self.lookahead], 50 + sum(self._cells) % 997 / 100
        logits = peaked(xy, height)
        return list(decode(*logits)) if tuple(outputs) == POSITIONS else logits
