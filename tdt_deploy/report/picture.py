"""A track drawn over its events, as one picture."""

import io

import numpy as np
from matplotlib.figure import Figure

from tdt_deploy import spec
from tdt_deploy.report import figures

_PANELS = 5
_TRAIL_FRAMES = 40
_TRUTH = "#1c2330"


def track_picture(frames: np.ndarray, xy: np.ndarray, truth_xy: np.ndarray, title: str) -> bytes:
    """A PNG of frames (N, 2, 60, 80) and positions (N, 2): a lively frame from each fifth, over the track."""
    seconds, tracked = np.arange(len(xy)) * spec.SLICE_US / 1e6, figures.colour(2)
    activity = np.count_nonzero(frames, axis=(1, 2, 3))
    # Not quite the busiest, which would be a blink.
    shown = [
        part[activity[part].argsort()[len(part) * 4 // 5]]
        for part in np.array_split(np.arange(len(xy)), _PANELS)
    ]
    with figures.style():
        figure = Figure((9.6, 4.4))
        grid = figure.add_gridspec(3, _PANELS, height_ratios=[1.5, 1, 1])
        for column, index in enumerate(shown):
            axes = figure.add_subplot(grid[0, column])
            signed = frames[index, 1].astype(int) - frames[index, 0]
            axes.imshow(signed, cmap="RdBu_r", vmin=-spec.CODE_SCALE, vmax=spec.CODE_SCALE)
            axes.plot(*xy[max(index - _TRAIL_FRAMES, 0) : index + 1].T, color=tracked, linewidth=1.2)
            axes.plot(*truth_xy[index], "o", color=_TRUTH, markerfacecolor="none", markersize=11)
            axes.plot(*xy[index], "o", color=tracked, markersize=5)
            axes.set(xticks=[], yticks=[])
            axes.set_title(f"{seconds[index]:.2f} s", fontsize="medium")
            axes.spines[:].set_visible(True)
        for axis, name in enumerate("xy"):
            axes = figure.add_subplot(grid[1 + axis, :])
            axes.plot(seconds, truth_xy[:, axis], color=_TRUTH, linewidth=1.8, label="truth")
            axes.plot(seconds, xy[:, axis], color=tracked, linewidth=1.1, label="tracked")
            axes.set(ylabel=f"{name}, px", xmargin=0)
        axes.set_xlabel("seconds")
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower right", ncols=2)
        figure.suptitle(title)
        png = io.BytesIO()
        figure.savefig(png, format="png", dpi=110)
    return png.getvalue()
