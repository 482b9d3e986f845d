"""The far side of `process.EngineProcess`: one engine, answering JSON lines until its input ends."""

import json
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import msgspec

from tdt_deploy.dataset import Data
from tdt_deploy.errors import explain
from tdt_deploy.measure import timing
from tdt_deploy.measure.environment import installed_versions, peak_memory_mib
from tdt_deploy.measure.paced import replay_recordings
from tdt_deploy.measure.process import PROTOCOL, Installation, Loaded, encode
from tdt_deploy.measure.profile import profile_engine
from tdt_deploy.measure.results import Paced, Profile, Setup
from tdt_deploy.measure.workload import workload
from tdt_deploy.runners.base import Runner, RunOptions
from tdt_deploy.runners.open import open_runner
from tdt_deploy.spec import Progress
from tdt_deploy.tracking.tracker import Track, Tracker


class Worker:
    runner: Runner

    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def installation(self) -> Installation:
        options = tuple(field.name for field in (*fields(RunOptions), *fields(Data)))
        return Installation(PROTOCOL, str(Path(__file__).parents[1]), installed_versions(), options, True)

    def load(self, engine: str, options: dict[str, Any]) -> Loaded:
        start = time.perf_counter()
        runner = self.runner = open_runner(engine, msgspec.convert(options, RunOptions))
        load_s = time.perf_counter() - start
        self._work = workload(runner, None)
        manifest, origin = runner.manifest, runner.origin
        calibration = manifest.calibration if manifest else None
        return Loaded(
            **{field.name: getattr(runner, field.name) for field in fields(Setup) if field.name != "engine"},
            engine=engine,
            load_s=round(load_s, 4),
            calibrated_on=calibration.recordings if calibration else (),
            source=f"{origin.sha256} {origin.weights} {runner.variant}" if origin else None,
        )

    def warm_up(self, data: dict[str, Any] | None) -> float:
        self.turn(timing.WARM_UP_S)
        peak_mib = peak_memory_mib() or 0.0  # before any recording is read, so that it is the engine's own
        if data:
            self._work = workload(self.runner, _data(data))
        return peak_mib

    def turn(self, seconds: float, warm: bool = False) -> timing.Turn:
        return timing.take_turn(self._work.call, seconds, self._work.after, warm)

    def notes(self) -> list[str]:
        return self.runner.notes

    def track(self, data: dict[str, Any]) -> list[list[float]]:
        return [track.network_xy.ravel().tolist() for track in self._tracks(data)]

    def track_fully(self, data: dict[str, Any]) -> list[dict[str, list[Any]]]:
        return [
            {name: column.tolist() for name, column in vars(track).items()} for track in self._tracks(data)
        ]

    def _tracks(self, data: dict[str, Any]) -> Iterator[Track]:
        recordings = _data(data).recordings()
        total, done = sum(recording.frame_count for recording in recordings), 0
        for stream in Tracker(self.runner).streams(recordings):
            parts = []
            for part in stream:
                parts.append(part)
                done += len(part)
                self._progress(f"Tracking with {self.runner.path.name}", done, total)
            yield Track.join(parts)
        timing.wait_until_idle()

    def replay(self, data: dict[str, Any]) -> Paced:
        return replay_recordings(self.runner, _data(data).recordings(), self._progress)

    def profile(self, data: dict[str, Any] | None) -> list[Profile]:
        found = profile_engine(self.runner, workload(self.runner, _data(data) if data else None))
        timing.wait_until_idle()
        return [found] if found else []


def _data(given: dict[str, Any]) -> Data:
    tupled: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in given.items()
    }
    return Data(**tupled)


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears it too, and ends this process
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a runtime prints must not land among the replies

    def send(kind: str, content: object) -> None:
        replies.write(encode([kind, content]))
        replies.flush()

    worker = Worker(lambda *step: send("progress", step))
    for line in sys.stdin.buffer:
        request, arguments = json.loads(line)
        answer: Callable[..., object] = getattr(worker, request)
        try:
            send("result", answer(**arguments))
        except Exception as error:
            if not (ours := explain(error)):
                raise
            send("error", [ours.exit_code, str(ours)])
    if hasattr(worker, "runner"):
        worker.runner.close()
    os._exit(0)  # tearing the runtimes down takes longer than a pair of turns
