"""The paper's post-processing: hold the last good position through low confidence, then through blinks."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

MIN_CONFIDENCE = 0.5
BLINK_RATIO = 0.09
BLINK_MARGIN = 2  # frames on each side


class Point(NamedTuple):
    x: float
    y: float
    held: bool = False  # it is an earlier frame's


class _Hold:
    """Replaces a flagged position by the last that was not. With none before it, it stays."""

    def __init__(self) -> None:
        self._good: Point | None = None

    def __call__(self, point: Point, flagged: bool) -> Point:
        if flagged and self._good:
            return Point(self._good.x, self._good.y, held=True)
        if not flagged:
            self._good = point
        return point


def paper_rule(frames: Iterable[tuple[float, float, float, float]]) -> Iterator[Point]:
    """Takes each frame's x, y, confidence and blink ratio, and reads two ahead. An empty slice is a blink."""
    through_doubt, through_blinks = _Hold(), _Hold()
    waiting: deque[tuple[int, Point]] = deque()
    last_blink = -BLINK_MARGIN - 1
    for frame, (x, y, confidence, blink_ratio) in enumerate(frames):
        waiting.append((frame, through_doubt(Point(x, y), confidence < MIN_CONFIDENCE)))
        if blink_ratio < BLINK_RATIO:
            last_blink = frame
        if len(waiting) > BLINK_MARGIN:
            oldest, point = waiting.popleft()
            yield through_blinks(point, last_blink >= oldest - BLINK_MARGIN)
    for frame, point in waiting:
        yield through_blinks(point, last_blink >= frame - BLINK_MARGIN)
