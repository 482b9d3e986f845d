"""The report's figures, as SVG. Engines appear by their letters, so no file name reaches matplotlib."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tdt_deploy import spec
from tdt_deploy.measure.results import EngineResult
from tdt_deploy.metrics import THRESHOLDS_PX
from tdt_deploy.report import paper
from tdt_deploy.report.tables import tag
from tdt_deploy.report.worst import WorstFrame

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#b58400", "#3a9ad1", "#7048b6")  # colour-blind safe
_INK, _GREY, _BLINK = "#1c2330", "#6b7280", "#f6e7b2"
_WIDE, _HALF = 9.6, 4.7  # inches
_DOTS = 400
_VECTOR_FRAMES = 3_000  # a longer track is drawn as a picture, which does not grow with it
_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8eaee",
    "font.size": 9.5,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "svg.hashsalt": "tdt-deploy",
}


def style() -> Any:
    """A context in which to draw."""
    return matplotlib.rc_context(_STYLE)


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def _source(figure: Figure) -> str:
    """For an `img` element."""
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", dpi=160, metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _axes(width: float, height: float) -> tuple[Figure, Axes]:
    figure = Figure((width, height))
    return figure, figure.subplots()


def _latency_axis(axes: Axes, values_ms: Sequence[float]) -> None:
    low, high = min(*values_ms, paper.LATENCY_MS) / 1.5, max(*values_ms, paper.LATENCY_MS) * 1.5
    axes.set(xscale="log", xlim=(low, high), xlabel="ms a call")
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high / low < 2_000 else (1,)))
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_locator(ticker.NullLocator())


def latency(results: Sequence[EngineResult]) -> str:
    figure, axes = _axes(_WIDE, 1.1 + 0.5 * len(results))
    for index, result in enumerate(results):
        samples = result.latency_ms.samples
        dots = np.quantile(samples, np.linspace(0, 1, min(len(samples), _DOTS)))
        jitter = np.random.default_rng(0).uniform(-0.22, 0.22, len(dots))
        axes.scatter(
            dots, index + jitter, s=9 if len(dots) > 30 else 22, color=colour(index), alpha=0.45, linewidths=0
        )
        axes.vlines(result.latency_ms.p50, index - 0.36, index + 0.36, color=_INK, linewidth=1.4)
    _latency_axis(axes, [extreme(r.latency_ms.samples) for r in results for extreme in (min, max)])
    axes.axvline(paper.LATENCY_MS, color=_GREY, linestyle="--", linewidth=1)
    label = f"paper, {paper.LATENCY_MS} ms"
    axes.text(paper.LATENCY_MS, 1.02, label, transform=axes.get_xaxis_transform(), ha="center", color=_GREY)
    axes.set_yticks(range(len(results)), [tag(index) for index in range(len(results))], weight="bold")
    axes.set_ylim(len(results) - 0.4, -0.6)
    axes.grid(axis="y", visible=False)
    return _source(figure)


def shares(results: Sequence[EngineResult]) -> str:
    figure, axes = _axes(_HALF, 3.3)
    for index, result in enumerate(results):
        if result.accuracy:
            percent = [100 * result.accuracy.within(k) for k in THRESHOLDS_PX]
            axes.plot(THRESHOLDS_PX, percent, ".-", color=colour(index), label=tag(index))
    pixels, share = zip(*paper.SHARE_WITHIN_PX.items(), strict=True)
    axes.plot(pixels, 100 * np.array(share), "D--", color=_GREY, markersize=4, linewidth=1, label="paper")
    axes.set(xlabel="K, px", ylabel="frames within K px, %", xticks=THRESHOLDS_PX, ylim=(0, 103))
    axes.legend(loc="lower right", ncols=1 + len(results) // 8)
    return _source(figure)


def trade_off(results: Sequence[EngineResult]) -> str:
    """Mean error against latency or, with no truth, drift."""
    figure, axes = _axes(_HALF, 3.3)
    scored = results[0].accuracy is not None
    errors = [result.accuracy.mean_px if result.accuracy else result.drift_px or 0 for result in results]
    points = [(tag(i), r.latency_ms.p50, errors[i], colour(i), "o") for i, r in enumerate(results)]
    if scored:
        points.append(("paper", paper.LATENCY_MS, paper.MEAN_PX, _GREY, "D"))
    for name, ms, px, shade, marker in points:
        axes.plot(ms, px, marker, color=shade)
        axes.annotate(name, (ms, px), (6, 0), textcoords="offset points", va="center", color=shade)
    _latency_axis(axes, [result.latency_ms.p50 for result in results])
    top = 1.2 * max(point[2] for point in points) or 1
    axes.set(ylabel="mean error, px" if scored else "drift from A, px", ylim=(-0.03 * top, top))
    return _source(figure)


def lookahead(results: Sequence[EngineResult]) -> str:
    figure, axes = _axes(_WIDE, 3.3)
    rows = sorted(
        (r.lookahead, r.accuracy.mean_px, r.accuracy_on_arrival.mean_px, tag(index))
        for index, r in enumerate(results)
        if r.lookahead is not None and r.accuracy and r.accuracy_on_arrival
    )
    frames, own, on_arrival, _ = zip(*rows, strict=True)
    axes.plot(frames, on_arrival, "o-", color=_INK, label="against where the eye is when the answer arrives")
    axes.plot(frames, own, "s--", color=_GREY, label="against the frame's own truth")
    for count, _, px, name in rows:
        axes.annotate(name, (count, px), (0, 7), textcoords="offset points", ha="center")
    axes.set(xlabel="lookahead, frames of 10 ms", ylabel="mean error, px", xticks=sorted(set(frames)))
    axes.margins(y=0.2)
    axes.legend()
    return _source(figure)


def track(tracks: Sequence[np.ndarray], truth_xy: np.ndarray | None, blinks: np.ndarray) -> str:
    """Each engine's positions (N, 2) over time. `blinks` is (N,) bool."""
    figure = Figure((_WIDE, 3.8))
    frames, long = np.arange(len(blinks)), len(blinks) > _VECTOR_FRAMES
    starts, stops = np.flatnonzero(np.diff(blinks, prepend=False, append=False)).reshape(-1, 2).T
    for axis, axes in enumerate(figure.subplots(2, sharex=True)):
        if len(starts):
            spans = list(zip(starts - 0.5, stops - starts, strict=True))
            across = axes.get_xaxis_transform()
            axes.broken_barh(spans, (0, 1), transform=across, color=_BLINK, label="blink", rasterized=long)
        if truth_xy is not None:
            known = ~np.isnan(truth_xy[:, axis])
            axes.plot(
                frames[known], truth_xy[known, axis], color=_INK, lw=1.8, label="truth", rasterized=long
            )
        for index, xy in enumerate(tracks):
            axes.plot(xy[:, axis], color=colour(index), lw=0.9, alpha=0.85, label=tag(index), rasterized=long)
        axes.set(ylabel=f"{'xy'[axis]}, px", xmargin=0)
    axes.set_xlabel("frame")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=10)
    return _source(figure)


