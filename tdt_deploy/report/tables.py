"""Results as tables of text, which the terminal, the Markdown summary and the report all show."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tdt_deploy.measure.environment import Environment
from tdt_deploy.measure.quality import Quality
from tdt_deploy.measure.results import EngineResult, Paced, Profile, Results
from tdt_deploy.measure.timing import Latency
from tdt_deploy.metrics import THRESHOLDS_PX
from tdt_deploy.report import paper
from tdt_deploy.runners.open import split_engine

_BLANK = "–"


@dataclass(frozen=True)
class Table:
    title: str
    headers: list[str]
    rows: list[list[str]]
    left: int = 1  # how many columns hold text, not numbers

    def without(self, header: str) -> "Table":
        at = self.headers.index(header)
        headers, *rows = (row[:at] + row[at + 1 :] for row in [self.headers, *self.rows])
        return Table(self.title, headers, rows, self.left)


def short_names(engines: Sequence[str]) -> list[str]:
    """Each engine's file name, with as much of its runtime and folders as tells it from the others."""

    def forms(engine: str) -> list[str]:
        runtime, path = split_engine(engine)
        ends = [str(Path(*path.parts[-count:])) for count in range(1, len(path.parts) + 1)]
        return [f"{runtime.name}:{end}" if runtime else end for end in ends]

    own = [forms(engine) for engine in engines]
    names = [
        next((form for form in mine if all(form not in other for other in own if other != mine)), engine)
        for engine, mine in zip(engines, own, strict=True)
    ]
    return [name if names.count(name) == 1 else f"{name} ({n})" for n, name in enumerate(names, 1)]


def by_name(results: Results) -> dict[str, EngineResult]:
    names = short_names([result.engine for result in results.results])
    return dict(zip(names, results.results, strict=True))


def beside_paper(results: Results) -> bool:
    """The paper's latency is of a GPU and perhaps a whole window, which says nothing of a CPU's tick."""
    return not any(result.live and result.device == "cpu" for result in results.results)


def figure(value: float | None) -> str:
    """Three significant digits, and never an exponent."""
    if value is None:
        return _BLANK
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}" if value >= 0.001 else f"{value:.4f}"


def named_tables(results: Results) -> dict[str, Table]:
    engines = by_name(results)
    qualities = {name: result.postprocessed for name, result in engines.items() if result.postprocessed}
    return {
        "engines": _engines(engines),
        "latency": _latency(engines, beside_paper(results)),
        "ticks": _ticks(engines),
        "paced": _paced({name: result.paced for name, result in engines.items() if result.paced}),
        "accuracy": _accuracy(engines),
        "shares": _shares(engines),
        "postprocessed": _postprocessed(qualities),
        "blinks": _blinks(qualities),
        "recordings": _recordings(engines),
        "budget": _budget(results),
    }


def profiles(results: Results) -> list[Table]:
    return [_profile(name, result.profile) for name, result in by_name(results).items() if result.profile]


def tables(results: Results) -> list[Table]:
    """Those that have something to say, with the budget last."""
    *most, budget = named_tables(results).values()
    return [table for table in [*most, *profiles(results), budget] if table.rows]


def notes(results: Results) -> list[str]:
    found = [f"{name}: {note}" for name, result in by_name(results).items() for note in result.notes]
    found += results.notes
    if beside_paper(results):
        found.append(paper.LATENCY_NOTE)
    if any(result.accuracy for result in results.results):
        found.append(paper.ACCURACY_NOTE)
    return found


def machine(environment: Environment) -> Table:
    gpu = environment.gpu
    rows = [
        ["CPU", f"{environment.cpu}, {environment.cores} cores"],
        ["Vector extensions", " ".join(environment.vector_extensions) or "none"],
        [
            "GPU",
            "; ".join(filter(None, [gpu.name, gpu.clocks, gpu.power_mode, gpu.driver])) if gpu else "none",
        ],
        ["System", environment.system],
        ["Versions", ", ".join(f"{name} {version}" for name, version in environment.versions.items())],
    ]
    return Table("Machine", ["", ""], rows, left=2)


def _percentiles(latency: Latency) -> list[str]:
    return [figure(latency.p50), figure(latency.p90), figure(latency.p99)]


def _engines(engines: dict[str, EngineResult]) -> Table:
    rows = [
        [
            name,
            f"{r.runtime} {r.precision}",
            r.processor,
            r.shape,
            figure(r.load_s),
            figure(r.peak_memory_mib),
        ]
        for name, r in engines.items()
    ]
    return Table("Engines", ["", "runtime", "device", "shape", "load s", "peak MiB"], rows, left=4)


def _latency(engines: dict[str, EngineResult], with_paper: bool) -> Table:
    headers = [
        "",
        "p50",
        "p90",
        "p99",
        "per window",
        "per frame",
        "frames/s",
        "speed-up",
        "95% interval",
        "calls",
    ]
    rows = []
    for name, r in engines.items():
        per_window = _BLANK if r.live else figure(r.latency_ms.p50 / r.batch)
        rates = [per_window, figure(r.frame_ms), figure(r.frames_per_s), f"{figure(r.speedup)}×"]
        interval = " to ".join(map(figure, r.speedup_interval or ()))
        rows.append([name, *_percentiles(r.latency_ms), *rates, interval, f"{len(r.latency_ms.samples):,}"])
        if r.device_ms:
            rows.append([f"{name} on device", *_percentiles(r.device_ms)])
    if with_paper:
        rows.append(["paper's GPU", str(paper.LATENCY_MS)])
    rows = [row + [""] * (len(headers) - len(row)) for row in rows]
    table = Table("Latency of one call, host to host, ms", headers, rows)
    if len(engines) == 1:
        table = table.without("speed-up").without("95% interval")
    return table if any(r.batch > 1 for r in engines.values()) else table.without("per window")


