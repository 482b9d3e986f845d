"""`compare`: is NEW slower or less accurate than BASE?"""

import math
from pathlib import Path
from typing import Any

from tdt_deploy import defaults
from tdt_deploy.dataset import Data, as_data
from tdt_deploy.errors import BadInput
from tdt_deploy.files import PathLike
from tdt_deploy.measure.results import read_results
from tdt_deploy.measure.scoring import Truths
from tdt_deploy.measure.verdict import Comparison, Tolerance, worst
from tdt_deploy.runners.base import RunOptions
from tdt_deploy.spec import Progress, no_progress
from tdt_deploy.storage import from_table
from tdt_deploy.workflows.compare_engines import compare_engines
from tdt_deploy.workflows.compare_saved import compare_saved


def compare(
    base: PathLike,
    new: PathLike,
    *,
    threshold: float = defaults.COMPARE_THRESHOLD,
    data: PathLike | Data | None = None,
    max_loss: float | None = None,
    base_python: PathLike | None = None,
    seconds: float = defaults.COMPARE_S,
    progress: Progress = no_progress,
    **options: Any,
) -> Comparison:
    """Judge two engines, measured now for at most about `seconds`, or two files that `bench` saved.

    `threshold` is a share of BASE's latency, and `max_loss` is in pixels of mean error on labelled `data`.
    Without labels, two engines' answers are judged on simulated eyes, and by their drift on any `data`.
    `options` are the fields of `RunOptions`, such as `threads=2`.
    """
    for flag, value in (("--threshold", threshold), ("--max-loss", max_loss or 0), ("--seconds", seconds)):
        if not 0 <= value < math.inf:
            raise BadInput(f"{flag} is {value}. Give a finite number that is not negative.")
    tolerance = Tolerance(threshold, defaults.COMPARE_LOSS_PX if max_loss is None else max_loss)
    how = from_table(options, RunOptions, "compare")
    saved = [Path(side).suffix.lower() == ".json" for side in (base, new)]
    if all(saved):
        if (data, base_python, how) != (None, None, RunOptions()):
            raise BadInput(
                f"{base} and {new} are saved results, so nothing is run. Leave out the flags that say how "
                "to run, such as --data and --threads, or give two engines."
            )
        findings, notes = compare_saved(read_results(base), read_results(new), tolerance)
        if max_loss is not None and any(found.ratio and found.loss_px is None for found in findings):
            raise BadInput(
                f"--max-loss needs an accuracy in both {base} and {new}. Bench both on labelled data."
            )
    elif any(saved):
        raise BadInput(
            f"Only one of {base} and {new} is a results file. Give two engines, or two results files."
        )
    else:
        truths = Truths.read(as_data(data)) if data is not None else None
        if max_loss is not None and not (truths and truths.labelled):
            raise BadInput("--max-loss needs labelled recordings to score on. Give them with --data.")
        finding, notes = compare_engines(base, new, base_python, how, truths, tolerance, seconds, progress)
        findings = [finding]
    verdict = worst([finding.verdict for finding in findings])
    return Comparison(verdict=verdict, findings=findings, notes=notes, **vars(tolerance))
