from typing import get_args

import click

from tdt_deploy.spec import Representation


@click.command("postprocess")
@click.option(
    "-o", "--output", required=True, type=click.Path(), metavar="FILE.onnx", help="The graph to write."
)
@click.option(
    "--representation",
    type=click.Choice(get_args(Representation)),
    default="binary_map",
    show_default=True,
    help="The frames that the engine reads.",
)
def command(output: str, representation: Representation) -> None:
    """Write the post-processing as an ONNX graph, to run after any engine from C++."""
    from tdt_deploy.files import write_atomic
    from tdt_deploy.outputs import POSTPROCESSING, check_output
    from tdt_deploy.postprocess.graph import postprocess_graph

    path = check_output(output, POSTPROCESSING)
    write_atomic(path, postprocess_graph(representation).SerializeToString())
    click.echo(f"Wrote {path}: from an engine's frames and logits to xy, blink and valid.")
