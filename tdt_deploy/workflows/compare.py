"""`compare`: is NEW slower or less accurate than BASE?"""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from tdt_deploy.dataset import Data, as_data
from tdt_deploy.errors import BadInput
from tdt_deploy.files import PathLike
from tdt_deploy.measure.process import EngineProcess, Loaded, check_options, load_engines
from tdt_deploy.measure.results import EngineResult, Results, Setup, read_results
from tdt_deploy.measure.scoring import Truths
from tdt_deploy.measure.timing import interleave, samples_of
from tdt_deploy.measure.verdict import (
    FEWEST_PROCESSES,
    Comparison,
    Finding,
    Side,
    judge,
    log_ratio,
    paired_ratio,
    unpaired_ratio,
    worst,
)
from tdt_deploy.report.tables import shape
from tdt_deploy.runners.base import Device, RunOptions
from tdt_deploy.spec import Progress, no_progress

PAIR_S = 1.2  # of timing, for each pair of processes


def compare(
    base: PathLike,
    new: PathLike,
    *,
    threshold: float = 0.05,
    data: PathLike | Data | None = None,
    max_loss: float = 0.05,
    base_python: PathLike | None = None,
    device: Device | None = None,
    threads: int | None = None,
    seconds: float = 30,
    progress: Progress = no_progress,
) -> Comparison:
    """Judge two engines, measured now for at most about `seconds`, or two files that `bench` saved.

    `threshold` is a share of BASE's latency, and `max_loss` is in pixels of mean error.
    """
    for flag, value in (("--threshold", threshold), ("--max-loss", max_loss), ("--seconds", seconds)):
        if not 0 <= value < math.inf:
            raise BadInput(f"{flag} is {value}. Give a finite number that is not negative.")
    saved = [Path(side).suffix.lower() == ".json" for side in (base, new)]
    if all(saved):
        if any(option is not None for option in (data, base_python, device, threads)):
            raise BadInput(
                f"{base} and {new} are saved results, so nothing is run. Leave out --data, --base-python, "
                "--device and --threads, or give two engines."
            )
        findings, notes = _compare_saved(read_results(base), read_results(new), threshold, max_loss)
    elif any(saved):
        raise BadInput(
            f"Only one of {base} and {new} is a results file. Give two engines, or two results files."
        )
    else:
        truths = Truths.read(as_data(data)) if data is not None else None
        if truths and not truths.labelled:
            raise BadInput(
                f"{truths.data.path} has no truth, so accuracy cannot be compared on it. Give "
                "recordings with "
                "labels, or leave out --data."
            )
        options = check_options(RunOptions(device=device, threads=threads))
        finding, notes = _compare_now(
            base, new, base_python, options, truths, threshold, max_loss, seconds, progress
        )
        findings = [finding]
    verdict = worst([finding.verdict for finding in findings])
    return Comparison(
        verdict=verdict, threshold=threshold, max_loss_px=max_loss, findings=findings, notes=notes
    )


def _compare_now(
    base: PathLike,
    new: PathLike,
    base_python: PathLike | None,
    options: RunOptions,
    truths: Truths | None,
    threshold: float,
    max_loss: float,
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
            if reason := _other_shapes(*loaded):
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
        finding = judge(sides[0], sides[1], paired_ratio(log_ratios), threshold, max_loss, advice)
        out_of_time = spent_s * (1 + 1 / len(log_ratios)) > seconds
        if len(log_ratios) >= FEWEST_PROCESSES and (finding.verdict != "inconclusive" or out_of_time):
            return finding, notes + _version_notes(sides[0].versions, sides[1].versions)


def _describe(process: EngineProcess, truths: Truths | None, progress: Progress) -> Side:
    scored = truths.score(process.track(truths.data, progress)) if truths else None
    installation = process.installation()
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


def _version_notes(base: dict[str, str], new: dict[str, str]) -> list[str]:
    changes = [
        f"{name} {version} → {new[name]}"
        for name, version in base.items()
        if new.get(name, version) != version
    ]
    return [f"Versions changed: {', '.join(changes)}."] if changes else []


def _other_shapes(base: Setup, new: Setup) -> str | None:
    if len({(side.window, side.batch, side.live) for side in (base, new)}) == 1:
        return None
    return (
        f"BASE has the shape {shape(base)} and NEW {shape(new)}. Export both with one window and "
        "batch, or both live."
    )


def _compare_saved(
    base: Results, new: Results, threshold: float, max_loss: float
) -> tuple[list[Finding], list[str]]:
    base_names, new_names = ([result.engine for result in side.results] for side in (base, new))
    pairs = [(b, new.results[new_names.index(b.engine)]) for b in base.results if b.engine in new_names]
    if len(pairs) < len(base_names) == len(new_names):  # renamed engines keep their places
        rest = (
            [r for r in base.results if r.engine not in new_names],
            [r for r in new.results if r.engine not in base_names],
        )
        pairs += zip(*rest, strict=False)
    if not pairs:
        reason = (
            "The two runs have no engine name in common, and not as many engines. Bench the same list "
            "on both sides."
        )
        return [
            Finding("not comparable", reason, Side(", ".join(base_names)), Side(", ".join(new_names)))
        ], []
    findings = []
    for b, n in pairs:
        sides = [Side(r.engine, r.latency_ms.p50, r.accuracy.mean_px if r.accuracy else None) for r in (b, n)]
        if reason := " ".join(_mismatches(base, new, b, n)):
            findings.append(Finding("not comparable", reason, sides[0], sides[1]))
            continue
        ratio = unpaired_ratio(b.process_medians_ms(), n.process_medians_ms())
        advice = "Save both with more --processes, or compare the engines themselves."
        findings.append(judge(sides[0], sides[1], ratio, threshold, max_loss, advice))
    notes = [
        "Saved runs were not interleaved: any change in the machine's load between them counts as NEW's."
    ]
    if any(finding.ratio and finding.loss_px is None for finding in findings):
        notes.append("Accuracy was not compared: that needs both runs saved with labelled --data.")
    paired = {result.engine for pair in pairs for result in pair}
    notes += [
        f"{name} is in only one of the runs, and was not judged."
        for name in base_names + new_names
        if name not in paired
    ]
    return findings, notes + _version_notes(base.environment.versions, new.environment.versions)


def _mismatches(base: Results, new: Results, b: EngineResult, n: EngineResult) -> Iterator[str]:
    on_gpu = "cuda" in (b.device, n.device)
    machines = [side.environment.identity(on_gpu) for side in (base, new)]
    for what in machines[0]:
        if machines[0][what] != machines[1][what]:
            yield (
                f"The machines differ in {what}: {machines[0][what]}, then {machines[1][what]}. Bench "
                "both on one."
            )
    if b.threads != n.threads:
        yield f"BASE ran on {b.threads} threads and NEW on {n.threads}. Bench both with the same --threads."
    if reason := _other_shapes(b, n):
        yield reason
    if (
        b.accuracy
        and n.accuracy
        and (base.recordings, b.accuracy.frames) != (new.recordings, n.accuracy.frames)
    ):
        yield "The two were scored on different recordings. Bench both on the same --data."
