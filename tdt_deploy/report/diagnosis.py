"""Each engine's `Diagnosis` of one recording, as a sentence and as tables."""

from collections.abc import Mapping

from tdt_deploy.measure.diagnosis import Bias, Diagnosis
from tdt_deploy.report.tables import Table


def cause_sentence(name: str, found: Diagnosis) -> str:
    off, cause = f"{name} is off by {found.mean_px:.2f} px", found.cause()
    if cause is None:
        return f"{off}, with no single cause."
    if isinstance(cause, Bias):
        words = f"its bias of {cause.x_px:+.1f} px in x and {cause.y_px:+.1f} px in y"
    else:
        words = f"the frames {cause.kind} ({cause.frames:,})"
    return f"{off}. Without {words}, it would be {cause.without_px:.2f} px."


def diagnosis_tables(engines: Mapping[str, Diagnosis]) -> list[Table]:
    biases = []
    cells: dict[str, dict[str, dict[str, str]]] = {}  # by table, kind of frame and engine
    for name, found in engines.items():
        x, y, unbiased_px = found.bias.x_px, found.bias.y_px, found.bias.without_px
        biases.append([name, f"{x:+.2f}", f"{y:+.2f}", f"{found.mean_px:.2f}", f"{unbiased_px:.2f}"])
        for group in found.groups:
            column = cells.setdefault(group.split, {}).setdefault(group.kind, {})
            column[name] = f"{group.mean_px:.2f} ({group.frames:,})"
    tables = [Table("Bias, px", ["", "in x", "in y", "mean error", "without the bias"], biases)]
    for split, columns in cells.items():
        rows = [[name, *(column.get(name, "") for column in columns.values())] for name in engines]
        filled = [row for row in rows if any(row[1:])]
        tables.append(Table(f"Error {split}, px (frames)", ["", *columns], filled))
    return tables
