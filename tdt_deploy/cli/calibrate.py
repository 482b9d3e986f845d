from typing import TYPE_CHECKING, Any, get_args

import click

from tdt_deploy.cli.checkpoint_flags import checkpoint_flags
from tdt_deploy.cli.data_options import data_options
from tdt_deploy.cli.help import Command
from tdt_deploy.spec import CheckpointOptions, Method

if TYPE_CHECKING:
    from tdt_deploy.dataset import Data


@click.command("calibrate", cls=Command)
@click.argument("checkpoint", type=click.Path())
@click.option(
    "--data", type=click.Path(), metavar="DATA", required=True, help="Recordings. They need no labels."
)
@click.option(
    "-o", "--output", type=click.Path(), metavar="RANGES.json", required=True, help="The file to write."
)
@click.option("--recipe", metavar="FILE|NAME", help="Which windows to take: default, quick, thorough.")
@click.option(
    "--method",
    type=click.Choice(get_args(Method)),
    help="How to choose the ranges: resting, or a baseline.  [default: resting]",
)
@data_options("data")
@checkpoint_flags
def command(
    checkpoint: str,
    data: "Data",
    output: str,
    recipe: str | None,
    method: Method | None,
    **reading: Any,
) -> None:
    """Measure activation ranges for int8, once for many exports."""
    from tdt_deploy.cli.output import progress_bar, show_notes, show_table
    from tdt_deploy.model.checkpoint import load_checkpoint
    from tdt_deploy.workflows.calibrate import calibrate

    loaded = load_checkpoint(checkpoint, CheckpointOptions(**reading))
    with progress_bar() as progress:
        calibrated = calibrate(loaded, data, output, recipe, method, progress)
    rows = [
        [
            kind,
            str(len(windows)),
            str(len({window.recording for window in windows})),
            f"{min(window.burst for window in windows):,} to {max(window.burst for window in windows):,}",
        ]
        for kind, windows in calibrated.selection.calibration.items()
        if windows
    ]
    used = calibrated.ranges.calibration
    title = f"Wrote {output}: {used.method} method, {used.frames:,} frames"
    show_table(["chosen for", "windows", "recordings", "events in the busiest slice"], rows, title)
    show_notes(loaded.notes)
