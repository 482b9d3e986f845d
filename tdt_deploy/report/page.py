"""One self-contained HTML page, with no script and no request to the network."""

from collections.abc import Iterator, Sequence
from importlib import resources

import jinja2
import numpy as np

from tdt_deploy.dataset import Recording
from tdt_deploy.measure.results import Results
from tdt_deploy.measure.scoring import Tracks, Truths
from tdt_deploy.measure.session import Measured
from tdt_deploy.postprocess.stream import Postprocessor
from tdt_deploy.report import figures, tables
from tdt_deploy.report.worst import worst_frames

_MOST_TRACKS = 12


def render_report(
    results: Results, truths: Truths | None = None, measured: Sequence[Measured] = (), worst: int = 0
) -> str:
    """`measured` holds each engine's tracks on the recordings of `truths`. `worst` frames are pictured."""
    tracks = [own.tracks for own in measured]
    engines, environment = results.results, results.environment
    scored, lookaheads = engines[0].accuracy, {r.lookahead for r in engines if r.accuracy_on_arrival}
    frames = worst_frames(measured, truths, worst) if truths and worst else []
    with figures.style():
        drawn = {
            "latency": figures.latency(engines),
            "shares": scored and figures.shares(engines),
            "trade_off": (scored or (truths and len(engines) > 1)) and figures.trade_off(engines),
            "lookahead": len(lookaheads) > 1 and figures.lookahead(engines),
        }
        drawn_tracks = list(_tracks(results, truths, tracks)) if truths else []
        drawn_frames = [(frame, figures.worst_frame(frame)) for frame in frames]
    on_gpu = any(result.device == "cuda" for result in engines)
    source = resources.files("tdt_deploy.report").joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return template.render(
        outcome="fail" if results.broken else "pass" if any(check.met for check in results.budget) else "",
        hardware=environment.gpu.name if on_gpu and environment.gpu else environment.cpu,
        headlines=tables.headlines(results),
        colours={tables.tag(index): figures.colour(index) for index in range(len(engines))},
        tables=tables.named_tables(results),
        figures=drawn,
        tracks=drawn_tracks,
        tracks_left_out=len(truths.recordings) - len(drawn_tracks) if truths else 0,
        worst=drawn_frames,
        notes=tables.notes(results),
        machine=tables.machine(environment),
        command=results.command,
    )


def _tracks(results: Results, truths: Truths, tracks: Sequence[Tracks]) -> Iterator[tuple[str, str, str]]:
    """A name, a figure and a caption for each recording or, of very many, for the hardest."""

    def error_px(index: int) -> float:
        scores = [
            result.accuracy_by_recording.get(truths.recordings[index].name) for result in results.results
        ]
        return max(score.mean_px if score else 0 for score in scores)

    for index in sorted(sorted(range(len(truths.recordings)), key=error_px, reverse=True)[:_MOST_TRACKS]):
        recording, truth = truths.recordings[index], truths.truths[index]
        if truth and truth.closed.any():
            closed, origin = truth.closed.copy(), "the labels"
            for offset in range(1, recording.label_stride):  # a label stands until the next
                closed[offset:] |= truth.closed[:-offset]
        else:
            closed, origin = _blinks(recording), "where the events fall, as the live tracker does"
        figure = figures.track([own[index] for own in tracks], truth.xy if truth else None, closed)
        yield recording.name, figure, f"Positions on the 80×60 grid. Blinks are taken from {origin}."


def _blinks(recording: Recording) -> np.ndarray:
    postprocessor = Postprocessor("binary_map")
    return np.concatenate([postprocessor.from_events(c.frames[None]).blink[0] for c in recording.chunks()])
