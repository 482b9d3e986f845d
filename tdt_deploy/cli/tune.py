from typing import TYPE_CHECKING, Any

import click

from tdt_deploy import defaults
from tdt_deploy.cli.checkpoint_flags import checkpoint_flags
from tdt_deploy.cli.data_options import data_options
from tdt_deploy.cli.help import FINER, Command, option_in
from tdt_deploy.cli.run_flags import threads_flag
from tdt_deploy.spec import DEFAULT_WINDOW

if TYPE_CHECKING:
    from tdt_deploy.workflows.tune import Trial


@click.command("tune", cls=Command)
@click.argument("checkpoint", type=click.Path())
@click.option(
    "--data", type=click.Path(), metavar="DATA", required=True, help="Recordings to calibrate and judge on."
)
@click.option(
    "-o",
    "--output",
    type=click.Path(),
    metavar="OUT",
    required=True,
    help="NAME.onnx tries the CPU runtimes, NAME.engine TensorRT, and NAME all that run here.",
)
@click.option(
    "--max-loss",
    default=defaults.TUNE_LOSS_PX,
    show_default=True,
    metavar="PX",
    help="Allowed growth of the mean error or, without labels, drift.",
)
@option_in(
    FINER,
    "--max-drift",
    default=defaults.MAX_DRIFT_PX,
    show_default=True,
    metavar="PX",
    help="Allowed mean drift from PyTorch.",
)
@option_in(FINER, "--window", default=DEFAULT_WINDOW, show_default=True, help="Frames a window.")
@option_in(FINER, "--batch", default=1, show_default=True, help="Windows a call.")
@click.option("--live", is_flag=True, help="Tune a live step, not a window.")
@click.option("--lookahead", type=int, metavar="N", help="A live step answers N frames late.  [default: 0]")
@threads_flag
@option_in(
    FINER,
    "--seconds",
    default=defaults.TIMING_S,
    show_default=True,
    metavar="S",
    help="How long to time each finalist.",
)
@data_options("data")
@checkpoint_flags
def command(**options: Any) -> None:
    """Find the fastest runtime, precision and graph form on this machine that keeps the answers."""
    from tdt_deploy.cli.output import progress_bar, show_notes, show_table
    from tdt_deploy.workflows.tune import tune

    with progress_bar() as progress:
        tuned = tune(progress=progress, **options)
    reference = tuned.reference
    headers = ["runtime", "precision", "convs", "scan", "GRU", "outcome", "p50 ms", "loss px", "drift px"]
    rows = [_row(trial, trial is tuned.trials[0]) for trial in tuned.trials]
    show_table(headers, rows, f"Tried on {len(reference.xy):,} frames of {reference.sample.name}", left=6)
    basis = (
        "growth of the mean error against the labels"
        if reference.labelled
        else "drift: the data has no labels"
    )
    show_notes([f"The loss is the {basis}.", *tuned.exported.notes])
    click.echo(f"Wrote {tuned.exported.paths[0]} and its recipe, {tuned.recipe}")


def _row(trial: "Trial", won: bool) -> list[str]:
    options = trial.options
    return [
        str(options.runtime),
        options.precision + (f", float {' '.join(options.float_layers)}" if options.float_layers else ""),
        *(part or "" for part in (options.convs, options.scan, options.gru)),
        "winner" if won else "finalist" if trial.finalist else trial.dropped or "slower",
        f"{trial.latency_ms:.3g}" if trial.latency_ms else "",
        *((f"{trial.loss.px:+.3f}", f"{trial.loss.drift_px:.3f}") if trial.loss else ("", "")),
    ]
