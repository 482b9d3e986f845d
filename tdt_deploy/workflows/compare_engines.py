"""Two engines, measured now in fresh pairs of processes until the verdict is firm."""

import itertools
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from tdt_deploy.dataset import Data
from tdt_deploy.files import PathLike
from tdt_deploy.measure.answers import Pair, on_simulated, on_unlabelled
from tdt_deploy.measure.counts import count_engine
from tdt_deploy.measure.pairs import Ratios, unwatched
from tdt_deploy.measure.process import EngineProcess, Loaded, load_engines
from tdt_deploy.measure.scoring import Tracks, Truths
from tdt_deploy.measure.timing import SHORTEST_TURN_S, WARM_UP_S, Turn, samples_of, take_rounds
from tdt_deploy.measure.verdict import (
    FEWEST_PROCESSES,
    AnswerVerdict,
    Finding,
    Side,
    Tolerance,
    judge,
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
    samples_ms: tuple[list[float], list[float]] = ([], [])
    ratios, spent_s = Ratios(), 0.0
    for number in itertools.count(1):
        start = time.perf_counter()
        progress(f"Timing pair {number} of processes", spent_s, seconds)
        with ExitStack() as stack:
            pair = [stack.enter_context(EngineProcess(*side)) for side in ((base, base_python), (new, None))]
            asked = replace(options, threads=1) if ratios.busy else options
            loaded = load_engines(pair, asked, together=True)
            if reason := other_shapes(*loaded):
                return Finding("not comparable", reason, Side(str(base)), Side(str(new))), []
            step = -1 if number % 2 == 0 else 1  # neither side always goes first
            turns = _take_turns(pair[::step])[::step]
            spent_s += time.perf_counter() - start
            if not ratios.busy:  # the p50s are of the threads that were asked for
                for own_ms, own in zip(samples_ms, turns, strict=True):
                    own_ms.extend(samples_of(own))
            if not ratios.add(turns):
                continue
            if len(ratios.logs) == 1:
                sides = [_describe(process) for process in pair]
                answers = _judge_answers(pair, loaded, truths, tolerance.max_loss_px, progress)
                notes = _notes(pair, loaded, truths)
        ratio = paired_ratio(ratios.logs)
        decided = answers.verdict == "regression" or ratio.verdict(tolerance.threshold) != "inconclusive"
        if len(ratios.logs) >= FEWEST_PROCESSES and (decided or spent_s * (1 + 1 / number) > seconds):
            break
    base_side, new_side = (
        replace(side, p50_ms=float(np.median(ms))) for side, ms in zip(sides, samples_ms, strict=True)
    )
    advice = "Raise --seconds, or use a quieter machine."
    if ratios.busy:
        notes.append(_load_note(ratios.busy))
    notes += version_notes(base_side.versions, new_side.versions)
    return judge(base_side, new_side, ratio, tolerance.threshold, advice, answers), notes


def _take_turns(pair: list[EngineProcess]) -> list[list[Turn]]:
    """Both sides are timed in the same way, even if one is of a release that cannot watch its threads."""
    watched = all(process.installation.paired_turns for process in pair)
    takers = [process.paired_turn if watched else process.turn for process in pair]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda take: take(WARM_UP_S), takers))
    turns = take_rounds(takers, PAIR_S, SHORTEST_TURN_S)
    return turns if watched else unwatched(turns)


def _load_note(busy: tuple[float, float]) -> str:
    return (
        "Other work kept taking a core, so the latencies were compared on one thread, and by the threads "
        f"that each side keeps busy: {busy[0]:.1f} and {busy[1]:.1f}. A change that only shares the work a "
        "little worse may not show. The p50s include that load."
    )


def _describe(process: EngineProcess) -> Side:
    found = process.installation
    return Side(process.engine, None, None, found.package, found.versions, count_engine(process.engine))


def _track_both(pair: list[EngineProcess], at_once: bool, progress: Progress, data: Data) -> list[Tracks]:
    if not at_once:
        return [process.track(data, progress) for process in pair]
    pool = ThreadPoolExecutor(1)
    base = pool.submit(pair[0].track, data)
    pool.shutdown(wait=False)  # after Ctrl-C, it ends with its process
    new = pair[1].track(data, progress)
    return [base.result(), new]


def _judge_answers(
    pair: list[EngineProcess],
    loaded: list[Loaded],
    truths: Truths | None,
    max_loss_px: float,
    progress: Progress,
) -> AnswerVerdict:
    track = partial(_track_both, pair, all(engine.threads == 1 for engine in loaded), progress)
    if truths and truths.labelled:
        base, new = map(truths.score, track(truths.data))
        assert base and new
        return on_labelled(base.mean_px, new.mean_px, max_loss_px, str(truths.data.path))
    one_checkpoint = loaded[0].source is not None and len({(e.source, e.lookahead) for e in loaded}) == 1

    def tracked(data: Data) -> Pair:
        base_xy, new_xy = map(np.concatenate, track(data))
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
