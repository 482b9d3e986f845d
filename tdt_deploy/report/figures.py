"""The report's figures, as SVG. The page's own legends name the engines, by colour and symbol."""

import base64
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tdt_deploy import spec
from tdt_deploy.measure.movement import runs
from tdt_deploy.measure.results import EngineResult
from tdt_deploy.measure.worst import WorstFrame
from tdt_deploy.metrics import THRESHOLDS_PX
from tdt_deploy.report import paper

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#b58400", "#3a9ad1", "#7048b6")  # colour-blind safe
_INK, _GREY, _BLINK = "#1c2330", "#6b7280", "#f6e7b2"
_MARKERS = {"o": "●", "s": "■", "^": "▲", "D": "◆", "v": "▼"}
_WIDE, _HALF, _PHONE = 9.6, 4.2, 3.7  # inches. Text keeps about its size on a page of 960 or 390 px
_LONGEST_NAME = 44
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
    "text.parse_math": False,
    "svg.fonttype": "none",  # the browser sets the text, and has the letters of any file name
    "svg.hashsalt": "tdt-deploy",
}


@dataclass(frozen=True)
class Drawn:
    """For an `img` element."""

    source: str
    narrow: str = ""  # drawn again for a phone, if it is wide


def style() -> Any:
    """A context in which to draw."""
    return matplotlib.rc_context(_STYLE)


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def symbol(index: int) -> str:
    return _MARKERS[_marker(index)]


def _marker(index: int) -> str:
    return list(_MARKERS)[index % len(_MARKERS)]


def _source(figure: Figure) -> str:
    svg = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(svg, format="svg", dpi=160, metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _both_widths(draw: Callable[[float], Figure]) -> Drawn:
    return Drawn(_source(draw(_WIDE)), _source(draw(_PHONE)))


def _axes(width: float, height: float) -> tuple[Figure, Axes]:
    figure = Figure((width, height))
    return figure, figure.subplots()


def _latency_axis(axes: Axes, values_ms: Sequence[float], width: float) -> None:
    low, high = min(values_ms) / 1.6, max(values_ms) * 1.6
    axes.set(xscale="log", xlim=(low, high), xlabel="ms a call")
    roomy = np.log10(high / low) < width / 1.8  # a decade of three labels takes that many inches
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if roomy else (1,)))
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_locator(ticker.NullLocator())


def latency(results: Mapping[str, EngineResult], with_paper: bool) -> Drawn:
    def draw(width: float) -> Figure:
        figure, axes = _axes(width, 0.9 + 0.6 * len(results))
        shown_ms = [extreme(r.latency_ms.samples) for r in results.values() for extreme in (min, max)]
        for index, (name, result) in enumerate(results.items()):
            samples = result.latency_ms.samples
            dots = np.quantile(samples, np.linspace(0, 1, min(len(samples), _DOTS)))
            heights = index + np.random.default_rng(0).uniform(-0.16, 0.16, len(dots))
            size = 9 if len(dots) > 30 else 22
            axes.scatter(dots, heights, s=size, color=colour(index), alpha=0.45, linewidths=0)
            axes.vlines(result.latency_ms.p50, index - 0.24, index + 0.24, color=_INK, linewidth=1.4)
            label = "".join(filter(str.isprintable, name))[-_LONGEST_NAME:]
            axes.text(0.01, index - 0.32, label, transform=axes.get_yaxis_transform(), color=colour(index))
        if with_paper:
            shown_ms.append(paper.LATENCY_MS)
            axes.axvline(paper.LATENCY_MS, color=_GREY, linestyle="--", linewidth=1, alpha=0.6)
            label, across = f"paper's GPU, {paper.LATENCY_MS} ms", axes.get_xaxis_transform()
            middle_ms = np.sqrt(min(shown_ms) * max(shown_ms))
            side = "left" if middle_ms > paper.LATENCY_MS else "right"
            axes.text(paper.LATENCY_MS, 1.02, label, transform=across, ha=side, color=_GREY)
        _latency_axis(axes, shown_ms, width)
        axes.set(yticks=[], ylim=(len(results) - 0.6, -0.65))
        return figure

    return _both_widths(draw)


def shares(results: Sequence[EngineResult]) -> Drawn:
    figure, axes = _axes(_HALF, 3.1)
    for index, result in enumerate(results):
        if result.accuracy:
            percent = [100 * result.accuracy.within(k) for k in THRESHOLDS_PX]
            axes.plot(THRESHOLDS_PX, percent, marker=_marker(index), markersize=4, color=colour(index))
    pixels, share = zip(*paper.SHARE_WITHIN_PX.items(), strict=True)
    axes.plot(pixels, 100 * np.array(share), "x--", color=_GREY, markersize=4, linewidth=1, label="paper")
    axes.set(xlabel="K, px", ylabel="frames within K px, %", xticks=THRESHOLDS_PX, ylim=(0, 103))
    axes.legend(loc="lower right")
    return Drawn(_source(figure))


