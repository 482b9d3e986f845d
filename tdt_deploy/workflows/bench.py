"""`bench`: the latency and accuracy of several engines, side by side."""

import math
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from tdt_deploy import defaults
from tdt_deploy.dataset import Data, as_data
from tdt_deploy.errors import BadInput, flag
from tdt_deploy.files import PathLike, write_atomic
from tdt_deploy.measure.budget import check_budget, lacking_for, read_budget
from tdt_deploy.measure.environment import describe_environment
from tdt_deploy.measure.process import EngineProcess, load_engines
from tdt_deploy.measure.results import EngineResult, Results
from tdt_deploy.measure.scoring import Truths
from tdt_deploy.measure.session import Schedule, engine_result, measure_engines
from tdt_deploy.measure.timing import MAX_SECONDS
from tdt_deploy.measure.uncertainty import speedup_interval
from tdt_deploy.outputs import BENCHMARK_JSON, REPORT, RESULTS, SUMMARY, check_outputs
from tdt_deploy.report import summary
from tdt_deploy.runners.base import RunOptions
from tdt_deploy.runners.open import engine_files, kind_of, split_engine
from tdt_deploy.spec import CheckpointOptions, Progress, no_progress
from tdt_deploy.storage import changed_fields, from_table, write_json
from tdt_deploy.tracking.replay import check_replayable
from tdt_deploy.workflows.bench_notes import run_notes

MAX_ENGINES = 26
MAX_PROCESSES = 100
MAX_WORST_FRAMES = 50


def bench(
    engines: Sequence[PathLike] | PathLike,
    *,
    data: PathLike | Data | None = None,
    seconds: float = defaults.TIMING_S,
    processes: int = defaults.BENCH_PROCESSES,
    paced: bool = False,
    profile: bool = False,
    lookahead: Sequence[int] = (),
    budget: PathLike | None = None,
    json: PathLike | None = None,
    html: PathLike | None = None,
    worst_frames: int = 0,
    markdown: PathLike | None = None,
    benchmark_json: PathLike | None = None,
    progress: Progress = no_progress,
    **keywords: Any,
) -> Results:
    """Time each engine for `seconds`, spread over `processes` fresh processes, and score it on `data`.

    The first engine is the reference for speed-ups and drift. If it is a checkpoint, each `lookahead` adds
    its live form in fp32. `json`, `html`, `markdown` and `benchmark_json` are files to write. A broken
    budget raises nothing: see `Results.broken`. The other `keywords` are the fields of `RunOptions`.
    """
    given = [
        os.fspath(engine) for engine in ([engines] if isinstance(engines, str | os.PathLike) else engines)
    ]
    names = given + [f"{name} live +{frames}" for name in given[:1] for frames in lookahead]
    data = None if data is None else as_data(data)
    options = from_table(keywords, RunOptions, "bench")
    _check_ranges(len(names), seconds, processes, worst_frames)
    if paced and data is None:
        raise BadInput("--paced replays a recording. Give one with --data.")
    if lookahead and kind_of(split_engine(given[0])[1]) != "checkpoint":
        raise BadInput(
            f"--lookahead exports live forms of the first engine, and {given[0]} is not a checkpoint."
        )
    check_outputs(
        [(json, RESULTS), (html, REPORT), (markdown, SUMMARY), (benchmark_json, BENCHMARK_JSON)],
        [
            budget,
            *(path for engine in given for path in engine_files(engine)),
            *(data.files() if data else []),
        ],
    )
    truths = Truths.read(data) if data else None
    for recording in truths.recordings if truths and paced else ():
        check_replayable(recording)
    if worst_frames and not (html and truths):
        raise BadInput("--worst-frames adds frames to the report, so it needs --html and --data.")
    limits = None
    if budget is not None:
        movements = [one for one in truths.movements if one] if truths else None
        limits = read_budget(budget, names, lacking_for(movements, paced))
    schedule = Schedule(seconds, processes, paced, profile)
    flags = vars(schedule) | {"lookahead": ",".join(map(str, lookahead))}
    command = _command(
        given, data, vars(options) | flags | {"budget": budget, "html": html, "worst_frames": worst_frames}
    )

    with tempfile.TemporaryDirectory() as scratch:
        paths = given + _export_live(given, lookahead, options, Path(scratch), progress)
        measured = measure_engines(paths, options, truths, schedule, progress)
        found = [
            engine_result(name, own, measured[0], truths) for name, own in zip(names, measured, strict=True)
        ]
        results = Results(
            command=command,
            environment=describe_environment(),
            recordings=truths.fingerprints() if truths else {},
            notes=[*(truths.notes() if truths else []), *run_notes(found, options, schedule)],
            results=[_with_speedup(result, found[0]) for result in found],
        )
        if limits:
            results = replace(results, budget=check_budget(limits, results))
        if json:
            write_json(json, results)
        if benchmark_json:
            write_json(benchmark_json, summary.benchmark_entries(results))
        if markdown:
            write_atomic(markdown, summary.bench_markdown(results))
        if html:
            from tdt_deploy.measure import worst
            from tdt_deploy.report.page import render_report  # matplotlib is slow to import

            progress("Drawing the report", 0, None)
            pictured = worst.worst_frames(measured, truths, worst_frames) if truths and worst_frames else []
            write_atomic(html, render_report(results, truths, measured, pictured))
    return results


