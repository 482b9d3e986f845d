"""A recording as the rest of the package sees it: frames, and perhaps truth."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tdt_deploy.dataset.labels import Truth
from tdt_deploy.dataset.sampling import Survey, choose_windows
from tdt_deploy.events.frames import Slices
from tdt_deploy.events.sensor import Sensor
from tdt_deploy.files import sha256
from tdt_deploy.spec import Representation

CHUNK_FRAMES = 32
_FINGERPRINT_BYTES = 1 << 16


class Recording(ABC):
    """Nothing is read until it is asked for, and no file stays open."""

    def __init__(self, name: str, path: Path) -> None:
        self.name, self.path = name, path

    @property
    @abstractmethod
    def sensor(self) -> Sensor:
        """What maps the grid to the camera's pixels."""

    @property
    @abstractmethod
    def frame_count(self) -> int:
        """How many frames `chunks` gives."""

    @property
    def label_stride(self) -> int:
        """Frames per label: 5 for labels at 20 Hz."""
        return 1

    @property
    def own_slices(self) -> bool:
        """Whether the file, and not the 10 ms rule, says where its slices lie."""
        return True

    @abstractmethod
    def notes(self) -> list[str]:
        """What a reader of figures from this recording should know."""

    def check(self) -> None:
        """Raise what can be known to be wrong without reading every event."""
        _ = self.frame_count, self.sensor

    @abstractmethod
    def chunks(self, representation: Representation = "binary_map") -> Iterator[Slices]:
        """All frames in order, a few at a time."""

    @abstractmethod
    def events(self) -> Iterator[np.ndarray]:
        """The events in the file's order, as structured arrays of t (µs), x, y (on `sensor`) and p."""

    @abstractmethod
    def truth(self) -> Truth | None:
        """A row for every frame, or None if there are no labels, or only zeros."""

    def files(self) -> list[Path]:
        return [self.path]

    def windows(self, window: int, representation: Representation = "binary_map") -> Iterator[Slices]:
        """`window` frames at a time. The last may be shorter."""
        parts: list[Slices] = []
        for chunk in self.chunks(representation):
            while len(chunk) >= (wanted := window - sum(map(len, parts))):
                yield Slices.join([*parts, chunk[:wanted]])
                parts, chunk = [], chunk[wanted:]
            if len(chunk):
                parts.append(chunk)
        if parts:
            yield Slices.join(parts)

    def between(self, start: int, stop: int, representation: Representation = "binary_map") -> Slices:
        """Frames `start` to `stop`, or to the end. A file that can seek is read only there."""
        return next(self._windows_at([start], stop - start, representation))

    def sample(
        self, count: int, window: int, representation: Representation = "binary_map"
    ) -> Iterator[tuple[int, Slices]]:
        """Up to `count` of `windows` to stand for the whole, in order, each with its first frame's number."""
        starts: Sequence[int] = range(0, self.frame_count, window)
        if len(starts) <= count:
            return zip(starts, self.windows(window, representation), strict=True)
        starts = choose_windows(self._survey(), self.frame_count, window, count)
        return zip(starts, self._windows_at(starts, window, representation), strict=True)

    @abstractmethod
    def _survey(self) -> Survey:
        """Where the events lie, from a bounded number of reads if the file can seek."""

    @abstractmethod
    def _windows_at(self, starts: list[int], window: int, representation: Representation) -> Iterator[Slices]:
        """The windows that begin at these frames, which ascend. They do not overlap."""

    def fingerprint(self) -> str:
        """Tells this content from another recording's, without reading all of it."""
        size = self.path.stat().st_size
        with self.path.open("rb") as file:
            head = file.read(_FINGERPRINT_BYTES)
            file.seek(size // 2)
            return sha256(b"%d" % size + head + file.read(_FINGERPRINT_BYTES))[:16]
