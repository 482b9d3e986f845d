"""The outcome of a run in a few sentences, with every doubt about them."""

from collections.abc import Iterator

import numpy as np

from tdt_deploy.measure.results import EngineResult, Results
from tdt_deploy.measure.timing import FEWEST_CALLS
from tdt_deploy.measure.uncertainty import speedup_interval
from tdt_deploy.report.tables import by_name, figure, notes, pixels

_UNSTEADY = 1.2
_SCATTERED = 1.5  # p90 over p10


def headlines(results: Results) -> list[str]:
    """The verdict first."""
    (first_name, first), (name, result) = _reference_and_fastest(results)
    lines = [_budget_verdict(results)] if results.budget else []
    unit = "a tick" if result.live else "a window" if result.batch == 1 else f"for {result.batch} windows"
    line = f"{name} takes {figure(result.latency_ms.p50)} ms {unit}"
    if result is not first:
        low, high = map(figure, speedup_interval(result, first))
        line += f", {figure(result.speedup_over(first))}× the speed of {first_name}"
        line += f" (95% interval {low} to {high})"
    lines.append(line + ".")
    if result.accuracy and first.accuracy:
        against = "" if result is first else f", against {pixels(first.accuracy.mean_px)} px"
        lines.append(f"Its mean error is {pixels(result.accuracy.mean_px)} px{against}.")
        if result.postprocessed:
            lines.append(f"After post-processing it is {pixels(result.postprocessed.mean_px)} px.")
    elif result is not first and result.drift_px is not None:
        lines.append(
            f"Its positions differ by {pixels(result.drift_px)} px on average. There was no truth "
            "to score against."
        )
    else:
        lines.append("Accuracy was not measured.")
    return lines


def doubts(results: Results) -> list[str]:
    """Why the headlines may mislead."""
    pair = dict(_reference_and_fastest(results))
    found = [doubt for name, result in pair.items() for doubt in _timing_doubts(name, result)]
    if len(pair) > 1:
        first, other = pair.values()
        found += unlike_calls(first, other)
        if first.processor != other.processor:
            found.append(
                f"They ran on different processors or threads: {other.processor} against {first.processor}."
            )
        if len(results.results[0].process_calls) < 2:
            found.append("Each engine ran in one process, so the interval leaves out how processes differ.")
    return found + [
        f"{name} was calibrated on recordings that it was scored on."
        for name, result in pair.items()
        if result.scored_on_calibration
    ]


def other_notes(results: Results) -> list[str]:
    """Those that are not already among the doubts."""
    shown = doubts(results)
    return [note for note in notes(results) if note not in shown]


def _reference_and_fastest(results: Results) -> list[tuple[str, EngineResult]]:
    first, *others = by_name(results).items()
    return [first, max(others, key=lambda other: other[1].speedup_over(first[1]), default=first)]


def unsteady(name: str, result: EngineResult) -> Iterator[str]:
    medians = result.process_medians_ms()
    if max(medians) > _UNSTEADY * min(medians):
        yield (
            f"The median of {name} ranged from {figure(min(medians))} to {figure(max(medians))} ms between "
            "processes. Something else may be using the machine."
        )


def _timing_doubts(name: str, result: EngineResult) -> Iterator[str]:
    samples = result.latency_ms.samples
    low, high = np.percentile(samples, [10, 90])
    if len(samples) < FEWEST_CALLS:
        spread = f"{figure(min(samples))} to {figure(max(samples))} ms"
        yield f"{name} was timed in too few calls: {len(samples)}, of {spread}. Raise --seconds."
    elif high > _SCATTERED * low:
        yield f"The calls of {name} are scattered: four in five took {figure(low)} to {figure(high)} ms."
    yield from unsteady(name, result)


def unlike_calls(first: EngineResult, other: EngineResult) -> Iterator[str]:
    if first.live != other.live:
        yield "The speed-up sets one tick against a whole window: what a fresh position costs on each."
    elif not first.live and first.shape != other.shape:
        yield f"The shapes differ, {other.shape} against {first.shape}, so the speed-up is per frame."


def _budget_verdict(results: Results) -> str:
    checked = sum(check.met is not None for check in results.budget)
    if results.broken:
        return f"Over budget: {len(results.broken)} of {checked} limits broken."
    return (
        f"Within budget: {checked} of {checked} limits met."
        if checked
        else "Budget not checked: its limits are for other hardware."
    )
