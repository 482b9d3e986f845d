"""An engine in a fresh process of its own, driven from this one.

Its load time and memory are then its alone, and the process may belong to another installation.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import msgspec
import numpy as np

from tdt_deploy.dataset import Data
from tdt_deploy.errors import BadInput, TdtError, Unavailable, flag
from tdt_deploy.files import PathLike
from tdt_deploy.manifest import RecordingId
from tdt_deploy.measure.results import Paced, Profile, Setup
from tdt_deploy.measure.timing import Turn
from tdt_deploy.runners.base import RunOptions
from tdt_deploy.runners.open import kind_of, split_engine
from tdt_deploy.spec import CheckpointOptions, Progress, no_progress
from tdt_deploy.storage import changed_fields
from tdt_deploy.tracking.tracker import Track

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
    # The fields of `RunOptions` and `Data` that it has. The first release does not say, and has these.
    options: tuple[str, ...] = (
        *("without", "ignore_unknown", "window", "batch", "device", "threads"),
        *("path", "split", "sensor", "crop", "stretch", "time_unit", "label_units"),
    )
    paired_turns: bool = False  # whether it answers `paired_turn`


@dataclass(frozen=True, kw_only=True)
class Loaded(Setup):
    load_s: float
    calibrated_on: tuple[RecordingId, ...]
    source: str | None = None  # the same for a checkpoint and its exports with the same blocks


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

    @cached_property
    def installation(self) -> Installation:
        found = self._ask("installation", Installation)
        if found.protocol != PROTOCOL:
            raise Unavailable(
                f"The tdt-deploy of {self._python} is too far from this one to be measured beside it "
                f"(protocol {found.protocol}, not {PROTOCOL}). Choose a closer base."
            )
        return found

    def load(self, options: RunOptions) -> Loaded:
        return self._ask("load", Loaded, engine=self.engine, options=self._sendable(options))

    def warm_up(self, data: Data | None) -> float | None:
        """Get ready for turns on `data`, or on made-up events. Returns the peak memory in MiB."""
        return self._ask("warm_up", float, data=data and self._sendable(data)) or None

    def turn(self, seconds: float) -> Turn:
        return self._ask("turn", Turn, seconds=seconds)

    def paired_turn(self, seconds: float) -> Turn:
        """With no untimed call first. Both sides of a comparison are as cold, and more turns stay calm."""
        return self._ask("turn", Turn, seconds=seconds, warm=True)

    def notes(self) -> list[str]:
        """The runner's. Some arise only once it has run."""
        return self._ask("notes", list[str])

    def track(self, data: Data, progress: Progress = no_progress) -> list[np.ndarray]:
        """The network's own positions (N, 2) for each recording, which every release can give."""
        tracks = self._ask("track", list[list[float]], progress, data=self._sendable(data))
        return [np.reshape(xy, (-1, 2)) for xy in tracks]

    def track_fully(self, data: Data, progress: Progress = no_progress) -> list[Track]:
        tracks = self._ask("track_fully", list[dict[str, list[Any]]], progress, data=self._sendable(data))
        return [Track(**{name: np.array(column) for name, column in track.items()}) for track in tracks]

    def replay(self, data: Data, progress: Progress = no_progress) -> Paced:
        return self._ask("replay", Paced, progress, data=self._sendable(data))

    def profile(self, data: Data | None) -> list[Profile]:
        """One, or none if the runtime has no profiler. After it, the engine is of no use for timing."""
        return self._ask("profile", list[Profile], data=data and self._sendable(data))

    def _sendable(self, record: RunOptions | Data) -> dict[str, Any]:
        """Only what is not at its default, since the other installation may have fewer fields."""
        changed, known = changed_fields(record), self.installation.options
        if unknown := [name for name in changed if name not in known]:
            raise BadInput(
                f"The tdt-deploy of {self._python} has no {flag(unknown[0])}. Leave it out, or choose a "
                "newer base."
            )
        return changed

    def _ask(self, request: str, kind: type[T], progress: Progress = no_progress, **arguments: object) -> T:
        with suppress(OSError):  # a process that has died is reported below, with its last words
            self._process.stdin.write(encode([request, arguments]))
            self._process.stdin.flush()
        with suppress(json.JSONDecodeError, UnicodeDecodeError):
            for line in self._process.stdout:
                match json.loads(line):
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


def encode(message: object) -> bytes:
    """One line. Unlike msgspec's, this JSON carries file names that are not UTF-8."""
    return json.dumps(msgspec.to_builtins(message, enc_hook=os.fspath)).encode() + b"\n"


def load_engines(
    processes: Sequence[EngineProcess], options: RunOptions, together: bool = False
) -> list[Loaded]:
    """Checkpoints load last, to take the shape of the first engine that has one.

    The device, and how to read a checkpoint, are theirs alone. With no checkpoint, every engine must use
    that device. Loading `together` is quicker, and spoils the load times.
    """
    shapeless = [p for p in processes if kind_of(split_engine(p.engine)[1]) == "checkpoint"]

    def load(group: list[EngineProcess], options: RunOptions) -> dict[EngineProcess, Loaded]:
        if not together:
            return {process: process.load(options) for process in group}
        with ThreadPoolExecutor() as pool:
            return dict(zip(group, pool.map(lambda process: process.load(options), group), strict=True))

    if not shapeless:
        options.refuse_checkpoint_options()
    shaped = [process for process in processes if process not in shapeless]
    loaded = load(
        shaped, replace(options, device=None, **vars(CheckpointOptions())) if shapeless else options
    )
    for name in () if shapeless else ("window", "batch"):
        if getattr(options, name) not in (None, *(getattr(engine, name) for engine in loaded.values())):
            raise BadInput(
                f"Every engine keeps the shape that it was exported with, and none has that {name}. "
                f"Leave out --{name}, or export one with it."
            )
    if first := next((engine for engine in loaded.values() if not engine.live), None):
        options = replace(options, window=options.window or first.window, batch=options.batch or first.batch)
    loaded |= load(shapeless, options)
    return [loaded[process] for process in processes]
