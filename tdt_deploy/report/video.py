"""A track drawn over its events, as moving pictures."""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tdt_deploy.dataset import Recording
from tdt_deploy.events.frames import BITS_SET
from tdt_deploy.files import escaped
from tdt_deploy.report.video_files import PICTURES_PER_S, AddPicture, check_format
from tdt_deploy.spec import GRID_HEIGHT, GRID_WIDTH, SLICE_US
from tdt_deploy.tracking.tracker import Track

FRAMES_PER_PICTURE = 10**6 // (SLICE_US * PICTURES_PER_S)
SCALE = 6  # a grid pixel's side in the picture
_WIDTH, _HEIGHT, _CAPTION_HEIGHT = GRID_WIDTH * SCALE, GRID_HEIGHT * SCALE, 24
_RING_RADIUS, _CROSS_RADIUS = 14, 6
_TRAIL_FRAMES = 30
_MAX_NAME_LETTERS = 18

# Pictures are drawn in numbers of colours. The greys come first, so that the edge of a letter, which Pillow
# blends between two numbers, is a grey too.
_DARK = (16, 19, 26)
_GREYS = np.linspace(_DARK, (255, 255, 255), 8)
_SHADE_COUNTS = (1, 2, 4, 8)  # the least events in a cell for each shade of a polarity
_SHADES = len(_SHADE_COUNTS)
_EVENT_COLOURS = np.vstack(
    [
        np.linspace((70, 150, 255), _DARK, _SHADES, endpoint=False),
        np.linspace(_DARK, (255, 120, 70), _SHADES + 1),
    ]
)
PALETTE = np.vstack([_GREYS, _EVENT_COLOURS, (60, 255, 140), (255, 225, 60)]).astype(np.uint8)
GREY, WHITE, NEUTRAL = len(_GREYS) // 2, len(_GREYS) - 1, len(_GREYS) + _SHADES
GREEN, YELLOW = len(PALETTE) - 2, len(PALETTE) - 1


class _Moment(NamedTuple):
    xy: tuple[float, float]  # in the picture
    blink: bool
    valid: bool
    t_us: int
    frame: np.ndarray  # (2, 60, 80), a binary map
    label_xy: tuple[float, float] | None  # NaN where this frame has none


def check_video(path: Path, recordings: Sequence[Recording]) -> None:
    """Raise now what would stop the video later."""
    check_format(path, sum(math.ceil(recording.frame_count / FRAMES_PER_PICTURE) for recording in recordings))
    for recording in recordings:
        recording.truth()


def filmed(recording: Recording, parts: Iterator[Track], add: AddPicture) -> Iterator[Track]:
    """`parts` as they are, each once its pictures have been added."""
    frames = (frame for slices in recording.chunks() for frame in slices.frames)
    truth = recording.truth()
    labels = (xy * SCALE for xy in truth.xy) if truth else itertools.repeat(None)
    recent: deque[_Moment] = deque(maxlen=_TRAIL_FRAMES)
    done, new, first_us = 0, 0, 0
    for part in parts:
        if not done:
            first_us = part.t_us.item(0)
        columns = (part.xy * SCALE, part.blink, part.valid, part.t_us - first_us)
        for moment in map(_Moment, *(column.tolist() for column in columns), frames, labels):
            recent.append(moment)
            done, new = done + 1, new + 1
            if new == FRAMES_PER_PICTURE or done == recording.frame_count:
                add(_picture(recording, list(recent), new))
                new = 0
        yield part


def _picture(recording: Recording, recent: list[_Moment], new: int) -> Image.Image:
    """The events of the last `new` moments, under the position at the last."""
    shown, now = recent[-new:], recent[-1]
    picture = Image.new("L", (_WIDTH, _HEIGHT + _CAPTION_HEIGHT))
    picture.paste(_events(np.stack([moment.frame for moment in shown])))
    draw = ImageDraw.Draw(picture)
    if any(moment.blink for moment in shown):
        state, colour = "blink", YELLOW
    else:
        state, colour = ("tracking", GREEN) if now.valid else ("no eye", GREY)
    if colour != GREEN:
        draw.rectangle((0, 0, _WIDTH - 1, _HEIGHT - 1), outline=colour, width=4)
    if trail := [tuple(moment.xy) for moment in recent if moment.valid]:
        draw.line(trail, colour, 2)
    draw.ellipse(_around(now.xy, _RING_RADIUS), outline=colour, width=3)
    # At 20 Hz, the newest label is a few frames old.
    labels = (moment.label_xy for moment in reversed(recent[-recording.label_stride :]))
    if label := next((tuple(xy) for xy in labels if xy is not None and not np.isnan(xy).any()), None):
        _cross(draw, label)

    draw.rectangle((0, _HEIGHT, *picture.size), 0)  # over any mark that reaches into the caption
    middle, name = _HEIGHT + _CAPTION_HEIGHT // 2, escaped(recording.name)
    if len(name) > _MAX_NAME_LETTERS:
        name = "…" + name[1 - _MAX_NAME_LETTERS :]
    draw.ellipse(_around((14, middle), _CROSS_RADIUS), outline=colour, width=2)
    _write(picture, 26, state)
    if now.label_xy is not None:
        _cross(draw, (110, middle))
        _write(picture, 122, "label")
    _write(picture, 190, name)
    _write(picture, 390, f"{now.t_us // 100_000 / 10:.1f} s")
    picture.putpalette(PALETTE.tobytes())
    return picture


def _events(frames: np.ndarray) -> Image.Image:
    """Binary maps (N, 2, 60, 80) as one picture. A cell has the colour of its commoner polarity."""
    off, on = BITS_SET.take(frames).sum(0)
    shades = np.digitize(on + off, _SHADE_COUNTS) * np.where(on >= off, 1, -1)
    return Image.fromarray((NEUTRAL + shades).astype(np.uint8)).resize(
        (_WIDTH, _HEIGHT), Image.Resampling.NEAREST
    )


def _around(xy: tuple[float, float], radius: int) -> tuple[int, int, int, int]:
    x, y = round(xy[0]), round(xy[1])
    return x - radius, y - radius, x + radius, y + radius


def _cross(draw: ImageDraw.ImageDraw, xy: tuple[float, float]) -> None:
    left, top, right, bottom = _around(xy, _CROSS_RADIUS)
    draw.line((left, top + _CROSS_RADIUS, right, top + _CROSS_RADIUS), WHITE, 3)
    draw.line((left + _CROSS_RADIUS, top, left + _CROSS_RADIUS, bottom), WHITE, 3)


def _write(picture: Image.Image, left: int, text: str) -> None:
    picture.paste(WHITE, (left, _HEIGHT), _letters(text))


@lru_cache(16)
def _letters(text: str) -> Image.Image:
    """A mask. Setting text takes longer than all the rest of a picture."""
    import matplotlib  # for its font, which has more alphabets than Pillow's

    font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), 14)
    mask = Image.new("L", (math.ceil(font.getlength(text)), _CAPTION_HEIGHT))
    ImageDraw.Draw(mask).text((0, 4), text, 255, font)
    return mask
