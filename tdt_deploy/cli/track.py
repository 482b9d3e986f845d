from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tdt_deploy.cli.checkpoint_flags import checkpoint_flags
from tdt_deploy.cli.data_options import data_options
from tdt_deploy.cli.help import FINER, Command, option_in
from tdt_deploy.cli.run_flags import threads_flag
from tdt_deploy.errors import BadInput
from tdt_deploy.spec import DEFAULT_WINDOW

if TYPE_CHECKING:
    from tdt_deploy.dataset import Data


@click.command("track", cls=Command)
@click.argument("data", type=click.Path(path_type=Path))
@click.option("--engine", required=True, metavar="FILE", help="A plan, an .onnx file or a checkpoint.")
@click.option("-o", "--output", required=True, type=click.Path(), help="The CSV file to write.")
@click.option("--video", type=click.Path(), help="Also draw the track over the events, as an .mp4 or a .gif.")
@click.option(
    "--postprocess/--no-postprocess",
    default=True,
    help="Steady the positions and hold them through blinks, or give the network's own.  [default: steady]",
)
@option_in(FINER, "--paper-rule", is_flag=True, help="Post-process by the paper's rule instead, exactly.")
@option_in(
    FINER,
    "--format",
    type=click.Choice(["table", "challenge"]),
    default="table",
    show_default=True,
    help="Our table, or the challenge's row_id,x,y.",
)
@option_in(
    FINER,
    "--rate",
    "rate_hz",
    type=click.Choice([20, 100]),
    help="Rows a second in the challenge's format: 20 for 2024.  [default: the labels', or 100]",
)
@option_in(
    FINER,
    "--window",
    type=click.IntRange(1),
    help=f"Frames a window, for a checkpoint.  [default: {DEFAULT_WINDOW}]",
)
@threads_flag
@data_options("data")
@checkpoint_flags
def command(data: "Data", engine: str, output: str, paper_rule: bool, **rest: Any) -> None:
    """Write the pupil's position in every frame of DATA.

    DATA is a recording, a recording's folder, or any folder above it.
    """
    from tdt_deploy.cli.output import progress_bar, show_notes
    from tdt_deploy.runners.base import RunOptions
    from tdt_deploy.workflows.track import track

    if paper_rule:
        if not rest["postprocess"]:
            raise BadInput("--paper-rule and --no-postprocess ask for different positions. Leave one out.")
        rest["postprocess"] = "paper"
    options = RunOptions(
        **{field.name: rest.pop(field.name) for field in fields(RunOptions) if field.name in rest}
    )
    with progress_bar() as progress:
        done = track(data, engine, output, options=options, progress=progress, **rest)
    show_notes(done.notes)
    if done.held_share is not None:
        click.echo(f"The paper's rule held {done.held_share:.1%} of the frames at an earlier position.")
    plural = "" if done.recordings == 1 else "s"
    click.echo(f"Wrote {done.output}: {done.rows:,} positions from {done.recordings} recording{plural}.")
    if rest["video"]:
        click.echo(f"Wrote {rest['video']}.")
