from typing import TYPE_CHECKING, Any

import click

from tdt_deploy import defaults
from tdt_deploy.cli.data_options import data_options
from tdt_deploy.cli.help import FINER, Command, option_in
from tdt_deploy.cli.run_flags import run_flags
from tdt_deploy.errors import CheckFailed, Unavailable

if TYPE_CHECKING:
    from tdt_deploy.measure.results import Results

_FILE: dict[str, Any] = {"type": click.Path(), "metavar": "FILE"}


def _numbers(context: click.Context, parameter: click.Parameter, text: str | None) -> list[int]:
    try:
        return sorted({int(word) for word in text.split(",")}) if text else []
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of frame counts, like 0,3,10.") from None


@click.command("bench", cls=Command)
@click.option(
    "--engine",
    "engines",
    multiple=True,
    required=True,
    metavar="[RUNTIME:]PATH",
    help="A checkpoint, ONNX file or TensorRT plan. Repeat it; the first is the reference.",
)
@click.option("--data", metavar="DATA", help="Recordings to time on, and to score against their labels.")
@data_options("data")
@run_flags
@option_in(
    FINER,
    "--seconds",
    default=defaults.TIMING_S,
    show_default=True,
    metavar="S",
    help="How long to time each engine.",
)
@option_in(
    FINER,
    "--processes",
    default=defaults.BENCH_PROCESSES,
    show_default=True,
    metavar="N",
    help="Fresh processes that share that time.",
)
@option_in(
    FINER,
    "--paced",
    is_flag=True,
    help="Replay DATA through live engines at the sensor's pace: missed deadlines, and CPU use.",
)
@click.option(
    "--profile", is_flag=True, help="Time each layer with the runtime's profiler, after the timed calls."
)
@option_in(
    FINER,
    "--lookahead",
    callback=_numbers,
    metavar="N,N,…",
    help="Add the first engine, a checkpoint, in live form at these lookaheads. --html plots them.",
)
@click.option("--budget", **_FILE, help="Limits in TOML. Exit 1 if one is broken.")
@click.option("--json", **_FILE, help="Write the results, with every sample.")
@click.option("--html", **_FILE, help="Write a report as one page.")
@option_in(
    FINER,
    "--worst-frames",
    default=0,
    metavar="N",
    help="Show the N worst (with no labels, least confident) frames in the report. They picture DATA.",
)
@option_in(FINER, "--markdown", **_FILE, help="Write a job summary.")
@option_in(
    FINER, "--benchmark-json", **_FILE, help="Write github-action-benchmark's customSmallerIsBetter JSON."
)
def command(engines: tuple[str, ...], **options: Any) -> None:
    """Measure engines' latency and accuracy, side by side."""
    from tdt_deploy.cli.output import progress_bar
    from tdt_deploy.workflows.bench import bench

    with progress_bar() as progress:
        results = bench(engines, progress=progress, **options)
    show_results(results)
    for path in filter(None, (options[name] for name in ("json", "html", "markdown", "benchmark_json"))):
        click.echo(f"Wrote {path}")
    if results.broken:
        broken = "; ".join(
            f"{check.engine} needs {check.limit}, and has {check.measured}" for check in results.broken
        )
        raise CheckFailed(f"The budget {options['budget']} is broken: {broken}.")
    if results.budget and not any(check.met for check in results.budget):
        raise Unavailable(
            f"Every limit in the budget {options['budget']} is for other hardware, so nothing was checked. "
            f"Add one for this machine: {results.environment.cpu}."
        )


def show_results(results: "Results") -> None:
    from tdt_deploy.cli.output import show_notes, show_table
    from tdt_deploy.report import headline, tables

    for table in tables.tables(results):
        show_table(table.headers, table.rows, table.title, table.left)
    show_notes(headline.other_notes(results))
    click.secho("\n" + " ".join(headline.headlines(results)), bold=True)
    for doubt in headline.doubts(results):
        click.echo(f"- {doubt}")
