"""Whether one engine is worse than another.

The unit is the process, since samples within one are not independent.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from scipy import stats

from tdt_deploy.measure.counts import Counts
from tdt_deploy.measure.results import Setup

FORMAT = 1
FEWEST_PROCESSES = 3
# A fresh comparison looks at its interval again after each pair of processes. At 99% a look, the chance that
# any look errs on one given side stays near that of a single look at 95%, which saved results get.
REPEATED_CONFIDENCE = 0.99
SINGLE_CONFIDENCE = 0.95

Verdict = Literal["pass", "regression", "not comparable", "inconclusive"]
EXIT_CODES: dict[Verdict, int] = {
    "regression": 1,
    "not comparable": 3,
    "inconclusive": 4,
    "pass": 0,
}  # worst first


@dataclass(frozen=True)
class Tolerance:
    """How much worse NEW may be."""

    threshold: float  # a share of BASE's latency
    max_loss_px: float  # of mean error


@dataclass(frozen=True)
class Ratio:
    """NEW's latency over BASE's. The interval is None with too few processes."""

    estimate: float
    interval: tuple[float, float] | None
    confidence: float
    processes: int  # on each side

    def verdict(self, threshold: float) -> Verdict:
        low, high = self.interval or (0, math.inf)
        return "regression" if low > 1 + threshold else "pass" if high <= 1 + threshold else "inconclusive"

    def __str__(self) -> str:
        bounds = " to ".join(f"{bound - 1:+.1%}" for bound in self.interval or ())
        return f"{self.estimate - 1:+.1%}" + (
            f" ({self.confidence:.0%} interval {bounds})" if bounds else " (one process gives no interval)"
        )


@dataclass(frozen=True)
class Side:
    engine: str
    p50_ms: float | None = None
    mean_px: float | None = None
    package: str | None = None  # the folder of the code that ran it
    versions: dict[str, str] = field(default_factory=dict)
    counts: Counts = field(default_factory=Counts)


@dataclass(frozen=True)
class AnswerVerdict:
    """The verdict on the two sides' positions."""

    verdict: Verdict
    reason: str
    scored_on: str  # the data that the two mean errors are from
    base_px: float
    new_px: float
    drift_px: float | None = None  # on data with no labels
    lost_eye: bool = False  # whether NEW no longer follows it


@dataclass(frozen=True)
class Finding:
    """One engine against one other."""

    verdict: Verdict
    reason: str
    base: Side
    new: Side
    ratio: Ratio | None = None
    loss_px: float | None = None
    scored_on: str | None = None
    drift_px: float | None = None


@dataclass(frozen=True, kw_only=True)
class Comparison:
    format: int = FORMAT
    verdict: Verdict
    threshold: float
    max_loss_px: float
    findings: list[Finding]
    notes: list[str] = field(default_factory=list)


def worst(verdicts: Sequence[Verdict]) -> Verdict:
    return next(verdict for verdict in EXIT_CODES if verdict in verdicts)


def paired_ratio(log_ratios: Sequence[float]) -> Ratio:
    """Student's interval over pairs of processes that were measured together."""
    count, mean = len(log_ratios), float(np.mean(log_ratios))
    if count < FEWEST_PROCESSES:
        return Ratio(math.exp(mean), None, REPEATED_CONFIDENCE, count)
    low, high = stats.ttest_1samp(log_ratios, 0).confidence_interval(REPEATED_CONFIDENCE)
    return Ratio(math.exp(mean), (math.exp(low), math.exp(high)), REPEATED_CONFIDENCE, count)


def unpaired_ratio(base_ms: Sequence[float], new_ms: Sequence[float]) -> Ratio:
    """Welch's interval over the medians of processes that were measured apart."""
    base, new = np.log(base_ms), np.log(new_ms)
    mean, count = float(new.mean() - base.mean()), min(len(base), len(new))
    if np.array_equal(base, new):  # one run given twice, which has no error to estimate
        return Ratio(1.0, (1.0, 1.0), SINGLE_CONFIDENCE, count)
    if count < 2:
        return Ratio(math.exp(mean), None, SINGLE_CONFIDENCE, count)
    low, high = stats.ttest_ind(new, base, equal_var=False).confidence_interval(SINGLE_CONFIDENCE)
    return Ratio(math.exp(mean), (math.exp(low), math.exp(high)), SINGLE_CONFIDENCE, count)


def on_labelled(base_px: float, new_px: float, max_loss_px: float, name: str) -> AnswerVerdict:
    worse = new_px - base_px > max_loss_px
    reason = (
        f"Mean error changed by {new_px - base_px:+.3f} px on {name}, {'past' if worse else 'within'} the "
        f"limit of {max_loss_px:g} px."
    )
    return AnswerVerdict("regression" if worse else "pass", reason, name, base_px, new_px)


def judge(
    base: Side, new: Side, ratio: Ratio, threshold: float, advice: str, answers: AnswerVerdict | None
) -> Finding:
    """`advice` is the next step where the latency is left undecided."""
    verdict = ratio.verdict(threshold)
    relation = {"pass": "within", "regression": "past", "inconclusive": "too uncertain to set against"}
    reason = f"Latency changed by {ratio}, {relation[verdict]} the threshold of {100 * threshold:g}%."
    if verdict == "inconclusive" and not (answers and answers.verdict == "regression"):
        reason += f" {advice}"
    if answers is None:
        return Finding(verdict, reason, base, new, ratio)
    overall = worst([verdict, answers.verdict])
    return Finding(
        overall,
        f"{reason} {answers.reason}" if verdict == overall else f"{answers.reason} {reason}",
        replace(base, mean_px=answers.base_px),
        replace(new, mean_px=answers.new_px),
        ratio,
        answers.new_px - answers.base_px,
        answers.scored_on,
        answers.drift_px,
    )


def other_shapes(base: Setup, new: Setup) -> str | None:
    """Why the two cannot be compared, if their shapes differ."""
    if len({(side.window, side.batch, side.live) for side in (base, new)}) == 1:
        return None
    return (
        f"BASE has the shape {base.shape} and NEW {new.shape}. Export both with one window and "
        "batch, or both live."
    )


def version_notes(base: dict[str, str], new: dict[str, str]) -> list[str]:
    changes = [f"{name} {was} to {new[name]}" for name, was in base.items() if new.get(name, was) != was]
    return [f"Versions changed: {', '.join(changes)}."] if changes else []
