from pathlib import Path
from typing import TYPE_CHECKING

import click

from tdt_deploy.cli.data_options import data_options
from tdt_deploy.cli.help import Command

if TYPE_CHECKING:
    from tdt_deploy.dataset import Data

_PAPER_PX = (1, 3, 5, 10)


@click.command("score", cls=Command)
@click.argument("predictions", type=click.Path(path_type=Path))
@click.option(
    "--truth",
    type=click.Path(path_type=Path),
    metavar="DATA",
    help="The labelled recordings, or a CSV file of true positions such as the challenge's.",
)
@click.option("--json", type=click.Path(), help="Also write the overall accuracy to this file.")
@data_options("truth")
def command(predictions: Path, truth: "Data | None", json: str | None) -> None:
    """Score a CSV file of predictions: p1 to p10, and the mean error.

    It takes the output of track, the challenge's row_id,x,y, and the authors' file, which needs no --truth.
    """
    from tdt_deploy.cli.output import show_notes, show_table
    from tdt_deploy.metrics import THRESHOLDS_PX
    from tdt_deploy.workflows.score import score

    result = score(predictions, truth, json)
    if len(result.recordings) > 1:
        show_table(
            ["recording", "frames", *(f"p{pixels}" for pixels in _PAPER_PX), "mean px"],
            (
                [
                    name,
                    str(s.frames),
                    *(f"{s.within(pixels):.4f}" for pixels in _PAPER_PX),
                    f"{s.mean_px:.4f}",
                ]
                for name, s in result.recordings.items()
            ),
        )
    overall = result.accuracy
    shares = [[f"p{pixels}", f"{overall.within(pixels):.4f}"] for pixels in THRESHOLDS_PX]
    show_table(
        ["", ""], [["frames", str(overall.frames)], *shares, ["mean px", f"{overall.mean_px:.4f}"]], "Overall"
    )
    show_notes(result.notes)
