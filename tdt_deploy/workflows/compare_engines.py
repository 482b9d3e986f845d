"""Two engines, measured now in fresh pairs of processes until the verdict is firm."""

import time
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from tdt_deploy.files import PathLike
from tdt_deploy.measure.process import EngineProcess, Loaded, load_engines
from tdt_deploy.measure.scoring import Truths
from tdt_deploy.measure.timing import interleave, samples_of
from tdt_deploy.measure.verdict import (
    FEWEST_PROCESSES,
    Finding,
    Side,
    Tolerance,
    judge,
    log_ratio,
    other_shapes,
    paired_ratio,
    version_notes,
)
from tdt_deploy.runners.base import RunOptions
from tdt_deploy.spec import Progress

PAIR_S = 1.2  # of timing, for each pair of processes


def compare_engines(
    base: PathLike,
    new: PathLike,
    base_python: PathLike | None,
    options: RunOptions,
    truths: Truths | None,
    tolerance: Tolerance,
    seconds: float,
    progress: Progress,
) -> tuple[Finding, list[str]]:
    sides = [Side(str(base)), Side(str(new))]
    samples_ms: tuple[list[float], list[float]] = ([], [])
    log_ratios: list[float] = []
    spent_s = 0.0
    while True:
        start = time.perf_counter()
        progress(f"Timing pair {len(log_ratios) + 1} of processes", spent_s, seconds)
        with ExitStack() as stack:
            pair = [stack.enter_context(EngineProcess(*side)) for side in ((base, base_python), (new, None))]
            loaded = load_engines(pair, options, together=True)
            if reason := other_shapes(*loaded):
                return Finding("not comparable", reason, sides[0], sides[1]), []
            step = -1 if len(log_ratios) % 2 else 1  # neither side always goes first
            for process in pair[::step]:
                process.warm_up(None)
            turns = interleave([process.turn for process in pair[::step]], PAIR_S)[::step]
            spent_s += time.perf_counter() - start
            if not log_ratios:
                sides = [_describe(process, truths, progress) for process in pair]
                notes = _notes(pair, loaded, truths)
        log_ratios.append(log_ratio(*turns))
        for index, own in enumerate(turns):
            samples_ms[index].extend(samples_of(own))
            sides[index] = replace(sides[index], p50_ms=float(np.median(samples_ms[index])))
        advice = "Raise --seconds, or use a quieter machine."
        finding = judge(sides[0], sides[1], paired_ratio(log_ratios), tolerance, advice)
        out_of_time = spent_s * (1 + 1 / len(log_ratios)) > seconds
        if len(log_ratios) >= FEWEST_PROCESSES and (finding.verdict != "inconclusive" or out_of_time):
            return finding, notes + version_notes(sides[0].versions, sides[1].versions)


def _describe(process: EngineProcess, truths: Truths | None, progress: Progress) -> Side:
    scored = truths.score(process.track(truths.data, progress)) if truths else None
    installation = process.installation
    mean_px = scored.mean_px if scored else None
    return Side(process.engine, None, mean_px, installation.package, installation.versions)


def _notes(pair: list[EngineProcess], loaded: list[Loaded], truths: Truths | None) -> list[str]:
    notes = [
        f"{name}: {note}"
        for name, process, engine in zip(("BASE", "NEW"), pair, loaded, strict=True)
        for note in process.notes() + (truths.calibration_notes(engine.calibrated_on) if truths else [])
    ]
    if loaded[0].lookahead != loaded[1].lookahead:
        notes.append(f"BASE looks {loaded[0].lookahead} frames ahead, and NEW {loaded[1].lookahead}.")
    return notes + (truths.notes() if truths else ["Accuracy was not compared. Add --data to judge it too."])
