from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tdt_deploy import defaults
from tdt_deploy.cli.checkpoint_flags import checkpoint_flags
from tdt_deploy.cli.data_options import data_options, validation_data
from tdt_deploy.cli.help import FINER, Command, option_in
from tdt_deploy.cli.run_flags import training_device_flag
from tdt_deploy.errors import CheckFailed

if TYPE_CHECKING:
    from tdt_deploy.dataset import Data
    from tdt_deploy.workflows.judge_student import Judged


@click.command("compress", cls=Command)
@click.argument("checkpoint", type=click.Path())
@click.option("--data", metavar="DATA", required=True, help="Recordings to learn from. They need no labels.")
@click.option("-o", "--output", metavar="OUT.safetensors", required=True, help="The student to write.")
@click.option(
    "--size",
    default=defaults.STUDENT_SIZE,
    show_default=True,
    metavar="NAME|FILE",
    help="small, tiny, or a recipe.",
)
@click.option("--live", is_flag=True, help="Make a causal student, for export --live.")
@click.option(
    "--lookahead", default=0, show_default=True, metavar="N", help="A live student answers N frames late."
)
@click.option(
    "--minutes",
    default=defaults.STUDENT_MINUTES,
    show_default=True,
    help="The effort. Raise it to extend a run that was kept.",
)
@click.option("--val", metavar="DATA", help="Recordings to judge on.  [default: an eighth of DATA]")
@click.option("--val-split", type=Path, metavar="LIST", help="Judge on these, from --val or else from DATA.")
@option_in(
    FINER,
    "--max-loss",
    type=float,
    metavar="PX",
    help="Allowed growth of the mean error or, without labels, drift.  "
    f"[default: {defaults.STUDENT_LOSS_PX} of error, {defaults.STUDENT_DRIFT_PX} of drift]",
)
@training_device_flag
@data_options("data")
@checkpoint_flags
def command(data: "Data", val: str | None, val_split: Path | None, **options: Any) -> None:
    """Distil a checkpoint into a much smaller and faster network, and judge the two side by side."""
    from tdt_deploy.cli.output import log_line, progress_bar, show_notes, show_table
    from tdt_deploy.workflows.compress import compress

    validation = validation_data(data, val, val_split)
    log = log_line()
    with progress_bar() as progress:
        done = compress(data=data, validation=validation, progress=progress, log=log, **options)
    teacher, student = (_column(side, done.live) for side in (done.teacher, done.student))
    title = f"\nOn {done.student.frames:,} frames that the student never saw"
    show_table(["", "teacher", "student"], [[name, teacher[name], student[name]] for name in teacher], title)
    show_notes(done.notes)
    if not done.passed:
        lost = "has a mean error that is" if done.student.accuracy else "drifts"
        raise CheckFailed(
            f"The student {lost} {done.loss_px:.2f} px from the teacher's, past --max-loss. The run is "
            f"kept, with the student as {done.path}. Repeat the command with more --minutes, or a higher "
            "--max-loss."
        )
    click.echo(f"Wrote {done.path}: {done.teacher.latency_ms / done.student.latency_ms:.1f}× as fast.")


def _column(side: "Judged", live: bool) -> dict[str, str]:
    from tdt_deploy.metrics import THRESHOLDS_PX

    rows = {}
    if scores := side.accuracy:
        rows = {"mean error px": f"{scores.mean_px:.2f}"}
        rows |= {f"p{pixels}": f"{scores.within(pixels):.3f}" for pixels in THRESHOLDS_PX}
    return rows | {
        "drift px": f"{side.drift_px:.2f}",
        "multiply-adds a frame": f"{side.multiply_adds / 1e6:.1f} M",
        f"int8 {'live step' if live else 'window of 100'}, ms": f"{side.latency_ms:.3g}",
        "on": side.runtime,
    }
