"""Frames on disk, read a window at a time, so that memory does not grow with the data set."""

import math
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from tdt_deploy import spec
from tdt_deploy.dataset.options import ReadOptions
from tdt_deploy.files import atomic_path, sha256
from tdt_deploy.spec import Representation
from tdt_deploy.training.split import Labelled
from tdt_deploy.version import __version__


@dataclass(frozen=True, eq=False)
class Cached:
    """One recording."""

    path: Path  # its frames, as bare bytes
    representation: Representation
    xy: np.ndarray  # (N, 2) on the grid, NaN where a frame has no label

    def __len__(self) -> int:
        return len(self.xy)

    def window(self, start: int, length: int, every: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Frames (T, C, 60, 80) and labels (T, 2). Past the end, the last frame repeats with no label."""
        shape, dtype = spec.frame_shape(self.representation), np.dtype(spec.frame_dtype(self.representation))
        wanted = start + every * np.arange(length)
        held = wanted.clip(max=len(self) - 1)
        # Read and not mapped: mapped pages count as the process's memory.
        cells = math.prod(shape)
        span = np.fromfile(
            self.path, dtype, (held[-1] + 1 - start) * cells, offset=start * cells * dtype.itemsize
        )
        return span.reshape(-1, *shape)[held - start], np.where(
            (wanted == held)[:, None], self.xy[held], np.nan
        )


def cached(item: Labelled, representation: Representation, folder: Path) -> Cached:
    """Where in `folder` a recording's frames belong. `write_cache` puts them there."""
    recording, options = item.recording, [getattr(item.data, field.name) for field in fields(ReadOptions)]
    source = (item.fingerprint, recording.path.stat().st_mtime_ns, recording.frame_count, options)
    name = sha256(repr((source, __version__)).encode())[:24]
    return Cached(folder / f"{name}.{representation}", representation, item.xy)


def write_cache(item: Labelled, target: Cached) -> None:
    if not target.path.is_file():
        with atomic_path(target.path) as scratch, scratch.open("wb") as file:
            for chunk in item.recording.chunks(target.representation):
                file.write(chunk.frames.tobytes())