def trade_off(results: Sequence[EngineResult]) -> Drawn:
    """Mean error against latency or, with no truth, drift."""
    figure, axes = _axes(_HALF, 3.1)
    errors_px = [result.accuracy.mean_px if result.accuracy else result.drift_px or 0 for result in results]
    for index, (result, px) in enumerate(zip(results, errors_px, strict=True)):
        axes.plot(result.latency_ms.p50, px, _marker(index), color=colour(index), markersize=8)
    _latency_axis(axes, [result.latency_ms.p50 for result in results], _HALF)
    top = 1.2 * max(errors_px) or 1
    label = "mean error, px" if results[0].accuracy else "drift from the first, px"
    axes.set(ylabel=label, ylim=(-0.03 * top, top))
    return Drawn(_source(figure))


def lookahead(results: Sequence[EngineResult]) -> Drawn:
    figure, axes = _axes(_HALF, 3.4)
    rows = sorted(
        (r.lookahead, r.accuracy.mean_px, r.accuracy_on_arrival.mean_px, index)
        for index, r in enumerate(results)
        if r.lookahead is not None and r.accuracy and r.accuracy_on_arrival
    )
    frames, own, on_arrival, _ = zip(*rows, strict=True)
    axes.plot(frames, on_arrival, color=_INK, label="against the eye when the answer arrives")
    axes.plot(frames, own, "--", color=_GREY, label="against the frame's own truth")
    for count, *errors_px, index in rows:
        axes.plot([count] * 2, errors_px, _marker(index), color=colour(index))
    axes.set(xlabel="lookahead, frames of 10 ms", ylabel="mean error, px", xticks=sorted(set(frames)))
    figure.legend(loc="outside upper left")
    return Drawn(_source(figure))


def track(tracks: Sequence[np.ndarray], truth_xy: np.ndarray | None, blinks: np.ndarray) -> Drawn:
    """Each engine's positions (N, 2) over time. `blinks` is (N,) bool."""
    frames, long = np.arange(len(blinks)), len(blinks) > _VECTOR_FRAMES
    spans = [(start - 0.5, stop - start) for start, stop in runs(blinks)]

    def draw(width: float) -> Figure:
        figure = Figure((width, 3.5))
        for axis, axes in enumerate(figure.subplots(2, sharex=True)):
            axes.broken_barh(
                spans, (0, 1), transform=axes.get_xaxis_transform(), color=_BLINK, rasterized=long
            )
            if truth_xy is not None:
                known = ~np.isnan(truth_xy[:, axis])
                axes.plot(frames[known], truth_xy[known, axis], color=_INK, lw=1.6, rasterized=long)
            for index, xy in enumerate(tracks):
                axes.plot(xy[:, axis], color=colour(index), lw=0.9, alpha=0.85, rasterized=long)
            axes.set(ylabel=f"{'xy'[axis]}, px", xmargin=0)
        axes.set_xlabel("frame")
        return figure

    return _both_widths(draw)


def worst_frame(frame: WorstFrame, names: Sequence[str]) -> list[tuple[str, Drawn]]:
    """The frame's events, then each engine's heatmap, with their captions."""
    panels = [("events", _panel(frame.events, "gray_r", frame.truth_xy, None))]
    for name, heatmap, xy, confidence in zip(names, frame.heatmaps, frame.xy, frame.confidences, strict=True):
        off = "" if frame.truth_xy is None else f"{np.hypot(*(xy - frame.truth_xy)):.1f} px off, "
        panels.append(
            (f"{name}: {off}confidence {confidence:.2f}", _panel(heatmap, "Blues", frame.truth_xy, xy))
        )
    return panels


def _panel(image: np.ndarray, shades: str, truth_xy: np.ndarray | None, xy: np.ndarray | None) -> Drawn:
    figure, axes = _axes(2.2, 1.68)
    axes.imshow(image, cmap=shades, interpolation="none", vmin=0)
    if truth_xy is not None:
        axes.plot(*truth_xy, "o", color="#00a04a", markerfacecolor="none", markersize=10, markeredgewidth=1.6)
    if xy is not None:
        axes.plot(*xy, "x", color="#d1242f", markeredgewidth=1.6)
    axes.set(xticks=[], yticks=[], xlim=(-0.5, spec.GRID_WIDTH - 0.5), ylim=(spec.GRID_HEIGHT - 0.5, -0.5))
    axes.spines[:].set_visible(True)
    return Drawn(_source(figure))
