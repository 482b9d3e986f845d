"""Finding the recordings, and their labels, that DATA and its flags name."""

import os
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tdt_deploy.dataset.event_recording import EventRecording
from tdt_deploy.dataset.labels import LABEL_NAMES
from tdt_deploy.dataset.options import ReadOptions
from tdt_deploy.dataset.preprocessed import PreprocessedRecording, is_preprocessed
from tdt_deploy.dataset.recording import Recording
from tdt_deploy.errors import BadInput, listed
from tdt_deploy.events.formats import READERS, is_recording
from tdt_deploy.files import PathLike, existing_file, read_text


@dataclass(frozen=True)
class Data(ReadOptions):
    """Recordings under `path`: all of them, or those that the file `split` names, in its order."""

    path: PathLike
    split: PathLike | None = None
    skip_missing: bool = False  # whether the split may name recordings that are not there

    def recordings(self) -> list[Recording]:
        root = Path(self.path)
        named = self._named()
        if self.split is not None:
            named = _select(named, Path(self.split), root, self.skip_missing)
        stems = cache(_stems_in)
        return [self._open(name, existing_file(path, "recording"), stems) for name, path in named.items()]

    def notes(self) -> list[str]:
        """What was left out."""
        if self.split is None:
            others = (
                [str(path) for path in _find(Path(self.path), _passed_over)]
                if Path(self.path).is_dir()
                else []
            )
            return (
                [f"Passed over, since they do not look like events: {listed(others, 8)}."] if others else []
            )
        if not self.skip_missing:
            return []
        wanted, named = _read_split(Path(self.split)), self._named()
        missing = [name for name in wanted if name not in named]
        if not missing:
            return []
        return [
            f"Skipped {len(missing)} of the {len(wanted)} recordings in {self.split}, which are not under "
            f"{self.path}: {listed(missing)}."
        ]

    def _named(self) -> dict[str, Path]:
        root = Path(self.path)
        paths = _find(root, _recordings_in) if root.is_dir() else [root]
        if not paths:
            raise BadInput(
                f"There is no file of events ({', '.join(READERS)}) in or under {root}. "
                "Check the path, or give the file itself to learn why it is not taken."
            )
        return _name(paths, root)

    def _open(self, name: str, path: Path, stems: Callable[[Path], set[str]]) -> Recording:
        if is_preprocessed(path):
            if self.crop:
                raise BadInput(f"{path} holds frames, which cannot be cropped. Leave out --crop.")
            return PreprocessedRecording(name, path)
        return EventRecording(name, path, _labels_of(path, stems), self)

    def files(self) -> list[Path]:
        """Everything that is read, which no output may replace."""
        split = [] if self.split is None else [Path(self.split)]
        return split + [path for recording in self.recordings() for path in recording.files()]


def as_data(data: PathLike | Data) -> Data:
    return data if isinstance(data, Data) else Data(data)


def _find(root: Path, pick: Callable[[Path, list[str]], list[Path]]) -> list[Path]:
    """In natural order, so that 2_1 comes before 10_1."""
    found, visited = [], set()
    for folder, folders, files in os.walk(root, onerror=_refuse_folder, followlinks=True):
        real = Path(folder).resolve()
        folders[:] = [] if real in visited else sorted(name for name in folders if not name.startswith("."))
        if real not in visited:
            found += pick(Path(folder), files)
        visited.add(real)
    return sorted(found, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), path.as_posix()))


def _refuse_folder(error: OSError) -> None:
    if Path(error.filename).name != "lost+found":
        raise BadInput(f"Cannot search {error.filename}: {error.strerror}. Give a folder that can be read.")


def _recordings_in(folder: Path, files: list[str]) -> list[Path]:
    paths = [folder / name for name in files if not name.startswith(".") and name not in LABEL_NAMES]
    return [path for path in paths if not path.is_fifo() and (is_recording(path) or is_preprocessed(path))]


def _passed_over(folder: Path, files: list[str]) -> list[Path]:
    """Those of a kind that could hold events. Labels are expected, and SEET's have a folder of their own."""
    taken = {path.name for path in _recordings_in(folder, files)} | {*LABEL_NAMES}
    paths = [folder / name for name in files if name not in taken and not name.startswith(".")]
    return [path for path in paths if path.suffix.lower() in READERS and folder.name != "label"]


def _stems_in(folder: Path) -> set[str]:
    return {path.stem for path in _recordings_in(folder, [entry.name for entry in folder.iterdir()])}


def _name(paths: list[Path], root: Path) -> dict[str, Path]:
    """A recording goes by its file's stem or, where that is not unique, by its path under the root."""
    stems = Counter(path.stem for path in paths)
    return {path.stem if stems[path.stem] == 1 else path.relative_to(root).as_posix(): path for path in paths}


def _read_split(split: Path) -> list[str]:
    lines = [line.strip() for line in read_text(split, "split").splitlines()]
    wanted = [line for line in lines if line and not line.startswith("#")]
    if not wanted:
        raise BadInput(f"The split {split} names no recording. Write one name a line.")
    if repeated := [name for name, count in Counter(wanted).items() if count > 1]:
        raise BadInput(f"The split {split} names {repeated[0]} twice. Remove one.")
    return wanted


def _select(named: dict[str, Path], split: Path, root: Path, skip_missing: bool) -> dict[str, Path]:
    wanted = _read_split(split)
    missing = dict.fromkeys(name for name in wanted if name not in named)
    if twins := [name for name, path in named.items() if path.stem in missing]:
        raise BadInput(
            f"The split {split} names a recording that {root} has several of: {', '.join(twins[:4])}. "
            "Write one of those in the split, or give a folder lower down."
        )
    if len(missing) == len(wanted):
        raise BadInput(
            f"None of the recordings in the split {split} is under {root}: {listed(wanted)[:200]}. "
            "Check both paths."
        )
    if missing and not skip_missing:
        raise BadInput(
            f"The split {split} names {len(missing)} of {len(wanted)} recordings that are not under {root}: "
            f"{listed([*missing], 8)[:200]}. Add them, or give --skip-missing."
        )
    return {name: named[name] for name in wanted if name in named}


def _labels_of(path: Path, stems: Callable[[Path], set[str]]) -> Path | None:
    """SEET's `../label/NAME.txt`, or the `label.txt` of a folder that is this recording's own."""
    folder = Path(os.path.abspath(path)).parent  # noqa: PTH100  (resolve would follow a link away from the labels)
    if (seet := folder.parent / "label" / f"{path.stem}.txt").is_file():
        return seet
    labels = next((path.with_name(name) for name in LABEL_NAMES if path.with_name(name).is_file()), None)
    if labels is None or path.stem == folder.name:
        return labels
    return labels if stems(folder) <= {path.stem} else None
