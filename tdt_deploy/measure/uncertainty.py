"""How firm a speed-up is."""

from collections.abc import Sequence

import numpy as np
from scipy.special import bdtr, stdtrit

from tdt_deploy.measure.results import EngineResult

_TAIL = 0.025


def speedup_interval(result: EngineResult, reference: EngineResult) -> tuple[float, float]:
    """Both must be from one run."""
    low, high = ratio_interval(reference.process_samples_ms(), result.process_samples_ms())
    scale = result.speedup_over(reference) * result.latency_ms.p50 / reference.latency_ms.p50
    return float(low * scale), float(high * scale)


def ratio_interval(above: Sequence[np.ndarray], below: Sequence[np.ndarray]) -> tuple[float, float]:
    """At least 95%, from the samples of processes that ran in pairs.

    It covers both the doubt in each median, and Student's interval over the pairs. Calls alone would miss
    that a whole process can be fast or slow, and a few processes can agree by chance.
    """
    (above_low, above_high), (below_low, below_high) = (
        _median_interval(np.concatenate(side)) for side in (above, below)
    )
    bounds = [above_low / below_high, above_high / below_low]
    logs = np.log([np.median(a) / np.median(b) for a, b in zip(above, below, strict=True)])
    if len(logs) > 1:
        half_width = stdtrit(len(logs) - 1, 1 - _TAIL) * logs.std(ddof=1) / len(logs) ** 0.5
        bounds += np.exp([logs.mean() - half_width, logs.mean() + half_width]).tolist()
    return min(bounds), max(bounds)


def _median_interval(samples: np.ndarray) -> tuple[float, float]:
    """Between two of the samples, by the sign test. Under nine of them give their whole range."""
    ordered, count = np.sort(samples), len(samples)
    outside = max(int((bdtr(np.arange(count), count, 0.5) <= _TAIL).sum()) - 1, 0)
    return float(ordered[outside]), float(ordered[-1 - outside])
