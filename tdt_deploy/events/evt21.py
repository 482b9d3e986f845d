"""Prophesee's EVT2.1, which the GenX320 writes by default and faery does not decode.

A word has 64 bits, and its top 4 give its type. Types 0 and 1 are OFF and ON events: 6 low bits of time,
11 of x, 11 of y, and a mask of the 32 pixels from x on. Type 8 has time's 28 high bits in its upper half.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tdt_deploy.events.source import RawEvents

_CHUNK_WORDS = 1 << 15
_TIME_HIGH = 8
_WRAP = 1 << 28


def read_evt21(path: Path, offset: int, upper_half_first: bool, rows: slice) -> Iterator[RawEvents]:
    """The IMX636 sends a word's upper half first, which its header calls legacy endianness."""
    highs = np.zeros(0, np.int64)  # the chunk's, after the last one before it
    with path.open("rb") as file:
        file.seek(offset)
        while len(content := file.read(8 * _CHUNK_WORDS)) >= 8:
            halves = np.frombuffer(content, "<u4", len(content) // 8 * 2).reshape(-1, 2).T
            upper, mask = halves if upper_half_first else halves[::-1]
            kind, before = upper >> 28, highs[-1:]
            highs = np.concatenate([before, upper[kind == _TIME_HIGH] % _WRAP])
            highs = np.unwrap(highs, period=_WRAP).astype(np.int64)
            latest = np.cumsum(kind == _TIME_HIGH) + len(before) - 1
            words = np.flatnonzero((kind <= 1) & (latest >= 0))  # events before the first time have none
            lit = np.flatnonzero(np.unpackbits(mask[words].view(np.uint8), bitorder="little"))
            words = words[lit // 32]
            if len(event := upper[words]):
                t_us = (highs[latest[words]] << 6) + (event >> 22 & 63)
                yield RawEvents(t_us, (event >> 11 & 2047) + lit % 32, event & 2047, kind[words] == 1)
