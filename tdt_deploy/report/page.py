"""One self-contained HTML page, with no script and no request to the network."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources

import jinja2

from tdt_deploy.measure.diagnosis import diagnose
from tdt_deploy.measure.results import Results
from tdt_deploy.measure.scoring import Truths
from tdt_deploy.measure.session import Measured
from tdt_deploy.measure.worst import WorstFrame
from tdt_deploy.report import figures, headline, tables
from tdt_deploy.report.diagnosis import cause_sentence, diagnosis_tables

_MOST_RECORDINGS = 12


@dataclass(frozen=True)
class _Recording:
    name: str
    figure: figures.Drawn
    blinks_from: str
    causes: list[str]  # a sentence for each engine, if there are labels
    breakdown: list[tables.Table]


def render_report(
    results: Results,
    truths: Truths | None = None,
    measured: Sequence[Measured] = (),
    worst: Sequence[WorstFrame] = (),
) -> str:
    """`measured` holds each engine's tracks on the recordings of `truths`."""
    engines, environment, named = results.results, results.environment, tables.by_name(results)
    scored, lookaheads = engines[0].accuracy, {r.lookahead for r in engines if r.accuracy_on_arrival}
    with figures.style():
        drawn = {
            "latency": figures.latency(named, tables.beside_paper(results)),
            "shares": scored and figures.shares(engines),
            "trade_off": (scored or (truths and len(engines) > 1)) and figures.trade_off(engines),
            "lookahead": len(lookaheads) > 1 and figures.lookahead(engines),
        }
        recordings = list(_recordings(results, truths, measured)) if truths else []
        drawn_frames = [(frame, figures.worst_frame(frame, list(named))) for frame in worst]
    on_gpu = any(result.device == "cuda" for result in engines)
    source = resources.files("tdt_deploy.report").joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return template.render(
        outcome="fail" if results.broken else "pass" if any(check.met for check in results.budget) else "",
        hardware=environment.gpu.name if on_gpu and environment.gpu else environment.cpu,
        headlines=headline.headlines(results),
        doubts=headline.doubts(results),
        marks={name: (figures.colour(index), figures.symbol(index)) for index, name in enumerate(named)},
        beside_paper=tables.beside_paper(results),
        tables=tables.named_tables(results),
        profiles=tables.profiles(results),
        figures=drawn,
        recordings=recordings,
        recordings_left_out=len(truths.recordings) - len(recordings) if truths else 0,
        worst=drawn_frames,
        notes=headline.other_notes(results),
        machine=tables.machine(environment),
        command=results.command,
    )


def _recordings(results: Results, truths: Truths, measured: Sequence[Measured]) -> Iterator[_Recording]:
    """The hardest first."""

    def error_px(index: int) -> float:
        name = truths.recordings[index].name
        scores = [result.accuracy_by_recording.get(name) for result in results.results]
        return max(score.mean_px if score else 0 for score in scores)

    named = tables.by_name(results)
    for index in sorted(range(len(truths.recordings)), key=error_px, reverse=True)[:_MOST_RECORDINGS]:
        truth, eye, tracks = (
            truths.truths[index],
            truths.movements[index],
            [own.tracks[index] for own in measured],
        )
        closed, origin = (
            (eye.closed, "the labels") if eye and eye.closed.any() else (tracks[0].blink, "the tracker")
        )
        found = {
            name: diagnose(named[name], track, truth.xy, eye)
            for name, track in zip(named, tracks, strict=True)
            if truth and eye
        }
        yield _Recording(
            truths.recordings[index].name,
            figures.track([track.xy for track in tracks], truth.xy if truth else None, closed),
            origin,
            [cause_sentence(name, own) for name, own in found.items()],
            diagnosis_tables(found) if found else [],
        )
