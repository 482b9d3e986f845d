"""Cameras' own files: AEDAT4, and Prophesee's RAW and DAT. All count time in microseconds."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tdt_deploy.errors import BadInput, first_line
from tdt_deploy.events.evt21 import read_evt21
from tdt_deploy.events.sensor import MAX_SIDE
from tdt_deploy.events.source import CHUNK_EVENTS, EventSource, NotEvents, RawEvents, columns_of
from tdt_deploy.extras import require

_UNSTATED = (MAX_SIDE, MAX_SIDE)  # in place of faery's guess, 1280×720; no event is off it
_HEADER_BYTES = 1 << 20


def open_aedat(path: Path, order: str | None) -> EventSource:
    head = _head(path)
    if not head.startswith(b"#!AER-DAT4.0"):
        raise BadInput("It lacks the header of an AEDAT4 file. Convert an older AEDAT file to version 4.")
    start = head.index(b"<dv")
    # faery aborts the whole process on a description that is not UTF-8.
    head[start : start + int.from_bytes(head[start - 4 : start], "little")].decode()
    return _open_stream(path, "aedat")


def open_raw(path: Path, order: str | None) -> EventSource:
    header = _prophesee_header(path)
    if re.search(r"% (evt |format evt)2\.?1", header):
        width, height = (re.search(rf"\b{side}[= ](\d+)", header) for side in ("width", "height"))
        sides = (width[1], height[1]) if width and height else None
        if geometry := re.search(r"geometry (\d+)x(\d+)", header):
            sides = (geometry[1], geometry[2])
        read = partial(read_evt21, path, len(header), bool(re.search("endianness[= ]legacy", header)))
        return EventSource(read, size=(int(sides[0]), int(sides[1])) if sides else None, time_unit="us")
    if not re.search(r"% (evt |format evt)[23]", header):  # faery would take it for EVT3
        raise BadInput("Its header names no encoding. Convert it with Prophesee's metavision_file_to_dat.")
    return _open_stream(path, "evt")


def open_dat(path: Path, order: str | None) -> EventSource:
    """faery's streams refuse the older "2d" type of event, which its decoder reads."""
    _prophesee_header(path)
    decoder = partial(_faery(path).dat.Decoder, path, _UNSTATED, "dat2")
    with _faery_errors(), decoder() as opened:
        size = opened.dimensions
    if size is None:
        raise NotEvents("It holds external triggers, not events. Give the file that ends in _cd.dat.")
    return _source(lambda: (RawEvents(p["t"], p["x"], p["y"], p["payload"] > 0) for p in decoder()), size)


def _open_stream(path: Path, kind: str) -> EventSource:
    faery = _faery(path)
    with _faery_errors():
        stream = faery.events_stream_from_file(path, dimensions_fallback=_UNSTATED, file_type=kind)
    return _source(lambda: map(columns_of, stream), tuple(stream.dimensions()))


def _source(packets: Callable[[], Iterable[RawEvents]], size: tuple[int, int]) -> EventSource:
    return EventSource(partial(_read, packets), size=None if size == _UNSTATED else size, time_unit="us")


def _read(packets: Callable[[], Iterable[RawEvents]], rows: slice) -> Iterator[RawEvents]:
    held, count = [], 0
    with _faery_errors():
        for packet in packets():
            held.append(packet)
            count += len(packet.t)
            if count >= CHUNK_EVENTS:
                yield RawEvents(*map(np.concatenate, zip(*held, strict=True)))
                held, count = [], 0
    if count:
        yield RawEvents(*map(np.concatenate, zip(*held, strict=True)))


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEADER_BYTES)


def _prophesee_header(path: Path) -> str:
    """In lower case. Any bytes would decode as events, so only this tells the format."""
    header = re.match(rb"(% .*\n)*?% end\n|(% .*\n)+", _head(path))
    if not header:
        raise BadInput("It lacks the header of a Prophesee file. Check the path.")
    return header[0].lower().decode("latin-1")


def _faery(path: Path) -> Any:
    if re.search("[\udc80-\udcff]", str(path)):
        raise BadInput("Its path is not UTF-8, which the decoder of camera files needs. Rename it.")
    return require("faery", f"Reading {path}")


@contextmanager
def _faery_errors() -> Iterator[None]:
    """faery raises plain `Exception`, and a panic in its Rust code is not even that."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise BadInput(f"It cannot be decoded ({first_line(error)}). Copy or record it again.") from error
