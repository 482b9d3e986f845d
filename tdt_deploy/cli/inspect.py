from typing import Any

import click

from tdt_deploy.cli.checkpoint_flags import checkpoint_flags
from tdt_deploy.spec import CheckpointOptions


@click.command("inspect")
@click.argument("file", type=click.Path())
@checkpoint_flags
def command(file: str, **reading: Any) -> None:
    """Say what a checkpoint, an ONNX file, an engine or a ranges file holds."""
    from tdt_deploy.cli.output import show_table
    from tdt_deploy.workflows.describe import describe_file

    show_table(["", ""], describe_file(file, CheckpointOptions(**reading)), file, left=2)
