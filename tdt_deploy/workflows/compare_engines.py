"""Two engines, measured now in fresh pairs of processes until the verdict is firm."""

import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from tdt_deploy.dataset import Data
from tdt_deploy.files import PathLike
from tdt_deploy.measure.answers import Pair, on_simulated, on_unlabelled
from tdt_deploy.measure.process import EngineProcess, Loaded, load_engines
from tdt_deploy.measure.scoring import Truths
from tdt_deploy.measure.timing import interleave, samples_of
from tdt_deploy.measure.verdict import (
    FEWEST_PROCESSES,
    Answers,
    Finding,
    Side,
    Tolerance,
    judge,
    log_ratio,
    on_labelled,
    other_shapes,
    paired_ratio,
    version_notes,
)
from tdt_deploy.runners.base import RunOptions
from tdt_deploy.simulator.recordings import simulate
from tdt_deploy.spec import Progress

PAIR_S = 1.2  # of timing, for each pair of processes
SIMULATED_EYES, _SIMULATED_S = 10, 1.0
_SIMULATED_SEED = 271_828  # one that no training is likely to have used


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
                sides = [_describe(process) for process in pair]
                answers = _judge_answers(pair, loaded, truths, tolerance.max_loss_px, progress)
                notes = _notes(pair, loaded, truths)
        log_ratios.append(log_ratio(*turns))
        for index, own in enumerate(turns):
            samples_ms[index].extend(samples_of(own))
            sides[index] = replace(sides[index], p50_ms=float(np.median(samples_ms[index])))
        advice = "Raise --seconds, or use a quieter machine."
        ratio = paired_ratio(log_ratios)
        finding = judge(sides[0], sides[1], ratio, tolerance.threshold, advice, answers)
        decided = finding.verdict == "regression" or ratio.verdict(tolerance.threshold) == "pass"
        out_of_time = spent_s * (1 + 1 / len(log_ratios)) > seconds
        if len(log_ratios) >= FEWEST_PROCESSES and (decided or out_of_time):
            return finding, notes + version_notes(sides[0].versions, sides[1].versions)


def _describe(process: EngineProcess) -> Side:
    return Side(process.engine, package=process.installation.package, versions=process.installation.versions)


def _judge_answers(
    pair: list[EngineProcess],
    loaded: list[Loaded],
    truths: Truths | None,
    max_loss_px: float,
    progress: Progress,
) -> Answers:
    if truths and truths.labelled:
        base, new = (truths.score(process.track(truths.data, progress)) for process in pair)
        assert base and new
        return on_labelled(base.mean_px, new.mean_px, max_loss_px, str(truths.data.path))
    one_checkpoint = loaded[0].source is not None and len({(e.source, e.lookahead) for e in loaded}) == 1

    def tracked(data: Data) -> Pair:
        base_xy, new_xy = (np.concatenate(process.track(data, progress)) for process in pair)
        return Pair(base_xy, new_xy, one_checkpoint)

    with tempfile.TemporaryDirectory(prefix="tdt-deploy-") as folder:
        simulate(Path(folder, "eyes"), SIMULATED_EYES, _SIMULATED_S, _SIMULATED_SEED, progress)
        eyes = Truths.read(Data(folder))
        simulated = on_simulated(tracked(eyes.data), np.concatenate([t.xy for t in eyes.truths if t]))
    return on_unlabelled(tracked(truths.data), str(truths.data.path), simulated) if truths else simulated


def _notes(pair: list[EngineProcess], loaded: list[Loaded], truths: Truths | None) -> list[str]:
    notes = [
        f"{name}: {note}"
        for name, process, engine in zip(("BASE", "NEW"), pair, loaded, strict=True)
        for note in process.notes() + (truths.calibration_notes(engine.calibrated_on) if truths else [])
    ]
    if loaded[0].lookahead != loaded[1].lookahead:
        notes.append(f"BASE looks {loaded[0].lookahead} frames ahead, and NEW {loaded[1].lookahead}.")
    if not (truths and truths.labelled):
        notes.append(
            "With no labels, only a gross loss of accuracy shows. Labelled --data shows a small one."
        )
    return notes + (truths.notes() if truths else [])