def _ticks(engines: dict[str, EngineResult]) -> Table:
    live = {name: r.tick_ms for name, r in engines.items() if r.tick_ms}
    rows = [[name, *(figure(part.p50) for part in parts.values())] for name, parts in live.items()]
    return Table("A live tick's parts, p50, ms", ["", *next(iter(live.values()), {})], rows)


def _paced(replays: Mapping[str, Paced]) -> Table:
    rows = [
        [name, f"{p.ticks:,}", f"{p.missed:,}", f"{p.missed / p.ticks:.2%}"]
        + [figure(ms) for ms in (p.delay_p50_ms, p.delay_p99_ms, p.delay_max_ms)]
        + [_share(p.core_share)]
        for name, p in replays.items()
    ]
    headers = ["", "ticks", "missed", "share", "delay p50 ms", "p99", "max", "of a core"]
    return Table("Replay at the sensor's pace, 10 ms deadlines", headers, rows)


def pixels(value: float | None) -> str:
    return _BLANK if value is None else f"{value:.3f}"


def _accuracy(engines: dict[str, EngineResult]) -> Table:
    if not any(r.accuracy for r in engines.values()):
        rows = [[name, pixels(r.drift_px)] for name, r in list(engines.items())[1:] if r.drift_px is not None]
        return Table("Drift, px on the 80×60 grid", ["", f"from {next(iter(engines))}"], rows)
    rows = [
        [
            name,
            f"{r.accuracy.frames:,}",
            pixels(r.accuracy.mean_px),
            pixels(r.accuracy_on_arrival.mean_px if r.accuracy_on_arrival else None),
            pixels(r.drift_px),
        ]
        for name, r in engines.items()
        if r.accuracy
    ]
    rows.append(["paper", "", str(paper.MEAN_PX), "", ""])
    table = Table(
        "The network's own error, px on the 80×60 grid",
        ["", "frames", "mean", "on arrival", "drift from the first"],
        rows,
    )
    return table if any(r.accuracy_on_arrival for r in engines.values()) else table.without("on arrival")


def _percent(share: float | None) -> str:
    return "" if share is None else f"{100 * share:.1f}"


def _shares(engines: dict[str, EngineResult]) -> Table:
    rows = [
        [name, *(_percent(r.accuracy.within(k)) for k in THRESHOLDS_PX)]
        for name, r in engines.items()
        if r.accuracy
    ]
    if rows:
        rows.append(["paper", *(_percent(paper.SHARE_WITHIN_PX.get(k)) for k in THRESHOLDS_PX)])
    return Table("Frames within K px, %", ["", *(f"p{k}" for k in THRESHOLDS_PX)], rows)


def _share(share: float | None) -> str:
    return _BLANK if share is None else f"{share:.1%}"


def _postprocessed(qualities: dict[str, Quality]) -> Table:
    rows = [
        [
            name,
            *map(pixels, (q.mean_px, q.jitter_px, q.network_jitter_px)),
            _BLANK if q.lag_frames is None else str(q.lag_frames),
            _share(q.valid),
        ]
        for name, q in qualities.items()
    ]
    headers = ["", "mean px", "jitter px", "jitter before", "lag, frames", "valid"]
    return Table("After post-processing", headers, rows)


def _blinks(qualities: dict[str, Quality]) -> Table:
    rows = [
        [name, *map(str, (q.blinks.labelled, q.blinks.found, q.blinks.false))]
        + [_share(share) for share in (q.blink_precision, q.blink_recall)]
        for name, q in qualities.items()
    ]
    return Table("Blinks", ["", "labelled", "found", "false", "precision", "recall"], rows)


def _profile(name: str, profile: Profile) -> Table:
    def row(label: str, ms: float, multiply_adds: int | None) -> list[str]:
        millions = figure(multiply_adds / 1e6) if multiply_adds else ""
        return [label, figure(ms), _share(ms / profile.total_ms), millions]

    rows = [row(layer.name, layer.ms, layer.multiply_adds) for layer in profile.layers]
    rows.append(row("total", profile.total_ms, sum(layer.multiply_adds or 0 for layer in profile.layers)))
    rows.append(["unprofiled call", figure(profile.call_ms), "", ""])
    return Table(f"Layers of {name}", ["layer", "ms", "share", "M multiply-adds a frame"], rows)


def _recordings(engines: dict[str, EngineResult]) -> Table:
    names = list(next(iter(engines.values())).accuracy_by_recording)
    rows = [
        [recording, name, f"{a.frames:,}", *map(_percent, (a.p1, a.p2, a.p3, a.p5, a.p10)), pixels(a.mean_px)]
        for recording in (names if len(names) > 1 else [])
        for name, r in engines.items()
        if (a := r.accuracy_by_recording.get(recording))
    ]
    headers = ["recording", "", "frames", "p1", "p2", "p3", "p5", "p10", "mean px"]
    return Table("By recording", headers, rows, left=2)


def _budget(results: Results) -> Table:
    words = {True: "met", False: "BROKEN", None: "skipped"}
    names = {result.engine: name for name, result in by_name(results).items()}
    rows = [[words[check.met], names[check.engine], check.limit, check.measured] for check in results.budget]
    return Table("Budget", ["", "engine", "limit", "measured"], rows, left=3)
