"""Cameras' own files, through faery: AEDAT4, and Prophesee's RAW and DAT."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tdt_deploy.errors import BadInput
from tdt_deploy.events.sensor import MAX_SIDE
from tdt_deploy.events.source import CHUNK_EVENTS, EventSource, RawEvents, columns_of
from tdt_deploy.extras import require

_UNSTATED = (MAX_SIDE, MAX_SIDE)  # in place of faery's guess, 1280×720; no event is off it
_HEADER_BYTES = 1 << 20


def open_camera_file(path: Path) -> EventSource:
    faery = require("faery", f"Reading {path}")
    kind = {".raw": "evt", ".dat": "dat"}.get(path.suffix.lower(), "aedat")
    with path.open("rb") as file:
        head = file.read(_HEADER_BYTES)
    if kind == "aedat":
        _check_aedat_header(head)
    else:
        _check_prophesee_header(head, kind)
    stream = faery.events_stream_from_file(path, dimensions_fallback=_UNSTATED, file_type=kind)
    size = tuple(stream.dimensions())
    return EventSource(partial(_read, stream), size=None if size == _UNSTATED else size)


def _check_aedat_header(head: bytes) -> None:
    """faery aborts the whole process on a description that is not UTF-8."""
    if not head.startswith(b"#!AER-DAT4.0"):
        raise BadInput("It lacks the header of an AEDAT4 file. Convert an older AEDAT file to version 4.")
    start = head.index(b"<dv")
    head[start : start + int.from_bytes(head[start - 4 : start], "little")].decode()


def _check_prophesee_header(head: bytes, kind: str) -> None:
    """Any bytes decode as events, and faery takes a RAW file that names no encoding for EVT3."""
    header = re.match(rb"(% .*\n)*", head)
    text = header[0].decode("latin-1").lower() if header else ""
    if not text:
        raise BadInput("It lacks the header of a Prophesee file. Check the path.")
    if kind == "evt" and re.search(r"evt ?2\.?1", text):
        raise BadInput("It is EVT2.1, which faery does not decode. Convert it to EVT2, EVT3 or DAT.")
    if kind == "evt" and not re.search(r"% (evt |format evt)[23]", text):
        raise BadInput("Its header does not say whether it is EVT2 or EVT3. Convert it to DAT.")


def _read(stream: Any, rows: slice) -> Iterator[RawEvents]:
    packets, count = [], 0
    for packet in stream:
        packets.append(columns_of(packet))
        count += len(packet)
        if count >= CHUNK_EVENTS:
            yield RawEvents(*map(np.concatenate, zip(*packets, strict=True)))
            packets, count = [], 0
    if count:
        yield RawEvents(*map(np.concatenate, zip(*packets, strict=True)))
