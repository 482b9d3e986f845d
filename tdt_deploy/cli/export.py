from typing import Any, get_args

import click
from click.core import ParameterSource

from tdt_deploy import defaults
from tdt_deploy.cli.checkpoint_flags import checkpoint_flags
from tdt_deploy.cli.data_options import data_options
from tdt_deploy.cli.help import FINER, Command, option_in
from tdt_deploy.runtimes import STYLES
from tdt_deploy.spec import DEFAULT_WINDOW, ConvForm, GruForm, LiveForm, Precision, ScanForm


def _choice(kind: object) -> click.Choice:
    return click.Choice(get_args(kind))


@click.command("export", cls=Command)
@click.argument("checkpoint", type=click.Path())
@click.option(
    "-o", "--output", type=click.Path(), metavar="OUT", help="A name that ends in .onnx or .engine."
)
@click.option(
    "--precision",
    type=_choice(Precision),
    help="What the convolutions compute in. int8 needs --calib.  [default: fp32]",
)
@click.option(
    "--runtime",
    type=click.Choice(STYLES),
    help="What will run it.  [default: onnxruntime, or tensorrt for an .engine]",
)
@click.option(
    "--calib", type=click.Path(), metavar="DATA", help="Recordings to calibrate and check on, or RANGES.json."
)
@data_options("calib")
@option_in(
    FINER,
    "--calib-recipe",
    metavar="FILE|NAME",
    help="Which windows to calibrate on: default, quick, thorough.",
)
@option_in(FINER, "--window", type=int, help=f"Frames a window.  [default: {DEFAULT_WINDOW}]")
@option_in(FINER, "--batch", type=int, help="Windows a call.  [default: 1]")
@click.option("--live", is_flag=True, help="A step graph: one frame in, one position out.")
@click.option("--lookahead", type=int, metavar="N", help="A live step answers N frames late.  [default: 0]")
@option_in(
    FINER, "--live-form", type=_choice(LiveForm), help="How a live step runs.  [default: to suit the network]"
)
@click.option(
    "--gpu-arch", metavar="smXX", help="Build for this GPU architecture.  [default: this machine's]"
)
@option_in(
    FINER,
    "--max-drift",
    type=float,
    metavar="PX",
    help=f"Fail past this mean drift.  [default: {defaults.MAX_DRIFT_PX}]",
)
@click.option(
    "--recipe",
    metavar="FILE|NAME",
    help="Options from TOML, or: cpu, cpu-openvino, cpu-arm, rtx4090, jetson-orin, live.",
)
@option_in(FINER, "--float-input", is_flag=True, help="Take float32 frames (code / 15), not uint8 codes.")
@option_in(
    FINER, "--float-layer", "float_layers", multiple=True, metavar="CONV", help="Keep this layer out of int8."
)
@option_in(FINER, "--convs", type=_choice(ConvForm), help="3-D convolutions, or 2-D with time as the batch.")
@option_in(FINER, "--scan", type=_choice(ScanForm), help="Mamba's scan as a loop, or in log depth with none.")
@option_in(FINER, "--gru", type=_choice(GruForm), help="The GRU as ONNX's operator, or step by step.")
@option_in(
    FINER,
    "--triton-repository",
    type=click.Path(),
    metavar="DIR",
    help="Add the model to a Triton server's repository.",
)
@checkpoint_flags
def command(checkpoint: str, **options: Any) -> None:
    """Turn a checkpoint into an ONNX file or a TensorRT engine, checked against PyTorch."""
    from tdt_deploy.cli.output import progress_bar, show_notes, show_table
    from tdt_deploy.workflows.describe import manifest_rows
    from tdt_deploy.workflows.export import export

    source = click.get_current_context().get_parameter_source
    typed = {name: value for name, value in options.items() if source(name) != ParameterSource.DEFAULT}
    with progress_bar() as progress:
        exported = export(checkpoint, progress=progress, **typed)
    show_table(
        ["", ""], manifest_rows(exported.manifest), f"Wrote {' and '.join(map(str, exported.paths))}", left=2
    )
    show_notes(exported.notes)
