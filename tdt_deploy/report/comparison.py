"""A comparison, as the terminal and the Markdown summary show it."""

from tdt_deploy.measure.verdict import Comparison
from tdt_deploy.report.summary import markdown
from tdt_deploy.report.tables import Table, figure, pixels
from tdt_deploy.spec import SIMULATED

_COUNTS = {"multiply_adds": "multiply-adds a frame", "nodes": "nodes", "layers": "layers", "bytes": "bytes"}


def comparison_table(comparison: Comparison) -> Table:
    sides = [(name, side) for f in comparison.findings for name, side in (("BASE", f.base), ("NEW", f.new))]
    known = [key for key in _COUNTS if any(getattr(side.counts, key) for _, side in sides)]
    rows = [
        [name, side.engine, figure(side.p50_ms), pixels(side.mean_px)]
        + [f"{count:,}" if (count := getattr(side.counts, key)) else "" for key in known]
        for name, side in sides
    ]
    simulated = any(finding.scored_on == SIMULATED for finding in comparison.findings)
    error = f"mean error px, {SIMULATED}" if simulated else "mean error px"
    return Table("Engines", ["", "engine", "p50 ms", error, *(_COUNTS[key] for key in known)], rows, left=2)


def verdict_lines(comparison: Comparison) -> list[str]:
    lines = []
    for finding in comparison.findings:
        engine = f" ({finding.new.engine})" if len(comparison.findings) > 1 else ""
        lines.append(f"{finding.verdict.capitalize()}{engine}: {finding.reason}")
    return lines


def comparison_markdown(comparison: Comparison) -> str:
    title = f"tdt-deploy compare: {comparison.verdict}"
    return markdown(title, verdict_lines(comparison), [comparison_table(comparison)], comparison.notes)
