"""An engine in a fresh process of its own, driven from this one.

Its load time and memory are then its alone, and the process may belong to another installation.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import msgspec
import numpy as np

from tdt_deploy.dataset import Data
from tdt_deploy.errors import BadInput, TdtError, Unavailable
from tdt_deploy.files import PathLike
from tdt_deploy.manifest import RecordingId
from tdt_deploy.measure.results import Paced, Setup
from tdt_deploy.measure.timing import Turn
from tdt_deploy.runners.base import RunOptions
from tdt_deploy.runners.open import kind_of, split_engine
from tdt_deploy.spec import MAX_THREADS, Progress, no_progress

T = TypeVar("T")

# Two releases talk through this protocol: add to it freely, and raise the number for any other change.
PROTOCOL = 1
# Python puts the working folder first on its path, where a checkout would hide another installation. The
# arguments take its place: our own path for our own interpreter, and nothing for another.
_START = "import sys; sys.path[:1] = sys.argv[1:]; from tdt_deploy.measure.worker import serve; serve()"
_EXIT_TIMEOUT_S = 5


@dataclass(frozen=True)
class Installation:
    protocol: int
    package: str  # the folder that its code is in
    versions: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class Loaded(Setup):
    load_s: float
    calibrated_on: tuple[RecordingId, ...]


class EngineProcess:
    """Each method is answered by the one of the same name in `worker.Worker`."""

    def __init__(self, engine: PathLike, python: PathLike | None = None) -> None:
        self.engine, self._python = str(engine), str(python or sys.executable)
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._process: Any = subprocess.Popen(
                [self._python, "-c", _START, *([] if python else map(str, sys.path))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=environment,
            )
        except OSError as error:
            self._log.close()
            raise BadInput(f"Cannot start {python}: {error.strerror}. Give a Python interpreter.") from error

    def installation(self) -> Installation:
        found = self._ask("installation", Installation)
        if found.protocol != PROTOCOL:
            raise Unavailable(
                f"The tdt-deploy of {self._python} is too far from this one to be measured beside it "
                f"(protocol {found.protocol}, not {PROTOCOL}). Choose a closer base."
            )
        return found

    def load(self, options: RunOptions) -> Loaded:
        return self._ask("load", Loaded, engine=self.engine, options=options)

    def warm_up(self, data: Data | None) -> float | None:
        """Get ready for turns on `data`, or on made-up events. Returns the peak memory in MiB."""
        return self._ask("warm_up", float, data=data) or None

    def turn(self, seconds: float) -> Turn:
        return self._ask("turn", Turn, seconds=seconds)

    def notes(self) -> list[str]:
        """The runner's. Some arise only once it has run."""
        return self._ask("notes", list[str])

    def track(self, data: Data, progress: Progress = no_progress) -> list[np.ndarray]:
        """Positions (N, 2) for each recording."""
        return [np.reshape(xy, (-1, 2)) for xy in self._ask("track", list[list[float]], progress, data=data)]

    def replay(self, data: Data, progress: Progress = no_progress) -> Paced:
        return self._ask("replay", Paced, progress, data=data)

    def _ask(self, request: str, kind: type[T], progress: Progress = no_progress, **arguments: object) -> T:
        with suppress(OSError):  # a process that has died is reported below, with its last words
            self._process.stdin.write(msgspec.json.encode([request, arguments], enc_hook=os.fspath) + b"\n")
            self._process.stdin.flush()
        with suppress(msgspec.DecodeError):
            for line in self._process.stdout:
                match msgspec.json.decode(line):
                    case ["progress", [label, done, total]]:
                        progress(label, done, total)
                    case ["error", [exit_code, message]]:
                        raise next(e for e in TdtError.__subclasses__() if e.exit_code == exit_code)(message)
                    case ["result", result]:
                        return msgspec.convert(result, kind)
        self._stop()
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        cause = lines[-1].rstrip(".") if lines else f"exit code {self._process.returncode}"
        raise Unavailable(
            f"The process that runs {self.engine} stopped: {cause}. Check that tdt-deploy works in "
            f"{self._python}, and that the machine has memory to spare."
        )

    def _stop(self) -> None:
        with suppress(OSError, subprocess.TimeoutExpired):
            self._process.stdin.close()
            self._process.wait(_EXIT_TIMEOUT_S)
        self._process.kill()
        self._process.wait()

    def __enter__(self) -> "EngineProcess":
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        if failure:  # it may be deep in a long request
            self._process.kill()
        self._stop()
        self._process.stdout.close()
        self._log.close()


def check_options(options: RunOptions) -> RunOptions:
    for name in ("window", "batch", "threads"):
        if (value := getattr(options, name)) is not None and value < 1:
            raise BadInput(f"--{name} is {value}. Give 1 or more.")
    if (options.threads or 0) > MAX_THREADS:
        raise BadInput(f"--threads is {options.threads}, past the limit of {MAX_THREADS}.")
    return options


def load_engines(
    processes: Sequence[EngineProcess], options: RunOptions, together: bool = False
) -> list[Loaded]:
    """Checkpoints load last, to take the shape of the first engine that has one.

    The device is theirs alone. With no checkpoint, it is one that every engine must use.
    Loading `together` is quicker, and spoils the load times.
    """
    for process in processes:
        process.installation()
    shapeless = [p for p in processes if kind_of(split_engine(p.engine)[1]) == "checkpoint"]

    def load(group: list[EngineProcess], options: RunOptions) -> dict[EngineProcess, Loaded]:
        if not together:
            return {process: process.load(options) for process in group}
        with ThreadPoolExecutor() as pool:
            return dict(zip(group, pool.map(lambda process: process.load(options), group), strict=True))

    shaped = [process for process in processes if process not in shapeless]
    loaded = load(shaped, replace(options, device=None) if shapeless else options)
    if first := next((engine for engine in loaded.values() if not engine.live), None):
        options = replace(options, window=options.window or first.window, batch=options.batch or first.batch)
    loaded |= load(shapeless, options)
    return [loaded[process] for process in processes]
