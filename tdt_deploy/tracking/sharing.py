"""One engine among several callers: threads take turns, and a live state belongs to one stream."""

from dataclasses import dataclass, field
from threading import RLock
from weakref import WeakKeyDictionary

import numpy as np

from tdt_deploy.errors import BadInput
from tdt_deploy.runners.base import Runner


@dataclass
class _Use:
    lock: RLock = field(default_factory=RLock)
    streams: int = 0  # begun so far; the last one has the state


_USES: WeakKeyDictionary[Runner, _Use] = WeakKeyDictionary()


def lock_of(runner: Runner) -> RLock:
    return _USES.setdefault(runner, _Use()).lock


class Stream:
    """Takes over a live engine's state, from zeros."""

    def __init__(self, runner: Runner) -> None:
        with lock_of(runner):
            runner.reset()
            self._runner, self._use = runner, _USES[runner]
            self._number = self._use.streams = self._use.streams + 1

    def check(self) -> None:
        if self._number != self._use.streams:
            raise BadInput(
                f"Another stream has taken over the state of the live engine {self._runner.path}. "
                "Finish one stream before the next begins, or open the engine once for each."
            )

    def logits(self, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with self._use.lock:
            self.check()
            return self._runner.logits(frames)
