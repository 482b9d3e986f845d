"""A file of predictions against the truth."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tdt_deploy.dataset import Data, Recording, as_data
from tdt_deploy.dataset.labels import LABEL_NAMES, STRIDE_20_HZ
from tdt_deploy.errors import BadInput
from tdt_deploy.events.formats import TEXT_SUFFIXES, is_recording
from tdt_deploy.files import PathLike
from tdt_deploy.metrics import Accuracy, accuracy
from tdt_deploy.outputs import ACCURACY, check_output
from tdt_deploy.storage import write_json
from tdt_deploy.tracking.predictions import Predictions, csv_name, read_predictions


@dataclass(frozen=True)
class Score:
    accuracy: Accuracy
    recordings: dict[str, Accuracy]
    notes: tuple[str, ...] = ()


def score(predictions: PathLike, truth: PathLike | Data | None = None, json: PathLike | None = None) -> Score:
    """With no `truth`, the file must carry its own, as the authors' does."""
    path, data = Path(predictions), None if truth is None else as_data(truth)
    table = Path(data.path) if data and _is_table(Path(data.path)) else None
    if json is not None:
        check_output(json, ACCURACY, [path, table, *(data.files() if data and not table else [])])
    found = read_predictions(path)
    if data and table:
        if data != Data(data.path):
            raise BadInput(f"{table} holds positions, so leave out the flags that describe recordings.")
        result = _against_table(path, found, table)
    elif data:
        result = _against_recordings(path, found, data)
    elif found.truth_xy is not None:
        result = Score(accuracy(found.xy, found.truth_xy), {})
    else:
        raise BadInput(f"{path} holds no truth (x_gt and y_gt are absent or all zero). Give --truth DATA.")
    if json is not None:
        write_json(json, result.accuracy)
    return result


def _is_table(truth: Path) -> bool:
    if truth.name in LABEL_NAMES:
        raise BadInput(f"{truth} is in the pixels of its recording's sensor. Give its folder as --truth.")
    return truth.suffix.lower() in TEXT_SUFFIXES and not is_recording(truth)


def _against_table(path: Path, found: Predictions, table: Path) -> Score:
    truth = read_predictions(table, is_truth=True)
    truth_xy = truth.xy if truth.truth_xy is None else truth.truth_xy
    if not np.nan_to_num(truth_xy).any():
        raise BadInput(f"{table} holds only zeros, so it is no truth. Give the file of true positions.")
    if found.rows and truth.rows and found.rows != truth.rows:
        raise BadInput(f"{path} and {table} differ in their recordings. Give both the same, in one order.")
    if len(found.xy) != len(truth_xy):
        raise BadInput(
            f"{path} has {len(found.xy)} rows, but {table} has {len(truth_xy)}. "
            "Track the same recordings in the same order, at the truth's rate."
        )
    return Score(accuracy(found.xy, truth_xy), {})


def _against_recordings(path: Path, found: Predictions, data: Data) -> Score:
    recordings = data.recordings()
    parts = _by_name(path, found, data, recordings) if found.rows else _in_turn(path, found.xy, recordings)
    notes, pairs = [], {}
    if absent := [recording.name for recording in recordings if recording not in parts]:
        notes.append(f"Not scored, for lack of predictions: {', '.join(absent)}.")
    for recording, xy in parts.items():
        if (truth := recording.truth()) is None:
            notes.append(f"{recording.name} is not scored: it has no labels, or only zeros.")
        else:
            stride = 1 if len(xy) == len(truth.xy) else STRIDE_20_HZ
            pairs[recording.name] = (xy, truth.xy[::stride])
            notes += recording.notes()
    if not pairs:
        raise BadInput(
            f"{data.path} has no truth for these predictions: its labels are missing or all zero, as those "
            "of test recordings are. Score on labelled recordings, such as the validation list."
        )
    overall = accuracy(*map(np.concatenate, zip(*pairs.values(), strict=True)))
    return Score(overall, {name: accuracy(*pair) for name, pair in pairs.items()}, tuple(notes))


def _by_name(
    path: Path, found: Predictions, data: Data, recordings: list[Recording]
) -> dict[Recording, np.ndarray]:
    named = {csv_name(recording.name): recording for recording in recordings}
    unknown = [name for name in found.rows if name not in named]
    if unknown and (data.split is None or len(unknown) == len(found.rows)):  # a split may pick out a few
        raise BadInput(
            f"{path} has predictions for {', '.join(unknown[:8])[:200]}, but {data.split or data.path} has "
            "no such recording. Give the DATA that was tracked, or a --split of those to score."
        )
    parts = {recording: found.xy[found.rows[name]] for name, recording in named.items() if name in found.rows}
    for recording, xy in parts.items():
        if len(xy) != recording.frame_count:
            raise BadInput(
                f"{path} has {len(xy)} rows for {recording.name}, which has {recording.frame_count} frames. "
                "Track it again."
            )
    return parts


def _in_turn(path: Path, xy: np.ndarray, recordings: list[Recording]) -> dict[Recording, np.ndarray]:
    """Rows with no names follow the recordings' order: one per frame, one per label, or at 20 Hz."""
    frames = [recording.frame_count for recording in recordings]
    labels = [len(range(0, recording.frame_count, recording.label_stride)) for recording in recordings]
    at_20_hz = [len(range(0, count, STRIDE_20_HZ)) for count in frames]
    for counts in (frames, labels, at_20_hz):
        if sum(counts) == len(xy):
            return dict(zip(recordings, np.split(xy, np.cumsum(counts)[:-1]), strict=True))
    raise BadInput(
        f"{path} has {len(xy)} rows, but the truth has {sum(labels)} in {len(recordings)} recording(s). "
        "Give the recordings that were tracked, in their order, with --split."
    )
