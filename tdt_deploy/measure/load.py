"""What other processes did to a turn, by the scheduler's own account. Only Linux gives one."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Threads:
    """How many of a process's threads were in each state, on average. The others slept."""

    running: float
    waiting: float  # ready to run, on a core that something else held

    @property
    def busy(self) -> float:
        return self.running + self.waiting


class ThreadWatch:
    """Watches this process from now on."""

    def __init__(self) -> None:
        self._waited_s = _waited_s()
        self._ran_s, self._start = time.process_time(), time.perf_counter()

    def threads(self) -> Threads | None:
        seconds, ran_s = time.perf_counter() - self._start, time.process_time() - self._ran_s
        if not (waited_s := _waited_s()):
            return None
        waits_s = (total - self._waited_s.get(thread, 0) for thread, total in waited_s.items())
        return Threads(ran_s / seconds, sum(waits_s) / seconds)


def _waited_s() -> dict[Path, float]:
    """Each thread's time in a run queue so far."""
    waits = {}
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # it has just ended, or the kernel keeps no account
            waits[thread] = int((thread / "schedstat").read_bytes().split()[1]) / 1e9
    return waits
