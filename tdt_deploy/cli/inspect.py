from typing import TYPE_CHECKING, Any

import click

from tdt_deploy.cli.checkpoint_flags import checkpoint_flags
from tdt_deploy.cli.data_options import data_options
from tdt_deploy.cli.help import Command
from tdt_deploy.spec import CheckpointOptions

if TYPE_CHECKING:
    from tdt_deploy.dataset import Data


@click.command("inspect", cls=Command)
@click.argument("file", type=click.Path())
@checkpoint_flags
@data_options("file")
def command(file: "Data", **reading: Any) -> None:
    """Say what a checkpoint, an ONNX file, an engine, a ranges file or a recording holds."""
    from tdt_deploy.cli.output import show_table
    from tdt_deploy.workflows.describe import describe_file

    show_table(["", ""], describe_file(file, CheckpointOptions(**reading)), str(file.path), left=2)
