"""A live engine's state belongs to one stream at a time."""

import numpy as np

from tdt_deploy.errors import BadInput
from tdt_deploy.runners.base import Runner


class Stream:
    """Takes over a live engine's state, from zeros."""

    def __init__(self, runner: Runner) -> None:
        with runner.lock:
            runner.reset()
            runner.streams += 1
            self._runner, self._number = runner, runner.streams

    def check(self) -> None:
        if self._number != self._runner.streams:
            raise BadInput(
                f"Another stream has taken over the state of the live engine {self._runner.path}. "
                "Finish one stream before the next begins, or open the engine once for each."
            )

    def logits(self, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with self._runner.lock:
            self.check()
            return self._runner.logits(frames)
