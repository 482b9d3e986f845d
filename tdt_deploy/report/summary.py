"""For CI: a Markdown job summary, and github-action-benchmark's `customSmallerIsBetter` JSON."""

import re
from collections.abc import Iterable
from typing import Any

from tdt_deploy.measure.results import Results
from tdt_deploy.report.headline import doubts, headlines, other_notes
from tdt_deploy.report.tables import Table, machine, tables

# An underscore between letters or digits is plain text in Markdown, and a colon alone starts nothing.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#@!]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.")


def markdown(title: str, paragraphs: Iterable[str], shown: Iterable[Table], items: Iterable[str]) -> str:
    blocks = [f"## {_text(title)}", *map(_text, paragraphs)]
    for table in shown:
        rule = "|" + "|".join(":--" if i < table.left else "--:" for i in range(len(table.headers))) + "|"
        lines = ["| " + " | ".join(map(_text, row)) + " |" for row in [table.headers, *table.rows]]
        blocks += [f"**{_text(table.title)}**", "\n".join([lines[0], rule, *lines[1:]])]
    blocks.append("\n".join(f"- {_text(item)}" for item in items))
    return "\n\n".join(filter(None, blocks)) + "\n"


def bench_markdown(results: Results) -> str:
    shown = [*tables(results), machine(results.environment)]
    return markdown(
        "tdt-deploy bench",
        [" ".join(headlines(results)), " ".join(doubts(results))],
        shown,
        other_notes(results),
    )


def _text(value: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(value.split()))


def benchmark_entries(results: Results) -> list[dict[str, Any]]:
    entries = []
    for result in results.results:
        medians = result.process_medians_ms()
        extra = f"{result.runtime} {result.precision}, {result.shape}, {results.environment.cpu}"
        spread = f"± {(max(medians) - min(medians)) / 2:.3g}"
        latency = result.latency_ms.p50
        entries.append(
            {"name": f"{result.engine} p50", "unit": "ms", "value": latency, "range": spread, "extra": extra}
        )
        if result.accuracy:
            error = result.accuracy.mean_px
            entries.append(
                {"name": f"{result.engine} mean error", "unit": "px", "value": error, "extra": extra}
            )
    return entries
