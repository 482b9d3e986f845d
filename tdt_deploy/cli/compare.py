import sys
from typing import TYPE_CHECKING, Any

import click

from tdt_deploy import defaults
from tdt_deploy.cli.data_options import data_options
from tdt_deploy.cli.help import FINER, Command, option_in
from tdt_deploy.cli.run_flags import run_flags

if TYPE_CHECKING:
    from tdt_deploy.dataset import Data

_FILE = click.Path()


def _percentage(context: click.Context, parameter: click.Parameter, text: str) -> float:
    try:
        if text.endswith("%"):
            return float(text[:-1]) / 100
    except ValueError:
        pass
    raise click.BadParameter(f"{text!r} is not a percentage. Write it with its sign, like 5%.")


@click.command("compare", cls=Command)
@click.argument("base")
@click.argument("new")
@click.option(
    "--threshold",
    default=f"{defaults.COMPARE_THRESHOLD:.0%}",
    show_default=True,
    callback=_percentage,
    metavar="PERCENT",
    help="How much slower NEW may be.",
)
@click.option("--data", metavar="DATA", help="Recordings to judge the answers on.  [default: simulated eyes]")
@data_options("data")
@option_in(
    FINER,
    "--max-loss",
    type=float,
    metavar="PX",
    help=f"How much NEW's mean error on labelled DATA may grow.  [default: {defaults.COMPARE_LOSS_PX}]",
)
@option_in(
    FINER, "--base-python", metavar="PATH", help="Run BASE in this interpreter's installation of tdt-deploy."
)
@run_flags
@option_in(
    FINER,
    "--seconds",
    default=defaults.COMPARE_S,
    show_default=True,
    metavar="S",
    help="When to give up as inconclusive.",
)
@click.option("--json", "json_path", type=_FILE, metavar="FILE", help="Write the verdict and its figures.")
@click.option("--markdown", type=_FILE, metavar="FILE", help="Write a job summary.")
def command(
    base: str, new: str, data: "Data | None", json_path: str | None, markdown: str | None, **options: Any
) -> None:
    """Judge whether NEW is slower or less accurate than BASE.

    Both are engines, which are measured now, or both are files from `bench --json`.

    Exit codes: 0 pass, 1 regression, 3 not comparable, 4 inconclusive.
    """
    from tdt_deploy.cli.output import progress_bar, show_notes, show_table
    from tdt_deploy.files import write_atomic
    from tdt_deploy.measure.verdict import EXIT_CODES
    from tdt_deploy.outputs import COMPARISON, SUMMARY, check_outputs
    from tdt_deploy.report.comparison import comparison_markdown, comparison_table, verdict_lines
    from tdt_deploy.storage import write_json
    from tdt_deploy.workflows.compare import compare

    check_outputs([(json_path, COMPARISON), (markdown, SUMMARY)], [base, new])
    with progress_bar() as progress:
        comparison = compare(base, new, data=data, progress=progress, **options)
    table = comparison_table(comparison)
    show_table(table.headers, table.rows, left=table.left)
    show_notes(comparison.notes)
    for line in verdict_lines(comparison):
        click.secho(line, bold=True)
    if json_path:
        write_json(json_path, comparison)
    if markdown:
        write_atomic(markdown, comparison_markdown(comparison))
    sys.exit(EXIT_CODES[comparison.verdict])
