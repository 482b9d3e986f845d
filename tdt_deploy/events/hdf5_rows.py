"""A dataset's rows, a bounded number at a time.

3ET+ stores its events with gzip, and HDF5's zlib takes longer over them than a student's network does.
libdeflate inflates the same chunks in under half the time.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

import deflate
import h5py
import numpy as np
from h5py.h5z import FILTER_DEFLATE, FILTER_SHUFFLE

from tdt_deploy.events.source import in_chunks


def read_rows(data: h5py.Dataset, rows: slice) -> Iterator[np.ndarray]:
    parts = in_chunks(rows, len(data))
    if rows.step not in (None, 1) or not _is_gzip(data):
        return (data[part] for part in parts)
    return _inflated(data, parts)


def filters_of(data: h5py.Dataset) -> list[int]:
    settings = data.id.get_create_plist()
    return [settings.get_filter(index)[0] for index in range(settings.get_nfilters())]


def _is_gzip(data: h5py.Dataset) -> bool:
    """Whether its stored chunks are gzip of whole rows, of a type that NumPy lays out in the same way."""
    return (
        filters_of(data) in ([FILTER_DEFLATE], [FILTER_SHUFFLE, FILTER_DEFLATE])
        and data.chunks[1:] == data.shape[1:]
        and not data.dtype.hasobject
        and data.id.get_type() == h5py.h5t.py_create(data.dtype, logical=True)
    )


def _inflated(data: h5py.Dataset, parts: Iterator[slice]) -> Iterator[np.ndarray]:
    length, *row_shape = data.chunks
    stored, shuffled, dtype, corner = data.id, data.shuffle, data.dtype, [0] * len(row_shape)
    row_bytes = dtype.itemsize * math.prod(row_shape)

    @lru_cache(1)  # a stored chunk may reach over several parts
    def chunk_at(first: int) -> memoryview:
        with suppress(RuntimeError, OSError, deflate.DeflateError):
            skipped_filters, packed = stored.read_direct_chunk((first, *corner))
            chunk = b"" if skipped_filters else deflate.zlib_decompress(packed, length * row_bytes)
            if len(chunk) == length * row_bytes:
                return _unshuffled(chunk, dtype.itemsize) if shuffled else memoryview(chunk)
        # HDF5 knows what a chunk means that is unwritten or not compressed, and refuses a damaged one.
        return memoryview(data[first : first + length].tobytes())

    for part in parts:
        content, filled = np.empty((part.stop - part.start) * row_bytes, np.uint8).data, 0
        for first in range(part.start - part.start % length, part.stop, length):
            piece = chunk_at(first)[max(part.start - first, 0) * row_bytes : (part.stop - first) * row_bytes]
            content[filled : filled + len(piece)] = piece
            filled += len(piece)
        yield np.frombuffer(content, dtype).reshape(-1, *row_shape)


def _unshuffled(chunk: bytes | bytearray, item_bytes: int) -> memoryview:
    """HDF5's shuffle stores every item's first byte, then every item's second, and so on."""
    planes = np.frombuffer(chunk, np.uint8).reshape(item_bytes, -1)
    items = np.zeros(len(chunk), np.uint8)
    for byte in np.flatnonzero(planes.max(1)).tolist():  # most bytes of a 64-bit coordinate are always 0
        items[byte::item_bytes] = planes[byte]
    return items.data
