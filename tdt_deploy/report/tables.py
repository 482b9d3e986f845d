"""Results as tables of text, which the terminal, the Markdown summary and the report all show."""

from collections.abc import Mapping
from dataclasses import dataclass

from tdt_deploy.measure.environment import Environment
from tdt_deploy.measure.results import EngineResult, Paced, Results
from tdt_deploy.measure.timing import Latency
from tdt_deploy.metrics import THRESHOLDS_PX
from tdt_deploy.report import paper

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


def tag(index: int) -> str:
    """A, B, C…: an engine's short name in tables and figures."""
    return chr(ord("A") + index)


def figure(value: float | None) -> str:
    """Three significant digits, and never an exponent."""
    if value is None:
        return _BLANK
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}" if value >= 0.001 else f"{value:.4f}"


def named_tables(results: Results) -> dict[str, Table]:
    engines = {tag(index): result for index, result in enumerate(results.results)}
    return {
        "engines": _engines(engines),
        "latency": _latency(engines),
        "ticks": _ticks(engines),
        "paced": paced_table({name: result.paced for name, result in engines.items() if result.paced}),
        "accuracy": _accuracy(engines),
        "shares": _shares(engines),
        "recordings": _recordings(engines),
        "budget": _budget(results),
    }


def tables(results: Results) -> list[Table]:
    """Those that have something to say."""
    return [table for table in named_tables(results).values() if table.rows]


def notes(results: Results) -> list[str]:
    own = [f"{tag(index)}: {note}" for index, result in enumerate(results.results) for note in result.notes]
    scored = any(result.accuracy for result in results.results)
    return [*own, *results.notes, paper.LATENCY_NOTE, *([paper.ACCURACY_NOTE] if scored else [])]


def headlines(results: Results) -> list[str]:
    """The outcome in a few sentences, the verdict first."""
    first, *others = results.results
    lines = [_budget_verdict(results)] if results.budget else []
    result = max(others, key=lambda result: result.speedup_over(first), default=first)
    unit = "a tick" if result.live else "a window" if result.batch == 1 else f"for {result.batch} windows"
    line = f"{result.engine} takes {figure(result.latency_ms.p50)} ms {unit}"
    lines.append(
        line + (f", {figure(result.speedup_over(first))}× the speed of {first.engine}." if others else ".")
    )
    if result.accuracy and first.accuracy:
        against = f", against {pixels(first.accuracy.mean_px)} px" if others else ""
        lines.append(f"Its mean error is {pixels(result.accuracy.mean_px)} px{against}.")
    elif others and result.drift_px is not None:
        lines.append(
            f"Its positions differ by {pixels(result.drift_px)} px on average. There was no truth "
            "to score against."
        )
    else:
        lines.append("Accuracy was not measured.")
    return lines


def _budget_verdict(results: Results) -> str:
    checked = sum(check.met is not None for check in results.budget)
    if results.broken:
        return f"Over budget: {len(results.broken)} of {checked} limits broken."
    return (
        f"Within budget: {checked} of {checked} limits met."
        if checked
        else "Budget not checked: its limits are for other hardware."
    )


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
            r.engine,
            f"{r.runtime} {r.precision}",
            f"cpu ×{r.threads}" if r.device == "cpu" else r.device,
            r.shape,
            figure(r.load_s),
            figure(r.peak_memory_mib),
        ]
        for name, r in engines.items()
    ]
    return Table("Engines", ["", "engine", "runtime", "device", "shape", "load s", "peak MiB"], rows, left=5)


def _latency(engines: dict[str, EngineResult]) -> Table:
    headers = ["", "p50", "p90", "p99", "per window", "per frame", "frames/s", "speed-up", "calls"]
    rows = []
    for name, r in engines.items():
        per_window = _BLANK if r.live else figure(r.latency_ms.p50 / r.batch)
        rates = [per_window, figure(r.frame_ms), figure(r.frames_per_s), f"{figure(r.speedup)}×"]
        rows.append([name, *_percentiles(r.latency_ms), *rates, f"{len(r.latency_ms.samples):,}"])
        if r.device_ms:
            rows.append([f"{name} on device", *_percentiles(r.device_ms)])
    rows.append(["paper's GPU", str(paper.LATENCY_MS)])
    rows = [row + [""] * (len(headers) - len(row)) for row in rows]
    table = Table("Latency of one call, host to host, ms", headers, rows)
    return table if any(r.batch > 1 for r in engines.values()) else table.without("per window")


def _ticks(engines: dict[str, EngineResult]) -> Table:
    live = {name: r.tick_ms for name, r in engines.items() if r.tick_ms}
    rows = [[name, *(figure(part.p50) for part in parts.values())] for name, parts in live.items()]
    return Table("A live tick's parts, p50, ms", ["", *next(iter(live.values()), {})], rows)


def paced_table(replays: Mapping[str, Paced]) -> Table:
    rows = [
        [name, f"{p.ticks:,}", f"{p.missed:,}", f"{p.missed / p.ticks:.2%}"]
        + [figure(ms) for ms in (p.delay_p50_ms, p.delay_p99_ms, p.delay_max_ms)]
        for name, p in replays.items()
    ]
    headers = ["", "ticks", "missed", "share", "delay p50 ms", "p99", "max"]
    return Table("Replay at the sensor's pace, 10 ms deadlines", headers, rows)


def pixels(value: float | None) -> str:
    return _BLANK if value is None else f"{value:.3f}"


def _accuracy(engines: dict[str, EngineResult]) -> Table:
    if not any(r.accuracy for r in engines.values()):
        rows = [[name, pixels(r.drift_px)] for name, r in list(engines.items())[1:] if r.drift_px is not None]
        return Table("Drift, px on the 80×60 grid", ["", "from A"], rows)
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
    table = Table("Error, px on the 80×60 grid", ["", "frames", "mean", "on arrival", "drift from A"], rows)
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


def _recordings(engines: dict[str, EngineResult]) -> Table:
    names = list(engines["A"].accuracy_by_recording)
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
    rows = [[words[check.met], check.engine, check.limit, check.measured] for check in results.budget]
    return Table("Budget", ["", "engine", "limit", "measured"], rows, left=3)