def _with_speedup(result: EngineResult, first: EngineResult) -> EngineResult:
    interval = None if result is first else speedup_interval(result, first)
    return replace(result, speedup=result.speedup_over(first), speedup_interval=interval)


def _export_live(
    engines: Sequence[str], lookaheads: Sequence[int], options: RunOptions, folder: Path, progress: Progress
) -> list[str]:
    """Live forms of the first engine, which look back over the window that it is measured at."""
    if not lookaheads:
        return []
    from tdt_deploy.workflows.export import export  # it imports torch

    window = options.window
    if window is None and len(engines) > 1:
        with ExitStack() as stack:
            window = load_engines([stack.enter_context(EngineProcess(e)) for e in engines], options)[0].window
    reading = {field.name: getattr(options, field.name) for field in fields(CheckpointOptions)}
    checkpoint, paths = split_engine(engines[0])[1], [str(folder / f"live+{n}.onnx") for n in lookaheads]
    for frames, path in zip(lookaheads, paths, strict=True):  # bench measures their drift itself
        export(
            checkpoint,
            path,
            live=True,
            lookahead=frames,
            window=window,
            max_drift=math.inf,
            progress=progress,
            **reading,
        )
    return paths


def _check_ranges(engines: int, seconds: float, processes: int, worst_frames: int) -> None:
    for what, value, low, high in (
        ("The number of engines", engines, 1, MAX_ENGINES),
        ("--seconds", seconds, 0.001, MAX_SECONDS),
        ("--processes", processes, 1, MAX_PROCESSES),
        ("--worst-frames", worst_frames, 0, MAX_WORST_FRAMES),
    ):
        if not low <= value <= high:
            raise BadInput(f"{what} is {value:g}, outside the limits, {low} to {high}.")


def _command(engines: Sequence[str], data: Data | None, flags: dict[str, object]) -> str:
    """The command that repeats a run, whether that was started from the shell or from Python."""
    if data:
        as_flags = {
            "sensor": data.sensor and "{}x{}".format(*data.sensor),
            "crop": data.crop and "{2}x{3}+{0}+{1}".format(*data.crop),
        }
        described = changed_fields(data) | as_flags
        flags = {"data": described.pop("path"), **described, **flags}
    words = ["tdt-deploy", "bench", *(word for engine in engines for word in ("--engine", engine))]
    for name, value in flags.items():
        for each in filter(None, value if isinstance(value, tuple) else [value]):
            words += [flag(name)] if each is True else [flag(name), str(each)]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
