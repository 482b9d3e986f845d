import os
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from tdt_deploy import spec
from tdt_deploy.cli.checkpoint_flags import checkpoint_flags
from tdt_deploy.cli.data_options import data_options, validation_data
from tdt_deploy.cli.help import FINER, Command, option_in
from tdt_deploy.cli.run_flags import threads_flag, training_device_flag

if TYPE_CHECKING:
    from tdt_deploy.dataset import Data

_PATH = click.Path(path_type=Path)


@click.command("train", cls=Command)
@click.argument("data", type=_PATH)
@click.option("-o", "--output", required=True, type=_PATH, metavar="FOLDER", help="Where the checkpoints go.")
@click.option(
    "--val", type=_PATH, metavar="DATA", help="Recordings to validate on.  [default: a fifth of DATA]"
)
@click.option(
    "--val-split", type=_PATH, metavar="LIST", help="Validate on these, from --val or else from DATA."
)
@click.option("--recipe", metavar="FILE|NAME", help="Settings, which flags override.  [default: paper]")
@click.option("--init", metavar="CHECKPOINT", help="Fine-tune these weights.")
@click.option("--resume", is_flag=True, help="Go on with the run in FOLDER, if it holds one.")
@checkpoint_flags
@option_in(
    FINER, "--representation", type=click.Choice(get_args(spec.Representation)), help="What a frame holds."
)
@option_in(FINER, "--epochs", type=click.IntRange(1), help="Passes over the data, in each phase.")
@option_in(FINER, "--steps", type=click.IntRange(1), help="Batches, in each phase: in place of --epochs.")
@option_in(FINER, "--batch", type=click.IntRange(1), help="Windows in a step, over all processes.")
@option_in(FINER, "--window", type=click.IntRange(1), help="Frames in a window.")
@option_in(
    FINER,
    "--learning-rate",
    type=float,
    help="The rate before it decays.  [default: 2e-3, or 2e-4 with --init]",
)
@option_in(
    FINER,
    "--precision",
    type=click.Choice(get_args(spec.TrainingPrecision)),
    help="What the convolutions compute in.",
)
@option_in(FINER, "--seed", type=click.IntRange(0), help="Seeds the weights, the batches and dropout.")
@option_in(
    FINER,
    "--format",
    type=click.Choice(get_args(spec.CheckpointFormat)),
    help="How to write the checkpoints: this package's, the authors' key layout, or fp16 safetensors.",
)
@training_device_flag
@threads_flag
@option_in(FINER, "--cache", type=_PATH, metavar="FOLDER", help="Keep the frames here, for later runs too.")
@data_options("data")
def command(
    data: "Data",
    output: Path,
    val: Path | None,
    val_split: Path | None,
    recipe: str | None,
    init: str | None,
    resume: bool,
    without: tuple[spec.Block, ...],
    device: str | None,
    threads: int | None,
    cache: Path | None,
    **flags: Any,
) -> None:
    """Train a TDTracker on labelled recordings, by the paper's recipe unless told otherwise.

    On several GPUs: torchrun --nproc-per-node N -m tdt_deploy train ...
    """
    if flags["epochs"] and flags["steps"]:
        raise click.UsageError("Give --epochs or --steps, not both.")

    import torch

    from tdt_deploy.cli.output import log_line, progress_bar, show_table
    from tdt_deploy.metrics import THRESHOLDS_PX
    from tdt_deploy.training.loop import train
    from tdt_deploy.training.recipe import load_recipe

    flags["ignore_unknown"] = flags["ignore_unknown"] or None  # if not given, the recipe decides
    settings = load_recipe(recipe, **{key: value for key, value in flags.items() if value is not None})
    settings = replace(settings, without=tuple(sorted({*settings.without, *without})))
    validation = validation_data(data, val, val_split)
    if threads:
        torch.set_num_threads(threads)
    run = partial(
        train,
        data,
        output,
        settings,
        validation=validation,
        init=init,
        resume=resume,
        device=device,
        cache=cache,
    )
    if os.environ.get("RANK", "0") != "0":  # under torchrun, the first process speaks for all
        run()
        return
    log = log_line()
    with progress_bar() as progress:
        trained = run(progress=progress, log=log)

    click.echo()
    best, last = trained.history.best(), trained.history.reports[-1]
    if best and best.accuracy and last.accuracy:
        scores = (best.accuracy, last.accuracy)
        rows = [[f"p{pixels}", *(f"{one.within(pixels):.3f}" for one in scores)] for pixels in THRESHOLDS_PX]
        rows.append(["mean px", *(f"{one.mean_px:.2f}" for one in scores)])
        show_table(["held out", f"best (step {best.step})", f"last (step {last.step})"], rows)
        if not best.step:
            click.echo(f"No step did better than the start, so {trained.best} holds the starting weights.")
    written = " and ".join(str(path) for path in (trained.best, trained.last) if path)
    click.echo(f"Trained in {timedelta(seconds=round(trained.history.seconds))}. Wrote {written}")