def worst_frame(frame: WorstFrame) -> str:
    """The frame's events, then each engine's heatmap."""
    columns = 4
    rows = -(-(1 + len(frame.heatmaps)) // columns)
    figure = Figure((_WIDE, 2.05 * rows))
    panels: list[tuple[str, np.ndarray, str, Any]] = [("events", frame.events, "gray_r", None)]
    for index, (heatmap, xy) in enumerate(zip(frame.heatmaps, frame.xy, strict=True)):
        panels.append((f"{tag(index)}: {np.hypot(*(xy - frame.truth_xy)):.1f} px off", heatmap, "Blues", xy))
    for index, (title, image, shades, xy) in enumerate(panels):
        axes = figure.add_subplot(rows, columns, index + 1)
        axes.imshow(image, cmap=shades, interpolation="none", vmin=0)
        axes.plot(
            *frame.truth_xy, "o", color="#00a04a", markerfacecolor="none", markersize=10, markeredgewidth=1.6
        )
        if xy is not None:
            axes.plot(*xy, "x", color="#d1242f", markeredgewidth=1.6)
        axes.set(
            xticks=[], yticks=[], xlim=(-0.5, spec.GRID_WIDTH - 0.5), ylim=(spec.GRID_HEIGHT - 0.5, -0.5)
        )
        axes.set_title(title, fontsize="medium")
        axes.spines[:].set_visible(True)
    return _source(figure)
