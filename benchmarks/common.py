"""What the benchmarks that take a checkpoint and recordings share."""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from seeded import SMALL, seeded_network

from tdt_deploy import Data, storage
from tdt_deploy.cli.output import show_table
from tdt_deploy.measure.environment import describe_environment
from tdt_deploy.model.checkpoint import save_checkpoint
from tdt_deploy.simulator.recordings import simulate

Row = dict[str, str | float | int | None]


@dataclass(frozen=True)
class Setup:
    checkpoint: Path | str
    calib: Data
    data: Data
    window: int
    folder: Path  # for scratch files
    quick: bool
    students: list[str]


def run(description: str, measure: Callable[[Setup], list[Row]], students: bool = False) -> None:
    """Parse the command line, measure, show the rows, and record them."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--checkpoint", default="demo")
    parser.add_argument("--calib", help="recordings to calibrate on (default: simulated eyes)")
    parser.add_argument("--data", help="labelled recordings to score on (default: other simulated eyes)")
    parser.add_argument("--json", metavar="FILE")
    parser.add_argument(
        "--quick", action="store_true", help="a narrow network for a moment, to check the script"
    )
    parser.set_defaults(student=[])
    if students:
        parser.add_argument("--student", action="append", help="a student of that checkpoint")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if given.quick:
            save_checkpoint(seeded_network(widths=SMALL), folder / "small.pth")
        for seed, part in enumerate(("calib", "data"), start=21):
            if getattr(given, part) is None:
                simulate(folder / part, *((1, 0.3) if given.quick else (3, 5)), seed=seed)
                setattr(given, part, folder / part)
        checkpoint, window = (folder / "small.pth", 20) if given.quick else (given.checkpoint, 100)
        calib, data = Data(given.calib), Data(given.data)
        rows = measure(Setup(checkpoint, calib, data, window, folder, given.quick, given.student))
    report(rows, given.json)


def report(rows: list[Row], path: str | None) -> None:
    show_table(list(rows[0]), [["" if cell is None else str(cell) for cell in row.values()] for row in rows])
    if path:
        storage.write_json(path, {"format": 1, "environment": describe_environment(), "rows": rows})
